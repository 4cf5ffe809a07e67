"""Read boxes of an image that may be too large to hold in memory."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from segwright.data.images.loading import match_channel_count, read_image
from segwright.data.images.rules import ReadingRules
from segwright.preprocessing.tiles import BoxReader, array_reader
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.header import get_header
from segwright.volumes.slides import read_level
from segwright.volumes.volume import Volume

_MAX_HELD_VALUES = 2**21
_MAX_SLAB_VALUES = 2**24


@dataclass(frozen=True)
class ImageFiles:
    """The files of one image, read box by box and converted to a model's number of channels."""

    paths: tuple[Path, ...]
    channels: int
    reading: ReadingRules
    level: int = 0
    """For a slide, the level of its pyramid that is read."""

    @cached_property
    def _volumes(self) -> list[Volume]:
        return [read_level(path, self.level) for path in self.paths]

    @property
    def shape(self) -> Shape:
        return self._volumes[0].shape

    @property
    def header(self) -> Volume:
        return self._volumes[0]

    @property
    def levels(self) -> tuple[Shape, ...]:
        """The shapes of the slide's levels, or none if the image is no slide. All its files must have the same."""
        first, *others = (get_header(volume).levels for volume in self._volumes)
        return first if all(levels == first for levels in others) else ()

    def read(self, box: Box) -> Array:
        """Return the voxels in the box, channels first."""
        image = read_image(
            self.paths, trust_grid=True, channels=self.channels, box=box, reading=self.reading, opened=self._volumes
        )
        return match_channel_count(image, self.channels, self.paths[0]).array

    def read_corner(self, box: Box) -> Array:
        """Return the first voxel of the box, channels first."""
        return self.read(Box.of((1,) * len(box.start), box.start))

    def reader(self) -> BoxReader:
        """Return a function that reads many small boxes quickly. A small image is read into memory once."""
        if self.channels * math.prod(self.shape) <= _MAX_HELD_VALUES:
            return array_reader(self.read(Box.of(self.shape)))
        return self.slab_reader()

    def slab_reader(self) -> BoxReader:
        """Return a function that reads boxes. If the format decodes whole planes, the last box's planes are cached."""
        first = self._volumes[0]
        plane = math.prod(self.shape[1:])
        if len(self.shape) < 3 or getattr(first.voxels, "grain", 1) not in (plane, first.channels * plane):
            return self.read
        read_slab = lru_cache(1)(self.read)

        def read_box(box: Box) -> Array:
            slab = Box.of(self.shape).along(0, box.start[0], box.stop[0])
            if self.channels * math.prod(slab.shape) > _MAX_SLAB_VALUES:
                return self.read(box)
            return read_slab(slab)[:, *box.within(slab).slices].copy()

        return read_box
