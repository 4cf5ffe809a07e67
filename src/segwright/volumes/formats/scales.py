"""Voxel sizes as microscopy formats state them: axis by axis, and often only in part."""

import math
from dataclasses import dataclass

from segwright.volumes.formats.axes import MM


@dataclass(frozen=True)
class Scale:
    """The step from voxel to voxel along one axis, and the first voxel's position. A size of 0 is not stated."""

    size: float = 0.0
    unit: str = ""
    origin: float = 0.0

    @property
    def is_stated(self) -> bool:
        return math.isfinite(self.size) and self.size != 0

    @property
    def mm(self) -> float:
        """The step in mm, or 0 if its size or its unit is not known."""
        return abs(self.size) * MM.get(self.unit.strip().lower(), 0) if self.is_stated else 0.0
