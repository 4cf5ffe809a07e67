"""What microscopy formats and pictures state about an image: its voxel size, often only in part, and its colours."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from segwright.errors import InputError
from segwright.volumes.base import BaseVolume, Voxels
from segwright.volumes.box import Array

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
Encoding = Literal["plain", "palette", "white-is-zero", "calibrated", "CMYK", "YCbCr", "Lab", "premultiplied"]
_RGB_FROM_YCBCR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)  # ITU-R BT.601
log = logging.getLogger(__name__)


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


@dataclass(frozen=True, kw_only=True)
class ImageHeader:
    """What a file states beyond its voxels. Tuples over the spatial axes run (z,) y, x."""

    channel_names: tuple[str, ...] = ()
    """A name for each channel, or none."""
    plane_kind: str = ""
    """What the planes of a stack are, if the file says that they are not slices: `time points`, for one."""
    scales: tuple[Scale, ...] = ()
    """A scale for each spatial axis, or none. The volume has a voxel size only if all are in a known unit."""
    former_spacing: tuple[float, ...] | None = None
    """The voxel size in mm by version 1 of `Reading`, where that is another. Empty if that version finds none."""
    orientation: int = 1
    """The value of the Orientation tag by which the voxels were turned upright."""
    viewers_ignore_orientation: bool = True
    """Whether many viewers ignore that tag in this format, so that a label may be drawn on the stored rows."""
    encoding: Encoding = "plain"
    """How the stored values give an image's intensities. A label's values are the stored ones."""
    coefficients: tuple[float, ...] = ()
    """The polynomial of a calibrated or white-is-zero image, from the constant term."""
    palette: Array | None = None
    """The colours, of shape (entries, 3), if the voxels are indices into them."""

    @property
    def aspect(self) -> tuple[float, ...]:
        """The sides of a voxel over its shortest, if they differ and the file gives them without a unit."""
        if self.plane_kind or not all(scale.is_stated and not scale.mm for scale in self.scales):
            return ()
        sizes = [abs(scale.size) for scale in self.scales]
        return tuple(size / min(sizes) for size in sizes) if len(set(sizes)) > 1 else ()


def make_volume(voxels: Voxels, header: ImageHeader, path: Path, *, label: bool) -> BaseVolume:
    """Return a volume with the header, and with a voxel size if the header states one for every axis."""
    if label and header.encoding in ("CMYK", "Lab"):  # its channels would be taken for RGB
        raise InputError(f"is a label in {header.encoding} colours. Save it as grey values, or as RGB.")
    sizes = [scale.mm for scale in header.scales]
    is_sized = bool(sizes) and all(sizes) and not header.plane_kind
    if header.plane_kind and not label:
        log.info("%s: its planes are %s, so it has no voxel size.", path, header.plane_kind)
    elif any(sizes) and not is_sized and not label:
        axis = "zyx"[sizes.index(0) - len(sizes)]
        log.info("%s states no step along %s, and so no voxel size. --set spacing gives one in mm.", path, axis)
    if len(header.channel_names) != voxels.shape[0]:
        header = replace(header, channel_names=())
    return replace(BaseVolume.from_spacing(voxels, sizes if is_sized else None), header=header)


def get_header(volume: BaseVolume) -> ImageHeader:
    """Return the volume's header, or for another format one that states nothing."""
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
