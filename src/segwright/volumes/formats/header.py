"""What microscopy formats and pictures state about an image beyond its voxels and its voxel size."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from segwright.volumes.base import BaseVolume, Voxels
from segwright.volumes.box import Array
from segwright.volumes.formats.scales import Scale

Encoding = Literal["plain", "palette", "white-is-zero", "calibrated", "CMYK", "YCbCr", "Lab", "premultiplied"]
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ImageHeader:
    """The base class of those formats' headers. Tuples over the spatial axes run (z,) y, x."""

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
