"""A U-Net of cells. While it is searched, each edge is a weighted mix of operations; afterwards, one operation."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Self

import torch
from pydantic import NonNegativeInt, model_validator
from torch import Tensor, nn

from segwright.config import Config
from segwright.networks.blocks import ConvBlock, conv_type
from segwright.networks.candidates import CANDIDATES, STYLE, EdgeKind, Operation, build_operation, candidates
from segwright.networks.unet import UNetConfig
from segwright.volumes.box import Shape

CELLS = ("down", "up")
ALPHA_PREFIX = "alphas."
"""How the names of the mixing weights begin."""
MOST_NODES = 6
_KEPT_EDGES = 2

Node = tuple[tuple[Operation, NonNegativeInt], ...]
"""The operation and the source of each edge that it sums. Sources 0 and 1 are the inputs, and 2 is the first node."""


class Cells(Config):
    """The section `cells`. Its nodes, if any, replace the U-Net's blocks, and `network` gives only the sizes."""

    down: tuple[Node, ...] = ()
    up: tuple[Node, ...] = ()

    @model_validator(mode="after")
    def _check_edges(self) -> Self:
        if len(self.down) != len(self.up) or len(self.down) > MOST_NODES:
            raise ValueError(f"down and up need the same number of nodes, at most {MOST_NODES}")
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


def edges(nodes: int) -> list[tuple[int, int]]:
    """Return the node and the source of every possible edge."""
    return [(node, source) for node in range(nodes) for source in range(node + 2)]


def weighted_sum(outputs: Sequence[Tensor], shares: Tensor) -> Tensor:
    """Return the weighted sum of an edge's operations. A share that is left over is the zero operation's."""
    total = outputs[0] * shares[0]
    for output, share in zip(outputs[1:], shares[1:], strict=False):
        total = torch.addcmul(total, output, share.to(output.dtype))
    return total


def discretise(shares: Mapping[str, Sequence[float]], nodes: int, *, zero: bool) -> Cells:
    """Return the found cells: each edge takes its likeliest operation but zero, and each node its two surest edges."""

    def choose_edges(cell: str, node: int) -> Node:
        options = []
        for source in range(node + 2):
            edge = shares[_key(cell, node, source)]
            names = candidates(edge_kind(cell, source), zero=zero)
            best = max(range(len(names) - zero), key=edge.__getitem__)
            # Times their number, so that lists of different lengths compare. Rounded, so that equal ones tie.
            options.append((-round(edge[best] * len(names), 6), source, names[best]))
        return tuple((name, source) for _, source, name in sorted(sorted(options)[:_KEPT_EDGES], key=lambda o: o[1]))

    return Cells(**{cell: tuple(choose_edges(cell, node) for node in range(nodes)) for cell in CELLS})


def _key(cell: str, node: int, source: int) -> str:
    return f"{cell}-{node + 2}-from-{source}"


class Cell(nn.Module):
    """A down or up cell at the stage `level`. Several edges of a node from one source are mixed."""

    def __init__(
        self, cell: str, nodes: Sequence[Node], sources: tuple[int, int], width: int, config: UNetConfig, level: int
    ) -> None:
        super().__init__()
        self.cell = cell
        self.level = level
        self.width = width
        ones = config.strides[0]
        coarser = level + (cell == "up")
        older = config.strides[level - 1] if cell == "down" else ones
        self.inputs = nn.ModuleList(
            ConvBlock(source, width, ones, stride, STYLE) for source, stride in zip(sources, (older, ones), strict=True)
        )
        self.edges = nn.ModuleDict()
        self._sources = [list(dict.fromkeys(source for _, source in node)) for node in nodes]
        for index, node in enumerate(nodes):
            for source in self._sources[index]:
                kind = edge_kind(cell, source)
                kernel = config.kernels[level if kind == "normal" else coarser]
                self.edges[_key(cell, index, source)] = nn.ModuleList(
                    build_operation(name, kind, width, kernel, config.strides[coarser])
                    for name, s in node
                    if s == source
                )

    def operations(self, key: str) -> list[nn.Module]:
        """Return the operations on an edge."""
        return list(self.edges[key].children())

    def forward(self, first: Tensor, second: Tensor, shares: Mapping[str, Tensor]) -> Tensor:
        states = [block(x) for block, x in zip(self.inputs, (first, second), strict=True)]
        for node, sources in enumerate(self._sources):
            parts: list[Tensor] = []
            for source in sources:
                key = _key(self.cell, node, source)
                outputs = [each(states[source]) for each in self.operations(key)]
                parts += [weighted_sum(outputs, shares[key])] if shares else outputs
            states.append(sum(parts[1:], parts[0]))
        return torch.cat(states[2:], 1)


