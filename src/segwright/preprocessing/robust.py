"""Measure a whole image for the robust preprocessing, whether it is in memory or read from its files box by box."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.config import Config
from segwright.preprocessing.borders import find_content_box
from segwright.preprocessing.levels import Levels, apply_levels, find_fixed_levels, measure_levels, read_sample
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.padding import Padding, find_padding, replace_padding
from segwright.preprocessing.tiles import BoxReader
from segwright.volumes.box import Array, Box, Shape

_ROWS_PER_CHUNK = 8


class ImageMeasurements(Config):
    """An image's crop, its paddings and the levels of each channel, by which any box of it can be normalised."""

    content: tuple[Shape, Shape]
    """The corners of the box inside the empty borders."""
    paddings: tuple[Padding, ...]
    levels: tuple[Levels, ...]

    @property
    def crop(self) -> Box:
        return Box(*self.content)

    def unpad(self, read: BoxReader) -> BoxReader:
        """Return a reader of the image with its paddings replaced."""
        return _unpad(read, self.paddings)

    def normalise(self, values: Array, normalisations: Sequence[Normalisation]) -> Tensor:
        """Return a channels-first box of the image, normalised."""
        return torch.stack([self.normalise_channel(values, index, each) for index, each in enumerate(normalisations)])

    def normalise_channel(self, values: Array, index: int, normalisation: Normalisation) -> Tensor:
        """Return one channel of a channels-first box of the image, normalised."""
        channel = np.array(values[index], np.float32, order="C")
        if self.paddings:
            for start in range(0, len(channel), _ROWS_PER_CHUNK):  # avoids a second copy of the image
                rows = slice(start, start + _ROWS_PER_CHUNK)
                channel[rows] = replace_padding(values[:, rows], self.paddings)[index]
        apply_levels(channel, normalisation, self.levels[index])
        return torch.from_numpy(channel)


def measure_image(
    read: BoxReader, shape: Shape, normalisations: Sequence[Normalisation], *, crop: bool
) -> ImageMeasurements:
    """Return an image's paddings and levels, and if `crop`, the box inside its empty borders."""
    box = Box.of(shape)
    if crop and any(each.air is not None for each in normalisations):  # a CT's padding and air form one border
        air = np.array([-np.inf if each.air is None else each.air for each in normalisations], np.float32)
        box = find_content_box(lambda part: np.maximum(read(part), air.reshape(-1, *[1] * len(shape))), box)
    elif crop:
        box = find_content_box(read, box)
    paddings: list[Padding] = []
    levels = list(filter(None, map(find_fixed_levels, normalisations)))
    if len(levels) < len(normalisations):
        tiles, corners = read_sample(read, box, len(normalisations))
        for _ in range(2):  # a channel may have both a white scale bar and a black field stop
            found = find_padding(tiles, corners, normalisations)
            if not found:
                break
            paddings += found
            if crop:
                box = find_content_box(_unpad(read, paddings), box)
            tiles, corners = read_sample(_unpad(read, paddings), box, len(normalisations))
        levels = measure_levels(tiles, corners, normalisations)
    return ImageMeasurements(content=(box.start, box.stop), paddings=tuple(paddings), levels=tuple(levels))


def _unpad(read: BoxReader, paddings: Sequence[Padding]) -> BoxReader:
    return (lambda box: replace_padding(read(box), paddings)) if paddings else read
