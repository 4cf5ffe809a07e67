"""An image that may be too large to hold, read by box as a model takes it."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from segwright.data.images import image_of, with_channels
from segwright.data.reading import Reading
from segwright.preprocessing.tiles import BoxReader, array_reader
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import read
from segwright.volumes.volume import Volume

_HELD_VALUES = 2**21
_SLAB_VALUES = 2**24


@dataclass(frozen=True)
class ImageFiles:
    paths: tuple[Path, ...]
    channels: int
    reading: Reading

    @cached_property
    def _opened(self) -> list[Volume]:
        return [read(path) for path in self.paths]

    @property
    def shape(self) -> Shape:
        return self._opened[0].shape

    def read(self, box: Box) -> Array:
        image = image_of(
            self._opened, self.paths, trust_grid=True, channels=self.channels, box=box, reading=self.reading
        )
        return with_channels(image, self.channels, self.paths[0]).array

    def corner(self, box: Box) -> Array:
        """The first voxel of the box, channels first."""
        return self.read(Box.of((1,) * len(box.start), box.start))

    def reader(self) -> BoxReader:
        """For many small boxes. A small image is read only once."""
        whole = Box.of(self.shape)
        if self.channels * math.prod(whole.shape) <= _HELD_VALUES:
            return array_reader(self.read(whole))
        return self.part_reader()

    def part_reader(self) -> BoxReader:
        """For many small boxes. Where the format decodes plane by plane, the last box's planes are kept."""
        whole = Box.of(self.shape)
        first = self._opened[0]
        plane = math.prod(whole.shape[1:])
        if len(whole.shape) < 3 or getattr(first.voxels, "grain", 1) not in (plane, first.channels * plane):
            return self.read
        read_slab = lru_cache(1)(self.read)

        def read_box(box: Box) -> Array:
            slab = whole.along(0, box.start[0], box.stop[0])
            if self.channels * math.prod(slab.shape) > _SLAB_VALUES:
                return self.read(box)
            return read_slab(slab)[:, *box.within(slab).slices].copy()

        return read_box