class CellNet(nn.Module):
    """Two stems, a down cell for each deeper stage, and an up cell for each but the deepest.

    Without `cells` it holds every candidate, with weights that all down cells share, and others for all up cells.
    """

    def __init__(
        self, config: UNetConfig, channels: int, outputs: int, cells: Cells, *, nodes: int = 3, zero: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self._channels = channels
        self._outputs = outputs
        self._nodes = nodes
        self._zero = zero
        self.adopt(cells)

    @property
    def is_mixed(self) -> bool:
        """Whether it still holds every candidate."""
        return bool(self.alphas)

    def adopt(self, cells: Cells) -> None:
        """Rebuild every layer from these cells, with new weights."""
        config = self.config
        count = len(cells.down) or self._nodes
        nodes = dict(cells)
        self.alphas = nn.ParameterDict()
        self.costs = nn.Module()
        if not cells.down:
            nodes = {cell: _all_candidates(cell, count) for cell in CELLS}
            for cell, (node, source) in product(CELLS, edges(count)):
                size = len(candidates(edge_kind(cell, source), zero=self._zero))
                self.alphas[_key(cell, node, source)] = nn.Parameter(torch.zeros(size))
                self.costs.register_buffer(_key(cell, node, source), torch.zeros(size))

        inner = [max(width // 4, min(width, 8)) for width in config.widths]
        widths = [*config.widths[:2], *(count * width for width in inner[2:])]
        self.stems = nn.ModuleList(
            ConvBlock(source, widths[level], config.kernels[level], config.strides[level], STYLE)
            for level, source in enumerate((self._channels, widths[0]))
        )
        self.down = nn.ModuleList(
            Cell("down", nodes["down"], (widths[level - 2], widths[level - 1]), inner[level], config, level)
            for level in range(2, len(widths))
        )
        self.dropout = nn.Dropout(config.dropout)
        self.up = nn.ModuleList()
        coarser = widths[-1]
        for level in reversed(range(len(widths) - 1)):
            self.up.append(Cell("up", nodes["up"], (widths[level], coarser), inner[level], config, level))
            coarser = count * inner[level]
        self.head = conv_type(len(config.divisor))(coarser, self._outputs, 1)

    def shares(self) -> dict[str, Tensor]:
        """Return the weights of each edge's candidates, which sum to 1."""
        return {key: alpha.softmax(0) for key, alpha in self.alphas.items()}

    def mixed_edges(self, patch: Shape) -> Iterator[tuple[str, Shape, list[nn.Module]]]:
        """Yield each edge of each cell: its key, its input's shape (channels, *size), and its candidates."""
        sizes = [patch]
        for stride in self.config.strides[1:]:
            sizes.append(tuple(length // step for length, step in zip(sizes[-1], stride, strict=True)))
        for cell in (module for module in self.modules() if isinstance(module, Cell)):
            for node, source in edges(self._nodes):
                level = cell.level + {"normal": 0, "down": -1, "up": 1}[edge_kind(cell.cell, source)]
                key = _key(cell.cell, node, source)
                yield key, (cell.width, *sizes[level]), cell.operations(key)

    def forward(self, x: Tensor) -> Tensor:
        shares = self.shares()
        skips = []
        for stem in self.stems:
            x = stem(x)
            skips.append(x)
        for cell in self.down:
            skips.append(self.dropout(cell(*skips[-2:], shares)))
        x = skips.pop()
        for cell in self.up:
            x = cell(skips.pop(), x, shares)
        return self.head(x)


def _all_candidates(cell: str, nodes: int) -> list[Node]:
    return [
        tuple((name, source) for source in range(node + 2) for name in CANDIDATES[edge_kind(cell, source)])
        for node in range(nodes)
    ]
