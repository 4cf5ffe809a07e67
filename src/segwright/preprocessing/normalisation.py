"""Bringing one channel's values to the range that a network expects."""

from collections.abc import Iterator

import numpy as np
from pydantic import PositiveFloat
from torch import Tensor

from segwright.config import Config
from segwright.volumes.box import Array

FARTHEST_BLANK = 4
"""How many spreads from the mean the blank of a masked channel may lie."""

_CHUNK = 2**20


class Normalisation(Config):
    """For one channel. What is left out is measured on each image."""

    clip: tuple[float, float] | None = None
    mean: float | None = None
    std: PositiveFloat | None = None
    masked: bool = False
    """Whether that measuring leaves out the blank, as round a skull-stripped brain."""
    unit_range: bool = False
    """Whether the lowest value and the range are measured, in place of the mean and the spread."""
    air: float | None = None
    """For the robust preprocessing: lower values are padding, and are read as this one."""
    glass: bool = False
    """For the robust preprocessing: whether the whitest voxels of a colour image are left out of the measuring."""
    despeckle: bool = False
    """For the robust preprocessing: whether hot and dead pixels, and regions of one such value, are repaired."""

    @property
    def is_for_robust(self) -> bool:
        """Whether it asks for something that only the robust preprocessing does."""
        return self.air is not None or self.glass or self.despeckle

    @property
    def limits(self) -> tuple[float | None, float | None]:
        """The lowest and the highest value that the robust preprocessing keeps."""
        if self.clip is None:
            return self.air, None
        return self.clip[0] if self.air is None else max(self.air, self.clip[0]), self.clip[1]

    def clipped(self, values: Array) -> Array:
        """A single-precision copy, within the limits."""
        values = values.astype(np.float32)
        return values if self.limits == (None, None) else np.clip(values, self.limits[0], self.limits[1])


def is_measured(how: Normalisation) -> bool:
    """Whether each image is scaled by its own values."""
    return how.unit_range or how.mean is None or how.std is None


def normalise(values: Tensor, how: Normalisation, blank: Tensor | None) -> tuple[float, float]:
    """Shifts and scales contiguous, clipped values in place, with no second copy. Returns the shift and the scale."""

    def sample() -> Iterator[Tensor]:
        parts = values.view(-1).split(_CHUNK)
        if blank is None or blank.all():
            return iter(parts)
        return (part[~skip] for part, skip in zip(parts, blank.view(-1).split(_CHUNK), strict=True))

    def mean_of(parts: Iterator[Tensor]) -> float:
        sums = [(part.sum().item(), len(part)) for part in parts]
        return sum(total for total, _ in sums) / sum(count for _, count in sums)

    shift = values.min().item() if how.unit_range else mean_of(sample()) if how.mean is None else how.mean
    values.sub_(shift)
    scale = values.max().item() if how.unit_range else how.std or mean_of(part.square() for part in sample()) ** 0.5
    values.div_(scale or 1)
    return shift, scale or 1
