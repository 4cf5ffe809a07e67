"""What the readers of microscope vendors' files share: an image that is read plane by plane."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import ChannelsFirst
from segwright.volumes.formats.header import ImageHeader, Scale, make_volume

Planes = Iterable[tuple[int, int]]
"""The time point and the slice of each plane."""
_AXES = "TZCYXS"


@dataclass(frozen=True)
class PlanarImage:
    """An image whose `read_planes` opens the file, and yields a box of each plane with the axes (c, y, x, colour)."""

    read_planes: Callable[[Planes, Box], Iterator[Array]]
    dtype: np.dtype[Any]
    sizes: Mapping[str, int]
    """The length of each axis, by its letter. S stands for the colours of an RGB camera."""
    scales: Mapping[str, Scale]
    """The steps along the axes T, Z, Y and X, where the file states them."""
    channel_names: Sequence[str] = ()
    tile: Mapping[str, int] = field(default_factory=dict)
    """The height (Y) and width (X) of the parts that must be decoded whole, if there are any."""

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes.get(axis, 1) for axis in _AXES)

    def make_volume(self, path: Path, *, label: bool) -> BaseVolume:
        """Return the lazy volume. An image with other axes than time, depth and channels is refused."""
        for axis, length in self.sizes.items():
            if axis not in set(_AXES) and length > 1:
                remedy = "Export the planes that you need as OME-TIFF, with no other axes than t, c, z, y and x."
                raise InputError(f"has {length} {axis}, which Segwright does not read. {remedy}")
        chunks = tuple(self.tile.get(axis, 1) for axis in _AXES) if self.tile else None
        voxels = ChannelsFirst(LazyVoxels(self.shape, self.dtype, self._read), _AXES, chunks, folds_time=True)
        header = ImageHeader(
            channel_names=tuple(self.channel_names),
            plane_kind=voxels.plane_kind,
            frames=voxels.frames,
            interval=self.scales.get("T", Scale()),
            scales=tuple(self.scales.get(axis, Scale()) for axis in "ZYX"[-len(voxels.spatial) :]),
        )
        return make_volume(voxels, header, path, label=label)

    def _read(self, key: tuple[slice, ...]) -> Array:
        box = Box.from_key(key, self.shape)
        planes = product(range(box.start[0], box.stop[0]), range(box.start[1], box.stop[1]))
        result = np.empty(box.shape, self.dtype)
        parts = self.read_planes(planes, Box(box.start[3:5], box.stop[3:5]))
        for index, part in zip(np.ndindex(box.shape[:2]), parts, strict=True):
            result[index] = part[key[2], :, :, key[5]]
        return result


def check_plane_count(path: Path, stored: int, declared: int) -> None:
    """Warn if a file stores fewer or more planes than its axes declare, as when an acquisition was stopped."""
    if stored != declared:
        outcome = "The missing ones are read as black" if stored < declared else "The last ones are left out"
        log.warning("%s holds %d planes, but its axes declare %d. %s.", path, stored, declared, outcome)
