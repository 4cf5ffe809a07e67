"""Whether an image is like those that a model was trained on, in voxel size, values, polarity and magnification."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from segwright.config import Config
from segwright.errors import format_shape
from segwright.planning.appearance import Appearance
from segwright.planning.doubts import Doubt, report
from segwright.planning.looks import Looks
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.box import Array
from segwright.volumes.orientation import canonical, extent_dims
from segwright.volumes.volume import Volume

_SAMPLES = 4000
_ODD_SPACING = 2
_ODD_SPREAD = 4
_ODD_SHIFT = 0.4  # of the range. A CT that was not rescaled to Hounsfield units lies about 0.6 off
_INVERTED = (
    "%s looks inverted: bright where the training images are dark. Its mask is then wrong. "
    "Invert it, or train on images like it."
)
_MAGNIFIED = (
    "%s looks as if it had about twice the magnification of the training images, or more. If so, its mask is poor. "
    "Shrink it to their pixel size, or train on images like it."
)
_REDUCED = (
    "%s looks as if it had about half the magnification of the training images, or less. If so, its mask is poor. "
    "Enlarge it to their pixel size, or train on images like it."
)


class Seen(Config):
    """The extremes among the training images."""

    spacing: tuple[tuple[float, float], ...]
    """For each axis, the finest and the coarsest."""
    ends: tuple[tuple[float, float], ...]
    """For each channel, the lowest low end and the highest high end of their ranges."""
    spreads: tuple[tuple[float, float], ...]
    """For each channel, the narrowest and the widest of those ranges."""
    looks: Looks | None = None
    """Without it, neither inversion nor magnification is noticed."""

    @staticmethod
    def of(spacings: Array, images: Sequence[Appearance], channels: int) -> "Seen":
        """`spacings` has shape (cases, axes)."""

        def extremes(low: Array, high: Array) -> tuple[tuple[float, float], ...]:
            return tuple(zip(low.min(0).tolist(), high.max(0).tolist(), strict=True))

        lows, highs = np.moveaxis(np.array([image.ranges[:channels] for image in images]), -1, 0)
        return Seen(
            spacing=extremes(spacings, spacings),
            ends=extremes(lows, highs),
            spreads=extremes(highs - lows, highs - lows),
            looks=Looks.of(images),
        )


def value_ranges(image: Volume) -> Array:
    """Shape (channels, 2): the 0.5th and 99.5th percentiles of a sample that does not depend on the stored order."""
    array = canonical(image, extent_dims(image)).apply(image).array
    places: Any = np.unravel_index(
        np.random.default_rng(0).integers(math.prod(image.shape), size=_SAMPLES), array.shape[1:]
    )
    return np.sort(array[:, *places])[:, [_SAMPLES // 200, -_SAMPLES // 200]].astype(np.float64)


def is_unlike(found: Sequence[float], ends: Sequence[float], spreads: Sequence[float]) -> bool:
    """For one channel's range. A sparse image has no range to speak of, and is never unlike."""
    spread = found[1] - found[0]
    if not spread or not spreads[1]:
        return False
    is_scaled = spread > _ODD_SPREAD * spreads[1] or spread < spreads[0] / _ODD_SPREAD
    beyond = max(found[1] - ends[1], ends[0] - found[0])
    along = found[0] - ends[0] if found[1] - ends[1] == beyond else ends[1] - found[1]
    return is_scaled or min(beyond, along) > _ODD_SHIFT * min(spread, spreads[1])


def warn_of_unlike_spacing(spacing: Sequence[float], seen: Seen, name: object) -> None:
    """`spacing` is the image's, in the network's order of axes."""
    finest, coarsest = np.transpose(seen.spacing)
    if ((spacing < finest / _ODD_SPACING) | (spacing > coarsest * _ODD_SPACING)).any():
        trained = format_shape(finest.tolist()) + f" to {format_shape(coarsest.tolist())}" * (
            not np.allclose(finest, coarsest, rtol=0.01)
        )
        message = "%s has a spacing of %s mm, and the training images had %s. Check its header, and look at its mask."
        report(Doubt(name, message, (format_shape(spacing), trained)))


def warn_of_unlike_appearance(
    image: Appearance, seen: Seen, hows: Sequence[Normalisation], name: object, *, states_spacing: bool
) -> None:
    """The range matters only in channels whose normalisation has fixed numbers."""
    for index, how in enumerate(hows):
        is_fixed = how.clip is not None or how.mean is not None or how.std is not None
        if is_fixed and is_unlike(image.ranges[index], seen.ends[index], seen.spreads[index]):
            warn_of_intensities(name, index if len(hows) > 1 else None, image.ranges[index], seen.ends[index])
            break
    if seen.looks is None:
        return
    looks = seen.looks
    inverted, magnified, reduced = looks.evidence(image)
    report(Doubt(name, _INVERTED, (), inverted, looks.needed[0], looks.needed_by_most, caution=0.5))
    if not states_spacing and inverted <= 0:
        # Cells and lesions vary in size by nature, so one image among many needs more.
        report(Doubt(name, _MAGNIFIED, (), magnified, looks.needed[1], looks.needed_by_most, caution=2))
        report(Doubt(name, _REDUCED, (), reduced, looks.needed[2], looks.needed_by_most, caution=2))


def warn_of_intensities(name: object, channel: int | None, found: Sequence[float], trained: Sequence[float]) -> None:
    message = (
        "%s has intensities from %.4g to %.4g%s, unlike the training images' range of %.4g to %.4g. "
        "Check that it is the same kind of image, on the same scale."
    )
    report(Doubt(name, message, (*found, "" if channel is None else f" in channel {channel}", *trained)))
