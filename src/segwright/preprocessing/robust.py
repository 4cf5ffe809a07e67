"""What the robust preprocessing measures in a whole image, be it in memory or read from its files by box."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.config import Config
from segwright.preprocessing.borders import content_box
from segwright.preprocessing.levels import Levels, apply_levels, fixed_levels, measure_levels, needs_sample, sample_of
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.padding import Padding, find_padding, unpadded
from segwright.preprocessing.tiles import BoxReader
from segwright.volumes.box import Array, Box, Shape

_MOST_PADDINGS = 2  # in one channel, such as a white scale bar and a black field stop
_ROWS = 8


class Measured(Config):
    content: tuple[Shape, Shape]
    """The corners of the box inside the empty borders."""
    paddings: tuple[Padding, ...]
    levels: tuple[Levels, ...]

    @property
    def crop(self) -> Box:
        return Box(*self.content)

    def normalised(self, values: Array, hows: Sequence[Normalisation]) -> Tensor:
        """Any box of the image, channels first, as the network takes it."""
        return torch.stack([self.normalised_channel(values, index, how) for index, how in enumerate(hows)])

    def normalised_channel(self, values: Array, index: int, how: Normalisation) -> Tensor:
        copy = np.array(values[index], np.float32, order="C")
        for first in range(0, len(copy) if self.paddings else 0, _ROWS):  # so that no second copy is held
            copy[first : first + _ROWS] = unpadded(values[:, first : first + _ROWS], self.paddings)[index]
        apply_levels(copy, how, self.levels[index])
        return torch.from_numpy(copy)


def measure_image(read: BoxReader, shape: Shape, hows: Sequence[Normalisation], *, crop: bool) -> Measured:
    box = content_box(_above_air(read, hows), Box.of(shape)) if crop else Box.of(shape)
    if not any(map(needs_sample, hows)):
        return Measured(content=(box.start, box.stop), paddings=(), levels=tuple(map(fixed_levels, hows)))
    paddings: tuple[Padding, ...] = ()
    tiles, corners = sample_of(read, box, len(hows))
    for _ in range(_MOST_PADDINGS):
        found = find_padding(tiles, corners, hows)
        if not found:
            break
        paddings = (*paddings, *found)
        box = content_box(_without(paddings, read), box) if crop else box
        tiles, corners = sample_of(_without(paddings, read), box, len(hows))
    return Measured(content=(box.start, box.stop), paddings=paddings, levels=measure_levels(tiles, corners, hows))


def content_of(read: BoxReader, shape: Shape, hows: Sequence[Normalisation]) -> tuple[BoxReader, Box]:
    """A reader of the image without its padding, and the box inside its empty borders."""
    measured = measure_image(read, shape, hows, crop=True)
    return _without(measured.paddings, read), measured.crop


def _without(paddings: Sequence[Padding], read: BoxReader) -> BoxReader:
    return (lambda box: unpadded(read(box), paddings)) if paddings else read


def _above_air(read: BoxReader, hows: Sequence[Normalisation]) -> BoxReader:
    """In a CT, padding and flat air are one border."""
    if all(how.air is None for how in hows):
        return read
    airs = np.array([-np.inf if how.air is None else how.air for how in hows], np.float32)
    return lambda box: np.maximum(read(box), airs.reshape(-1, *[1] * len(box.shape)))
