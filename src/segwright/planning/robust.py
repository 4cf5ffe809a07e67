"""What the robust preprocessing measures in a whole image, be it in memory or read from its files by box."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.config import Config
from segwright.planning.borders import content_box
from segwright.planning.levels import Levels, apply_levels, measure_levels
from segwright.planning.normalisation import Normalisation, is_measured
from segwright.planning.padding import Padding, find_padding
from segwright.planning.tiles import BoxReader
from segwright.volumes.box import Array, Box, Shape


class Measured(Config):
    content: tuple[Shape, Shape]
    """The corners of the box inside the empty borders."""
    padding: tuple[Padding, ...] | None
    levels: tuple[Levels, ...]

    @property
    def crop(self) -> Box:
        return Box(*self.content)

    def normalised(self, values: Array, hows: Sequence[Normalisation]) -> Tensor:
        """Any box of the image, channels first, as the network takes it."""
        return torch.stack([self.normalised_channel(values, index, how) for index, how in enumerate(hows)])

    def normalised_channel(self, values: Array, index: int, how: Normalisation) -> Tensor:
        channel = values[index]
        copy = self.padding[index].replaced(channel) if self.padding else np.array(channel, np.float32, order="C")
        apply_levels(copy, how, self.levels[index])
        return torch.from_numpy(copy)


def measure_image(read: BoxReader, shape: Shape, hows: Sequence[Normalisation], *, crop: bool) -> Measured:
    read, box, padding = _content(read, Box.of(shape), hows, crop=crop)
    return Measured(content=(box.start, box.stop), padding=padding, levels=measure_levels(read, box, hows))


def content_of(read: BoxReader, shape: Shape, hows: Sequence[Normalisation]) -> tuple[BoxReader, Box]:
    """A reader of the image without its padding, and the box inside its empty borders."""
    return _content(read, Box.of(shape), hows, crop=True)[:2]


def _content(
    read: BoxReader, whole: Box, hows: Sequence[Normalisation], *, crop: bool
) -> tuple[BoxReader, Box, tuple[Padding, ...] | None]:
    box = content_box(_above_air(read, hows), whole) if crop else whole
    is_fixed = not all(map(is_measured, hows))
    padding = None if is_fixed else find_padding(read, box, has_flat_ground=any(how.masked for how in hows))
    if padding is None:
        return read, box, None

    def unpadded(part: Box) -> Array:
        return np.stack(list(map(Padding.replaced, padding, read(part))))

    return unpadded, content_box(unpadded, box) if crop else box, padding


def _above_air(read: BoxReader, hows: Sequence[Normalisation]) -> BoxReader:
    """In a CT, padding and flat air are one border."""
    if all(how.air is None for how in hows):
        return read
    airs = np.array([-np.inf if how.air is None else how.air for how in hows], np.float32)
    return lambda box: np.maximum(read(box), airs.reshape(-1, *[1] * len(box.shape)))
