"""Metadata of microscopy and 2D image formats: the spacing, which may be incomplete, and the colour encoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.base import BaseVolume, Voxels
from segwright.volumes.box import Array, Shape

MM_PER_UNIT = {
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
_SECONDS_PER_UNIT = {
    unit: length
    for length, units in {
        1e-6: "us \u00b5s \u03bcs microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec second seconds",
        60.0: "min minute minutes",
        3600.0: "h hr hour hours",
        86400.0: "d day days",
    }.items()
    for unit in units.split()
}
Encoding = Literal["plain", "palette", "white-is-zero", "calibrated", "CMYK", "YCbCr", "Lab", "premultiplied"]
_RGB_FROM_YCBCR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)  # ITU-R BT.601


@dataclass(frozen=True)
class Scale:
    """The spacing (`size`) and the origin along one axis. A size of 0 means unknown."""

    size: float = 0.0
    unit: str = ""
    origin: float = 0.0

    @property
    def is_stated(self) -> bool:
        return math.isfinite(self.size) and self.size != 0

    @property
    def mm(self) -> float:
        """The spacing in mm, or 0 if its size or its unit is not known."""
        return abs(self.size) * MM_PER_UNIT.get(self.unit.strip().lower(), 0) if self.is_stated else 0.0

    @property
    def seconds(self) -> float:
        """The step along a time axis in seconds, or 0 if its size or its unit is not known."""
        return abs(self.size) * _SECONDS_PER_UNIT.get(self.unit.strip().lower(), 0) if self.is_stated else 0.0


def former_spacing(scales: Sequence[Scale]) -> tuple[float, ...]:
    """Return OME's spacing in mm as reader version 1 (see `Reading`) computes it: a missing axis takes x's spacing."""
    return tuple(scale.mm or scales[-1].mm for scale in scales) if scales[-1].mm else ()


@dataclass(frozen=True, kw_only=True)
class ImageHeader:
    """A file's metadata. Tuples over the spatial axes are in (z,) y, x order."""

    channel_names: tuple[str, ...] = ()
    """The name of each channel. Empty if the channels are unnamed."""
    plane_kind: str = ""
    """What the stack axis represents if it is not z, such as `time points`. Empty for z."""
    frames: int = 1
    """For a time series of volumes, their number. They follow each other along the stack axis."""
    interval: Scale = Scale()
    """The time from one frame to the next."""
    scales: tuple[Scale, ...] = ()
    """The scale of each spatial axis, or empty. The volume has a voxel size only if every scale has a known unit."""
    former_spacing: tuple[float, ...] | None = None
    """The spacing in mm under reader version 1: None if the same as the current one, () if that version finds none."""
    levels: tuple[Shape, ...] = ()
    """For a whole slide, the shape of each level, finest first. Empty for any other image."""
    orientation: int = 1
    """The value of the Orientation tag by which the voxels were rotated upright."""
    viewers_ignore_orientation: bool = True
    """Whether many viewers ignore the tag in this format, so a label may have been annotated on the unrotated image."""
    encoding: Encoding = "plain"
    """How to decode the stored values to intensities. Labels are never decoded."""
    coefficients: tuple[float, ...] = ()
    """The polynomial coefficients of a calibrated or white-is-zero image, lowest order first."""
    palette: Array | None = None
    """The colours, of shape (entries, 3), if the voxels are indices into them."""

    @property
    def aspect(self) -> tuple[float, ...]:
        """The spacing divided by its minimum, if it is anisotropic and has no unit; otherwise ()."""
        if self.plane_kind or not all(scale.is_stated and not scale.mm for scale in self.scales):
            return ()
        sizes = [abs(scale.size) for scale in self.scales]
        return tuple(size / min(sizes) for size in sizes) if len(set(sizes)) > 1 else ()


@dataclass(frozen=True)
class UnevenSlices:
    """The header of a DICOM series with uneven slices. On its even grid, each plane repeats the nearest slice."""

    sources: tuple[int, ...]
    """For each plane along the last axis, the plane at which that slice was acquired."""


def repeat_acquired_slices(array: Array, grid: BaseVolume) -> Array:
    """Return a mask on a grid with each plane between uneven slices made equal to the nearest slice."""
    return array[..., grid.header.sources] if isinstance(grid.header, UnevenSlices) else array


def make_volume(voxels: Voxels, header: ImageHeader, path: Path, *, label: bool) -> BaseVolume:
    """Return a volume with the header, and with a voxel size if the header has a spacing for every axis."""
    if label and header.encoding in ("CMYK", "Lab"):  # its channels would be mistaken for RGB
        raise InputError(f"is a label in {header.encoding} colours. Save it as grey values, or as RGB.")
    sizes = [scale.mm for scale in header.scales]
    is_sized = bool(sizes) and all(sizes) and not header.plane_kind
    if any(sizes) and not (is_sized or label or header.plane_kind):
        axis = "zyx"[sizes.index(0) - len(sizes)]
        log.info("%s states no step along %s, and so no voxel size. --set spacing gives one in mm.", path, axis)
    if len(header.channel_names) != voxels.shape[0]:
        header = replace(header, channel_names=())
    return replace(BaseVolume.from_spacing(voxels, sizes if is_sized else None), header=header)


def get_header(volume: BaseVolume) -> ImageHeader:
    """Return the volume's header, or an empty `ImageHeader` if its format has a different kind."""
    return volume.header if isinstance(volume.header, ImageHeader) else ImageHeader()


def decode_colours(array: Array, header: ImageHeader, name: object) -> Array:
    """Return a channels-first array with the header's encoding undone."""
    if header.palette is not None:
        is_grey = header.encoding == "palette" and bool((header.palette == header.palette[:, :1]).all())
        palette = header.palette[:, :1] if is_grey else header.palette
        return np.concatenate([np.moveaxis(palette.take(channel, axis=0, mode="clip"), -1, 0) for channel in array])
    white = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else 1
    match header.encoding:
        case "white-is-zero":
            has_alpha = len(array) == 2 and getattr(header, "in_colour", False)
            grey = array[:1] if has_alpha else array
            inverted = array.dtype.type(header.coefficients[0]) - grey
            return np.concatenate([inverted, array[1:]]) if has_alpha else inverted
        case "calibrated":
            return np.polyval(np.array(header.coefficients[::-1], np.float32), array.astype(np.float32))
        case "CMYK":
            colours = (white - array[:3]) * (1 - array[3].astype(np.float32) / white)
        case "YCbCr":
            centre = np.array([0, 1, 1], np.float32) * (white + 1) / 2
            colours = np.moveaxis((np.moveaxis(array[:3], 0, -1) - centre) @ _RGB_FROM_YCBCR.T, -1, 0)
        case "premultiplied":
            opacity = array[-1:].astype(np.float32) / white
            colours = np.concatenate([array[:-1] / np.where(opacity > 0, opacity, 1), array[-1:]])
        case "Lab":
            raise InputError(f"{name}: its colours are stored as CIE L*a*b*. Save it as RGB.")
        case _:
            return array
    if array.dtype.kind != "f":
        colours = np.rint(colours).clip(0, white)
    return colours.astype(array.dtype)
