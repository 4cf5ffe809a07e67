"""Warn of an image that is outside the training distribution in voxel size, intensities, polarity or magnification."""

import math
from collections.abc import Sequence

import numpy as np

from segwright.config import Config
from segwright.errors import format_shape
from segwright.planning.distribution.appearance import Appearance, AppearanceModel
from segwright.planning.distribution.image_warnings import ImageWarning, emit_warning
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.box import Array
from segwright.volumes.orientation import canonical_orientation, count_dims
from segwright.volumes.volume import Volume

_SAMPLES = 4000
_MAX_SPACING_RATIO = 2
_MAX_SPREAD_RATIO = 4
_MAX_RELATIVE_SHIFT = 0.4  # a CT that was not rescaled to Hounsfield units is shifted by about 0.6 of its range
_INVERTED = (
    "%s looks inverted: bright where the training images are dark. Its mask is then wrong. "
    "Invert it, or train on images like it."
)
_RESCALED = (
    "%s looks as if it had about {} the magnification of the training images, or {}. If so, its mask is poor. "
    "Give the ratio to --scale, or --scale auto, or train on images like it."
)
_MAGNIFIED = _RESCALED.format("twice", "more")
_REDUCED = _RESCALED.format("half", "less")


class TrainingDistribution(Config):
    """The range of the training images' voxel sizes and intensities, and a model of their appearance."""

    spacing: tuple[tuple[float, float], ...]
    """For each axis, the finest and the coarsest voxel size."""
    ends: tuple[tuple[float, float], ...]
    """For each channel, the lowest low end and the highest high end of the images' ranges."""
    spreads: tuple[tuple[float, float], ...]
    """For each channel, the narrowest and the widest of those ranges."""
    looks: AppearanceModel | None = None
    """If None, neither inversion nor magnification is detected."""

    @staticmethod
    def fit(spacings: Array, images: Sequence[Appearance], channels: int) -> "TrainingDistribution":
        """Fit a distribution to the training images. `spacings` has shape (cases, axes)."""
        lows, highs = np.moveaxis(np.array([image.ranges[:channels] for image in images]), -1, 0)
        return TrainingDistribution(
            spacing=_find_extremes(spacings, spacings),
            ends=_find_extremes(lows, highs),
            spreads=_find_extremes(highs - lows, highs - lows),
            looks=AppearanceModel.fit(images),
        )


def measure_value_ranges(image: Volume) -> Array:
    """Return each channel's 0.5th and 99.5th percentiles, shaped (channels, 2), whatever the image's stored order."""
    array = canonical_orientation(image, count_dims(image)).apply(image).array
    indices = np.random.default_rng(0).integers(math.prod(image.shape), size=_SAMPLES)
    values = np.sort([channel.flat[indices] for channel in array])
    return values[:, [_SAMPLES // 200, -_SAMPLES // 200]].astype(np.float64)


def is_outside_range(found: Sequence[float], ends: Sequence[float], spreads: Sequence[float]) -> bool:
    """Return whether a channel's range is scaled or shifted far from the training images' `ends` and `spreads`.

    A sparse image has a range of zero width, and is never counted as outside.
    """
    spread = found[1] - found[0]
    if not spread or not spreads[1]:
        return False
    is_scaled = spread > _MAX_SPREAD_RATIO * spreads[1] or spread < spreads[0] / _MAX_SPREAD_RATIO
    shifts = np.subtract(found, ends)
    is_shifted = max(shifts.min(), -shifts.max()) > _MAX_RELATIVE_SHIFT * min(spread, spreads[1])  # at both ends
    return is_scaled or is_shifted


def warn_of_unusual_spacing(spacing: Sequence[float], training: TrainingDistribution, name: object) -> None:
    """Warn if an image's voxel size, in mm and in the network's order of axes, is outside the training range."""
    finest, coarsest = np.transpose(training.spacing)
    if ((spacing < finest / _MAX_SPACING_RATIO) | (spacing > coarsest * _MAX_SPACING_RATIO)).any():
        trained = format_shape(finest)
        if not np.allclose(finest, coarsest, rtol=0.01):
            trained += f" to {format_shape(coarsest)}"
        message = "%s has a spacing of %s mm, and the training images had %s. Check its header, and look at its mask."
        emit_warning(ImageWarning(name, message, (format_shape(spacing), trained)))


def warn_of_unusual_appearance(
    image: Appearance,
    training: TrainingDistribution,
    normalisations: Sequence[Normalisation],
    name: object,
    *,
    has_scale: bool,
) -> None:
    """Warn if an image has unusual intensities, is inverted or, unless its scale is known, seems rescaled."""
    for index, normalisation in enumerate(normalisations):
        # Any other normalisation adapts to the image's range.
        is_fixed = (normalisation.clip, normalisation.mean, normalisation.std) != (None, None, None)
        if is_fixed and is_outside_range(image.ranges[index], training.ends[index], training.spreads[index]):
            channel = index if len(normalisations) > 1 else None
            warn_of_intensities(name, channel, image.ranges[index], training.ends[index])
            break
    model = training.looks
    if model is None:
        return
    inverted, magnified, reduced = model.weigh_evidence(image)
    most = model.needed_by_most
    emit_warning(ImageWarning(name, _INVERTED, (), inverted, model.needed[0], most, penalty=0.5, rank=3))
    if not has_scale and inverted <= 0:
        # Cells and lesions vary in size by nature, so one image among many needs more evidence.
        emit_warning(ImageWarning(name, _MAGNIFIED, (), magnified, model.needed[1], most, penalty=2, rank=1))
        emit_warning(ImageWarning(name, _REDUCED, (), reduced, model.needed[2], most, penalty=2, rank=1))


def warn_of_intensities(name: object, channel: int | None, found: Sequence[float], trained: Sequence[float]) -> None:
    """Warn that the range `found` differs from the range `trained`. `channel` is None for a single channel."""
    message = (
        "%s has intensities from %.4g to %.4g%s, unlike the training images' range of %.4g to %.4g. "
        "Check that it is the same kind of image, on the same scale."
    )
    emit_warning(ImageWarning(name, message, (*found, "" if channel is None else f" in channel {channel}", *trained)))


def _find_extremes(lows: Array, highs: Array) -> tuple[tuple[float, float], ...]:
    return tuple(zip(lows.min(0).tolist(), highs.max(0).tolist(), strict=True))
