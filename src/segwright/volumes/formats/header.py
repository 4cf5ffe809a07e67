"""What microscopy formats and pictures state about an image beyond its voxels and its voxel size."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from segwright.volumes.box import Array
from segwright.volumes.formats.scales import Scale
from segwright.volumes.volume import Volume, Voxels

Encoding = Literal["plain", "palette", "white-is-zero", "calibrated", "CMYK", "YCbCr", "Lab", "premultiplied"]
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ImageHeader:
    """The base of those formats' headers. Tuples over the spatial axes run (z,) y, x."""

    channel_names: tuple[str, ...] = ()
    """One for each channel, or none."""
    stacked: str = ""
    """What the planes of a stack are, if the file says that they are not slices: `time points`, for one."""
    scales: tuple[Scale, ...] = ()
    """One for each spatial axis, or none. The volume has a voxel size only if all are in a known unit."""
    former_spacing: tuple[float, ...] | None = None
    """The voxel size in mm by version 1 of `Reading`, where that is another. Empty if that version finds none."""
    turn: int = 1
    """The value of the Orientation tag by which the voxels were turned upright."""
    turn_is_disputed: bool = True
    """Whether many viewers ignore that tag in this format, so that a label may be drawn on the stored rows."""
    encoding: Encoding = "plain"
    """How the stored values give an image's intensities. A label's values are the stored ones."""
    coefficients: tuple[float, ...] = ()
    """Of the polynomial of a calibrated or white-is-zero image, from the constant term."""
    palette: Array | None = None
    """Shape (entries, 3), where the voxels are indices of colours."""

    @property
    def aspect(self) -> tuple[float, ...]:
        """The sides of a voxel over its shortest, if they differ and the file gives them without a unit."""
        if self.stacked or not all(scale.is_stated and not scale.mm for scale in self.scales):
            return ()
        sizes = [abs(scale.size) for scale in self.scales]
        return tuple(size / min(sizes) for size in sizes) if len(set(sizes)) > 1 else ()


def described(voxels: Voxels, header: ImageHeader, path: Path, *, label: bool) -> Volume:
    """Return the volume with its header, and with a voxel size if that states a whole one."""
    sizes = [scale.mm for scale in header.scales]
    is_sized = bool(sizes) and all(sizes) and not header.stacked
    if header.stacked and not label:
        log.info("%s: its planes are %s, so it has no voxel size.", path, header.stacked)
    elif any(sizes) and not is_sized and not label:
        axis = "zyx"[sizes.index(0) - len(sizes)]
        log.info("%s states no step along %s, and so no voxel size. --set spacing gives one in mm.", path, axis)
    if len(header.channel_names) != voxels.shape[0]:
        header = replace(header, channel_names=())
    return replace(Volume.from_spacing(voxels, sizes if is_sized else None), header=header)


def header_of(volume: Volume) -> ImageHeader:
    """Return the volume's header, or for another format one that states nothing."""
    return volume.header if isinstance(volume.header, ImageHeader) else ImageHeader()
