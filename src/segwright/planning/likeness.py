"""Whether an image is like those that a model was trained on, in voxel size and in the range of its values."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from segwright.config import Config
from segwright.errors import by
from segwright.volumes.box import Array
from segwright.volumes.orientation import canonical, extent_dims
from segwright.volumes.volume import Volume

_SAMPLES = 4000
_ODD_SPACING = 2
_ODD_SPREAD = 4
_ODD_SHIFT = 0.4  # of the range. A CT that was not rescaled to Hounsfield units lies about 0.6 off
log = logging.getLogger(__name__)


class Seen(Config):
    """The extremes among the training images."""

    spacing: tuple[tuple[float, float], ...]
    """For each axis, the finest and the coarsest."""
    ends: tuple[tuple[float, float], ...]
    """For each channel, the lowest low end and the highest high end of `value_ranges`."""
    spreads: tuple[tuple[float, float], ...]
    """For each channel, the narrowest and the widest of those ranges."""

    @staticmethod
    def of(spacings: Array, ranges: Array) -> "Seen":
        """The shapes are (cases, axes) and (cases, channels, 2)."""

        def extremes(low: Array, high: Array) -> tuple[tuple[float, float], ...]:
            return tuple(zip(low.min(0).tolist(), high.max(0).tolist(), strict=True))

        spreads = ranges[..., 1] - ranges[..., 0]
        ends = extremes(ranges[..., 0], ranges[..., 1])
        return Seen(spacing=extremes(spacings, spacings), ends=ends, spreads=extremes(spreads, spreads))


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
        trained = by(finest.tolist()) + f" to {by(coarsest.tolist())}" * (not np.allclose(finest, coarsest, rtol=0.01))
        log.warning(
            "%s has a spacing of %s mm, and the training images had %s. Check its header, and look at its mask.",
            *(name, by(spacing), trained),
        )


def warn_of_unlike_values(image: Volume, seen: Seen, name: object) -> None:
    for index, (found, ends, spreads) in enumerate(zip(value_ranges(image), seen.ends, seen.spreads, strict=True)):
        if is_unlike(found, ends, spreads):
            warn_of_intensities(name, index if image.channels > 1 else None, found, ends)
            return


def warn_of_intensities(name: object, channel: int | None, found: Sequence[float], trained: Sequence[float]) -> None:
    log.warning(
        "%s has intensities from %.4g to %.4g%s, unlike the training images' range of %.4g to %.4g. "
        "Check that it is the same kind of image, on the same scale.",
        *(name, *found, "" if channel is None else f" in channel {channel}", *trained),
    )
