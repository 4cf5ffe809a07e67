"""Units of length, and voxel sizes as microscopy formats state them: axis by axis, and often only in part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

MM = {
    unit: size
    for size, units in {
        1e3: "m meter meters metre metres",
        10.0: "cm centimeter centimeters centimetre centimetres",
        1.0: "mm millimeter millimeters millimetre millimetres",
        1e-3: "um \u00b5m \u03bcm micron microns micrometer micrometers micrometre micrometres",
        1e-6: "nm nanometer nanometers nanometre nanometres",
        1e-7: "\u00e5 angstrom angstroms",
        1e-9: "pm picometer picometers picometre picometres",
    }.items()
    for unit in units.split()
}
"""The length of each unit in mm, by its name in lower case."""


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


def former_spacing(scales: Sequence[Scale]) -> tuple[float, ...]:
    """Return the voxel size in mm that version 1 of `Reading` gives OME's scales: a missing step is that along x."""
    return tuple(scale.mm or scales[-1].mm for scale in scales) if scales[-1].mm else ()
