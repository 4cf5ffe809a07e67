"""A U-Net of cells. While it is searched, each edge is a weighted mix of operations; afterwards, one operation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from segwright.choices import flatten_section
from segwright.errors import InputError
from segwright.networks.architecture import Architecture
from segwright.networks.blocks import ConvBlock, Style, layer_type
from segwright.networks.structure import CANDIDATES, Cells, EdgeKind, Node, Operation, edge_kind
from segwright.networks.unet import Stages, UNetConfig
from segwright.volumes.box import Shape

CELLS = ("down", "up")
_STYLE = Style("group")


@dataclass(frozen=True, kw_only=True)
class CellArchitecture(Architecture):
    """A network of the cells in `structure`. Until a search has found them, it mixes all candidate operations."""

    nodes: int = 3
    zero: bool = False

    role = "The stages and widths of the network of cells."

    def _build_plain(self) -> nn.Module:
        return CellNet(self)

    def kept_settings(self) -> dict[str, Any]:
        if not self.structure.cells.down:
            raise InputError("--init: that model is still being searched. Finish its run first.")
        return super().kept_settings() | flatten_section("cells", self.structure.cells)


def weighted_sum(outputs: Sequence[Tensor], shares: Tensor) -> Tensor:
    """Return the weighted sum of an edge's operations. An extra weight at the end belongs to the zero operation."""
    total = outputs[0] * shares[0]
    for output, share in zip(outputs[1:], shares[1:], strict=False):
        total = torch.addcmul(total, output, share.to(output.dtype))
    return total


def discretise(shares: Mapping[str, Sequence[float]], nodes: int) -> Cells:
    """Return the found cells: each edge keeps its strongest non-zero operation, each node its two strongest edges."""

    def choose_edges(cell: str, node: int) -> Node:
        options = []
        for source in range(node + 2):
            edge = shares[_key(cell, node, source)]
            names = CANDIDATES[edge_kind(cell, source)]
            best = max(range(len(names)), key=edge.__getitem__)
            # Scaled by the number of candidates, so that edges are comparable. Rounded, so that equal weights tie.
            options.append((-round(edge[best] * len(edge), 6), source, names[best]))
        strongest = sorted(options)[:2]
        return tuple((name, source) for _, source, name in sorted(strongest, key=lambda option: option[1]))

    return Cells(**{cell: tuple(choose_edges(cell, node) for node in range(nodes)) for cell in CELLS})


def _key(cell: str, node: int, source: int) -> str:
    return f"{cell}-{node + 2}-from-{source}"


class Cell(nn.Module):
    """A down or up cell at the stage `level`. Several edges of a node from one source are mixed."""

    def __init__(
        self, cell: str, nodes: Sequence[Node], channels: tuple[int, int], width: int, config: UNetConfig, level: int
    ) -> None:
        super().__init__()
        self.cell = cell
        self.width = width
        ones = config.strides[0]
        coarser = level + (cell == "up")
        inputs = zip(channels, (config.strides[level - 1] if cell == "down" else ones, ones), strict=True)
        self.inputs = nn.ModuleList(ConvBlock(n, width, ones, stride, _STYLE) for n, stride in inputs)
        self.edges = nn.ModuleDict()
        self.input_levels: dict[str, int] = {}
        self._sources = [list(dict.fromkeys(source for _, source in node)) for node in nodes]
        for index, node in enumerate(nodes):
            for source in self._sources[index]:
                kind = edge_kind(cell, source)
                kernel = config.kernels[level if kind == "normal" else coarser]
                names = [name for name, start in node if start == source]
                operations = [build_operation(name, kind, width, kernel, config.strides[coarser]) for name in names]
                self.edges[_key(cell, index, source)] = nn.ModuleList(operations)
                self.input_levels[_key(cell, index, source)] = level + {"normal": 0, "down": -1, "up": 1}[kind]

    def forward(self, first: Tensor, second: Tensor, shares: Mapping[str, Tensor]) -> Tensor:
        states = [block(x) for block, x in zip(self.inputs, (first, second), strict=True)]
        for node, sources in enumerate(self._sources):
            parts: list[Tensor] = []
            for source in sources:
                key = _key(self.cell, node, source)
                outputs = [each(states[source]) for each in self.edges[key].children()]
                parts += [weighted_sum(outputs, shares[key])] if shares else outputs
            states.append(sum(parts[1:], parts[0]))
        return torch.cat(states[2:], 1)


