"""What microscopy formats and pictures state about an image beyond its voxels and its voxel size."""

from dataclasses import dataclass
from typing import Literal

from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

Encoding = Literal["plain", "palette", "white-is-zero", "calibrated", "CMYK", "YCbCr", "Lab", "premultiplied"]


@dataclass(frozen=True, kw_only=True)
class ImageHeader:
    """The base of those formats' headers. Tuples over the spatial axes run (z,) y, x."""

    channel_names: tuple[str, ...] = ()
    """One for each channel, or none."""
    stacked: str = ""
    """What the planes of a stack are, if the file says that they are not slices: `time points`, for one."""
    aspect: tuple[float, ...] = ()
    """The sides of a voxel over its shortest, where the file gives sizes without a unit."""
    origin: tuple[float, ...] = ()
    """The position of the first voxel, in voxels."""
    former_spacing: tuple[float, ...] | None = None
    """The voxel size in mm by version 1 of `Reading`, where that is another. Empty if that version finds none."""
    turn: int = 1
    """The value of the Orientation tag by which the voxels were turned upright."""
    encoding: Encoding = "plain"
    """How the stored values give an image's intensities. A label's values are the stored ones."""
    coefficients: tuple[float, ...] = ()
    """Of the polynomial of a calibrated or white-is-zero image, from the constant term."""
    palette: Array | None = None
    """Shape (entries, 3), where the voxels are indices of colours."""


def header_of(volume: Volume) -> ImageHeader:
    """Return the volume's header, or for another format one that states nothing."""
    return volume.header if isinstance(volume.header, ImageHeader) else ImageHeader()
