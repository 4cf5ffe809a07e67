"""An image that may be too large to hold, read by box as a model takes it."""

import math
from dataclasses import dataclass
from pathlib import Path

from segwright.datasets.images import read_image, with_channels
from segwright.datasets.reading import Reading
from segwright.planning.tiles import BoxReader, array_reader
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import read

_HELD_VALUES = 2**21


@dataclass(frozen=True)
class ImageFiles:
    paths: tuple[Path, ...]
    channels: int
    reading: Reading

    @property
    def shape(self) -> Shape:
        return read(self.paths[0]).shape

    def read(self, box: Box) -> Array:
        image = read_image(self.paths, trust_grid=True, channels=self.channels, box=box, reading=self.reading)
        return with_channels(image, self.channels, self.paths[0]).array

    def corner(self, box: Box) -> Array:
        """The first voxel of the box, channels first."""
        return self.read(Box.of((1,) * len(box.start), box.start))

    def reader(self) -> BoxReader:
        """For many small boxes. A small image is read only once."""
        whole = Box.of(self.shape)
        return array_reader(self.read(whole)) if self.channels * math.prod(whole.shape) <= _HELD_VALUES else self.read
