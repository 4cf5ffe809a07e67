"""A U-Net of cells as an `Architecture`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from segwright.choices import flatten_section
from segwright.errors import InputError
from segwright.networks.architecture import Architecture
from segwright.networks.cells import CellNet


@dataclass(frozen=True, kw_only=True)
class CellArchitecture(Architecture):
    """A network of the cells in `structure`. Until a search has found them, it mixes every candidate operation."""

    nodes: int = 3
    """In each cell that is being searched."""
    zero: bool = False
    """Whether the search may drop an edge."""

    role = "The stages and widths of the network of cells."

    def _build_plain(self) -> nn.Module:
        cells = self.structure.cells
        return CellNet(self.network, self.channels, self.head.outputs, cells, nodes=self.nodes, zero=self.zero)

    def kept_settings(self) -> dict[str, Any]:
        if not self.structure.cells.down:
            raise InputError("--init: that model is still being searched. Finish its run first.")
        return super().kept_settings() | flatten_section("cells", self.structure.cells)
