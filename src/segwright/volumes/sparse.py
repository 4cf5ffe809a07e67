"""Voxels that know where they are 0, so that the empty parts of a large mask need no reading."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.box import Box


@dataclass(frozen=True)
class SparseVoxels(LazyVoxels):
    """Lazy voxels with a cheap test of whether a box may hold anything but 0."""

    _: KW_ONLY
    has_content: Callable[[Box], bool]


def is_blank(volume: BaseVolume, box: Box) -> bool:
    """Return whether the box is known to be all 0 without reading it."""
    return isinstance(volume.voxels, SparseVoxels) and not volume.voxels.has_content(box)
