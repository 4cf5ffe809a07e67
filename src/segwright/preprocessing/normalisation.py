"""The settings that bring a channel's values to the range that a network expects, and the plain z-score."""

from collections.abc import Iterable

import numpy as np
from pydantic import PositiveFloat
from torch import Tensor

from segwright.config import Config
from segwright.volumes.box import Array

MAX_BACKGROUND_STDS = 4
"""The largest absolute z-score of a masked background. Around a uniform object it could be in the hundreds."""

_CHUNK_VOXELS = 2**20


class Normalisation(Config):
    """How one channel is normalised. A mean or a standard deviation that is left out is measured on each image."""

    clip: tuple[float, float] | None = None
    mean: float | None = None
    std: PositiveFloat | None = None
    masked: bool = False
    """Whether the measurement excludes a uniform background, such as that around a skull-stripped brain."""
    unit_range: bool = False
    """Whether the lowest value and the range are measured, instead of the mean and the standard deviation."""
    air: float | None = None
    """For the robust preprocessing: lower values are padding, and are raised to this value."""
    glass: bool = False
    """For the robust preprocessing: whether the whitest voxels of a colour image are left out of the measurement."""
    despeckle: bool = False
    """For the robust preprocessing: whether hot and dead pixels, and regions with one extreme value, are repaired."""

    @property
    def limits(self) -> tuple[float | None, float | None]:
        if self.clip is None:
            return self.air, None
        return self.clip[0] if self.air is None else max(self.air, self.clip[0]), self.clip[1]

    def clip_values(self, values: Array) -> Array:
        """Return a float32 copy of the values, clipped to the limits."""
        values = values.astype(np.float32)
        return values if self.limits == (None, None) else np.clip(values, self.limits[0], self.limits[1])


def is_per_image(normalisation: Normalisation) -> bool:
    """Return whether each image is normalised by statistics measured in that image."""
    return normalisation.unit_range or normalisation.mean is None or normalisation.std is None


def normalise_in_place(values: Tensor, normalisation: Normalisation, ignored: Tensor | None) -> tuple[float, float]:
    """Shift and scale contiguous values that are already clipped, and return the shift and the scale.

    The mask `ignored` is left out of the mean and the standard deviation.
    """
    shift = values.min().item() if normalisation.unit_range else normalisation.mean
    if shift is None:
        shift = _average(values, ignored)
    values.sub_(shift)
    scale = values.max().item() if normalisation.unit_range else normalisation.std
    if scale is None:
        scale = _average(values, ignored, squares=True) ** 0.5
    values.div_(scale or 1)
    return shift, scale or 1


def _average(values: Tensor, ignored: Tensor | None, *, squares: bool = False) -> float:
    """Return the mean of the values that are not `ignored`, or of their squares. Chunks avoid a second copy."""
    chunks: Iterable[Tensor] = values.view(-1).split(_CHUNK_VOXELS)
    if ignored is not None and not ignored.all():
        chunks = (chunk[~mask] for chunk, mask in zip(chunks, ignored.view(-1).split(_CHUNK_VOXELS), strict=True))
    sums = [((chunk.square() if squares else chunk).sum().item(), len(chunk)) for chunk in chunks]
    return sum(total for total, _ in sums) / sum(count for _, count in sums)