class CellNet(nn.Module):
    """Two stems, a down cell for each deeper stage, and an up cell for each but the deepest.

    Without `cells` it contains every candidate, mixed by `alphas`: one set for the down cells, one for the up cells.
    """

    def __init__(self, architecture: CellArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.adopt(architecture.structure.cells)

    @property
    def is_mixed(self) -> bool:
        """Whether it still contains every candidate operation."""
        return bool(self.alphas)

    def adopt(self, cells: Cells) -> None:
        """Rebuild every layer from these cells, with new weights."""
        config = self.architecture.network
        count = len(cells.down) or self.architecture.nodes
        nodes = dict(cells)
        self.alphas = nn.ParameterDict()
        self.costs = nn.Module()
        if not cells.down:
            nodes = {cell: [self._add_mixed_node(cell, node) for node in range(count)] for cell in CELLS}

        inner = [max(width // 4, min(width, 8)) for width in config.widths]
        widths = [*config.widths[:2], *(count * width for width in inner[2:])]
        self.stems = Stages(
            ConvBlock(source, widths[level], config.kernels[level], config.strides[level], _STYLE)
            for level, source in enumerate((self.architecture.channels, widths[0]))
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
        self.head = layer_type("Conv", len(config.divisor))(coarser, self.architecture.head.outputs, 1)

    def _add_mixed_node(self, cell: str, node: int) -> Node:
        """Register the mixing weights and costs of a node's edges, and return the node with every candidate."""
        edges: list[tuple[Operation, int]] = []
        for source in range(node + 2):
            names = CANDIDATES[edge_kind(cell, source)]
            edges += [(name, source) for name in names]
            size = len(names) + self.architecture.zero  # zero comes last, and has no module
            self.alphas[_key(cell, node, source)] = nn.Parameter(torch.zeros(size))
            self.costs.register_buffer(_key(cell, node, source), torch.zeros(size))
        return tuple(edges)

    def shares(self) -> dict[str, Tensor]:
        """Return the weights of each edge's candidates, which sum to 1."""
        return {key: alpha.softmax(0) for key, alpha in self.alphas.items()}

    def mixed_edges(self, patch: Shape) -> Iterator[tuple[str, Shape, Iterable[nn.Module]]]:
        """Yield each edge of each cell: its key, its input's shape (channels, *size), and its candidates."""
        sizes = patch // np.cumprod(self.architecture.network.strides, axis=0)
        for cell in (module for module in self.modules() if isinstance(module, Cell)):
            for key, edge in cell.edges.items():
                yield key, (cell.width, *sizes[cell.input_levels[key]].tolist()), edge.children()

    def forward(self, x: Tensor) -> Tensor:
        shares = self.shares()
        skips = self.stems(x)
        for cell in self.down:
            skips.append(self.dropout(cell(*skips[-2:], shares)))
        x = skips.pop()
        for cell in self.up:
            x = cell(skips.pop(), x, shares)
        return self.head(x)


def build_operation(name: Operation, kind: EdgeKind, width: int, kernel: Shape, stride: Shape) -> nn.Module:
    """Build an operation. A `down` edge divides the size by the stride, and an `up` edge multiplies it."""
    ones = (1,) * len(kernel)
    convolve = partial(ConvBlock, width, width, kernel, ones if kind == "normal" else stride, transposed=kind == "up")
    match name:
        case "conv" | "dilated":
            return convolve(_STYLE, dilation=2 if name == "dilated" else 1)
        case "separable":
            depthwise = convolve(Style("none"), act=False, groups=width)
            return nn.Sequential(depthwise, ConvBlock(width, width, ones, ones, _STYLE))
        case "excitation":
            return nn.Sequential(_Excitation(width), convolve(_STYLE))
        case "average-pool" | "max-pool":
            return _Pool("max" if name == "max-pool" else "avg", stride)
    return nn.Identity()


class _Excitation(nn.Module):
    """Squeeze-and-excitation: scales each channel by a gate computed from all channels' means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(width // 4, 1)
        self.gate = nn.Sequential(nn.Linear(width, narrow), nn.ReLU(), nn.Linear(narrow, width), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean(list(range(2, x.ndim))))[(..., *[None] * (x.ndim - 2))]


class _Pool(nn.Module):
    def __init__(self, kind: str, stride: Shape) -> None:
        super().__init__()
        self._pool = partial(getattr(functional, f"{kind}_pool{len(stride)}d"), kernel_size=stride)

    def forward(self, x: Tensor) -> Tensor:
        return self._pool(x.float()).to(x.dtype)  # PyTorch cannot average 16-bit volumes on a CPU
