"""Voxels that know where they are 0, so that the empty parts of a large mask need no reading."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.box import Array, Box


@dataclass(frozen=True)
class SparseVoxels(LazyVoxels):
    """Lazy voxels with a cheap test of whether a box may hold anything but 0."""

    _: KW_ONLY
    has_content: Callable[[Box], bool]

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        has_content = self.has_content(Box.from_key(key[1:], self.shape[1:]))
        return self.read(key) if has_content else np.zeros(Box.from_key(key, self.shape).shape, self.dtype)


def is_blank(volume: BaseVolume, box: Box) -> bool:
    """Return whether the box is known to be all 0 without reading it."""
    return isinstance(volume.voxels, SparseVoxels) and not volume.voxels.has_content(box)
