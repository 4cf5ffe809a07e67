"""What the robust preprocessing measures in a whole image, be it in memory or read from its files by box."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.config import Config
from segwright.planning.borders import content_box
from segwright.planning.image_files import ImageFiles
from segwright.planning.levels import Levels, measure_levels, normalised_by
from segwright.planning.normalisation import Normalisation
from segwright.planning.tiles import BoxReader
from segwright.volumes.box import Array, Box, Shape


class Measured(Config):
    content: tuple[Shape, Shape]
    """The corners of the box inside the empty borders."""
    levels: tuple[Levels, ...]

    @property
    def crop(self) -> Box:
        return Box(*self.content)

    def normalised(self, values: Array, hows: Sequence[Normalisation]) -> Tensor:
        """Any box of the image, channels first."""
        return torch.stack(list(map(normalised_by, values, hows, self.levels)))


def measure_image(read: BoxReader, shape: Shape, hows: Sequence[Normalisation], *, crop: bool) -> Measured:
    box = without_borders(read, shape, hows) if crop else Box.of(shape)
    return Measured(content=(box.start, box.stop), levels=measure_levels(read, box, hows))


def measure_files(files: ImageFiles, hows: Sequence[Normalisation], *, crop: bool) -> Measured:
    """Only the borders and a sample are read."""
    return measure_image(files.reader(), files.shape, hows, crop=crop)


def without_borders(read: BoxReader, shape: Shape, hows: Sequence[Normalisation]) -> Box:
    """The box of the content. In a CT, padding and flat air are one border."""
    if all(how.air is None for how in hows):
        return content_box(read, Box.of(shape))
    airs = np.array([-np.inf if how.air is None else how.air for how in hows], np.float32)
    return content_box(lambda box: np.maximum(read(box), airs.reshape(-1, *[1] * len(shape))), Box.of(shape))
