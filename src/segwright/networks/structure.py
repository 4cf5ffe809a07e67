"""Describes as plain data what methods can change in a network during a run: its cells and its dendrites."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from segwright.config import Config
from segwright.networks.dendrites import Site, grow_dendrites

MAX_NODES = 6
CELLS_COST = 5
"""The approximate cost of a network of cells, as a multiple of the cost of a U-Net with the same sizes."""
Operation = Literal["zero", "identity", "average-pool", "max-pool", "conv", "dilated", "separable", "excitation"]
EdgeKind = Literal["normal", "down", "up"]
_CONVOLUTIONS: tuple[Operation, ...] = ("conv", "dilated", "separable", "excitation")
CANDIDATES: dict[EdgeKind, tuple[Operation, ...]] = {
    "normal": ("identity", *_CONVOLUTIONS),
    "down": ("average-pool", "max-pool", *_CONVOLUTIONS),
    "up": _CONVOLUTIONS,
}
Node = tuple[tuple[Operation, NonNegativeInt], ...]
"""A node's edges, as (operation, source), which it sums. Sources 0 and 1 are the inputs, and 2 is the first node."""


class Cells(Config):
    """The section `cells`. Its nodes, if any, replace the U-Net's blocks, and `network` sets only the sizes."""

    down: tuple[Node, ...] = ()
    up: tuple[Node, ...] = ()

    @model_validator(mode="after")
    def _check_edges(self) -> Self:
        if len(self.down) != len(self.up) or len(self.down) > MAX_NODES:
            raise ValueError(f"down and up need the same number of nodes, at most {MAX_NODES}")
        for cell, nodes in self:
            for index, node in enumerate(nodes):
                if not 0 < len(node) <= index + 2 or any(source > index + 1 for _, source in node):
                    raise ValueError(f"node {index + 2} of {cell} needs edges, from the sources 0 to {index + 1}")
                for name, source in node:
                    known = CANDIDATES[edge_kind(cell, source)]
                    if name not in known:
                        raise ValueError(f"in {cell}, an edge from {source} is one of {', '.join(known)}, not {name}")
        return self


def edge_kind(cell: str, source: int) -> EdgeKind:
    """Return how an edge resizes. Both inputs of a down cell are finer, and the second of an up cell is coarser."""
    if cell == "down":
        return "down" if source < 2 else "normal"
    return "up" if source == 1 else "normal"


class NetworkStructure(Config):
    """A network's cells and dendrites. A model stores them beside its plan."""

    cells: Cells = Field(default_factory=Cells)
    grown: tuple[Site, ...] = ()

    @property
    def cost(self) -> float:
        """Its rough cost, as a multiple of the plain network's."""
        return (CELLS_COST if self.cells.down else 1) * (1 + max((site.count for site in self.grown), default=0))

    @property
    def changes(self) -> dict[str, Any]:
        """The structure as plain data, in the form that a checkpoint stores."""
        return self.model_dump(mode="json", exclude=None if self.cells.down else {"cells"})


def apply_structure(network: Any, changes: Mapping[str, Any]) -> None:
    """Change a network's cells or dendrites, in place. The parts that change get new weights."""
    structure = NetworkStructure.model_validate(changes)
    if "cells" in changes:
        network.adopt(structure.cells)
    if "grown" in changes:
        grow_dendrites(network, structure.grown)
