"""The changes that methods can make to a network during a run."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import nn

from segwright.config import Config
from segwright.networks.cells import CellNet, Cells
from segwright.networks.dendrites import Site, grow_dendrites

CELLS_COST = 5
"""The cost of a network of cells, over that of the U-Net with its sizes. It varies with the operations."""


class Structure(Config):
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


def apply_structure(network: nn.Module, changes: Mapping[str, Any]) -> None:
    """Give a network other cells or dendrites, in place. The parts that change get new weights."""
    structure = Structure.model_validate(changes)
    if "cells" in changes:
        assert isinstance(network, CellNet)
        network.adopt(structure.cells)
    if "grown" in changes:
        grow_dendrites(network, structure.grown)
