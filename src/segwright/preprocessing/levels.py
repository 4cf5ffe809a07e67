"""The robust normalisation: a z-score over the parts of an image that show something, with outliers tamed first."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from segwright.config import Config
from segwright.preprocessing.hot_pixels import Range, remove_specks
from segwright.preprocessing.normalisation import FARTHEST_BLANK, Normalisation, is_measured
from segwright.preprocessing.padding import corner_values
from segwright.preprocessing.tiles import BoxReader, median_filtered, sample_tiles
from segwright.volumes.box import Array, Box

TILE = {2: (32, 32), 3: (16, 16, 16)}
_READ_VALUES = 2**20
_MEASURED_VOXELS = 2**16
_OUTLIER_SHARE = 0.001  # at each end, which do not widen the range
_MOST_APART, _GAP = 0.02, 4  # the share of the values that may lie apart, by so many spans of the others
_NOISES_A_SPAN = 12  # the least span, so that an image of noise has no outliers
EMPTY, FULL = 0.05, 0.15  # a tile's contrast, as a share of the span, at which it counts not at all, and wholly
GLASS = 0.1  # of the range from the darkest to the whitest
FARTHEST_GLASS = 3  # spreads
_CHUNK = 2**18


class Levels(Config):
    """What was measured in one channel of one image. All but `shift` and `scale` are in the image's own values."""

    shift: float
    scale: float
    usual: Range | None = None
    """None where the normalisation is fixed."""
    blank: float | None = None
    """The value of the flat ground of a masked channel."""
    fill: float = 0.0
    """What the blank becomes."""


def sample_of(read: BoxReader, box: Box, channels: int) -> tuple[Array, Array]:
    """The tiles that levels are measured on, shaped (channels, tiles, ...), and the values of the box's corners."""
    tile = TILE[len(box.shape)]
    tiles = sample_tiles(read, box, tile, max(_READ_VALUES // int(np.prod(tile)) // min(channels, 4), 1))
    return tiles, corner_values(read, box)


def needs_sample(how: Normalisation) -> bool:
    return is_measured(how) or how.masked


def fixed_levels(how: Normalisation) -> Levels:
    return Levels(shift=how.mean or 0.0, scale=how.std or 1.0)


def measure_levels(tiles: Array, corners: Array, hows: Sequence[Normalisation]) -> tuple[Levels, ...]:
    """The levels of each channel, from what `sample_of` gives."""
    step = tiles[0].size // _MEASURED_VOXELS | 1
    raw, smooth = (part.reshape(*tiles.shape[:2], -1)[..., ::step] for part in median_filtered(tiles))
    is_glass = _is_glass(smooth) if any(how.glass for how in hows) else None
    return tuple(
        _channel_levels(raw[index], smooth[index], corners[index], is_glass, how, _OUTLIER_SHARE / step)
        for index, how in enumerate(hows)
    )


def apply_levels(values: Array, how: Normalisation, levels: Levels) -> None:
    """Normalises one contiguous single-precision channel, or any box of it, in place."""
    if how.limits != (None, None):
        np.clip(values, how.limits[0], how.limits[1], out=values)
    if how.despeckle and levels.usual:
        remove_specks(values, levels.usual, levels.blank)
    for first in range(0, values.size, _CHUNK):
        part = values.reshape(-1)[first : first + _CHUNK]
        is_blank = None if levels.blank is None else part == levels.blank
        if levels.usual:
            _compress_outliers(part, levels.usual)
        if is_blank is not None:
            part[is_blank] = levels.fill
        part -= levels.shift
        part /= levels.scale
        if how.glass:  # beside dark tissue, it would lie many spreads away
            part.clip(max=FARTHEST_GLASS, out=part)


def blank_of(values: Array, corners: Array) -> float:
    """The flat ground of one channel: its lowest value if many have it, unless another fills all the corners."""
    lowest = float(values.min())
    corner = float(Counter(corners.tolist()).most_common(1)[0][0])
    surrounds = (corners == corner).all() and np.mean(values == corner) > 0.1
    return lowest if np.mean(values == lowest) > 0.01 and not surrounds else corner


def _is_glass(smooth: Array) -> Array:
    """For channels-first voxels, whether each is among the whitest.

    Glass that is far whiter than all the tissue does not take the place of the tissue's own whitest.
    """
    whiteness = smooth.min(axis=0).astype(np.float32)
    darkest, whitest = np.percentile(whiteness, [0.1, 99.9])
    width = GLASS * (whitest - darkest)
    next_whitest = np.percentile(whiteness[whiteness <= whitest - width], 99.9)
    if next_whitest < whitest - 1.5 * width:
        whitest = next_whitest
    return whiteness > whitest - GLASS * (whitest - darkest)


def _channel_levels(
    raw: Array, smooth: Array, corners: Array, is_glass: Array | None, how: Normalisation, outliers: float
) -> Levels:
    """`raw` and its median-filtered `smooth` are shaped (tiles, voxels)."""
    if not needs_sample(how):
        return fixed_levels(how)
    raw = how.clipped(raw)
    smooth = how.clipped(smooth)
    blank = blank_of(smooth, how.clipped(corners)) if how.masked else None
    counted = np.ones(smooth.shape, bool) if blank is None else (smooth != blank) & (raw != blank)
    if blank is not None and (raw == blank).all():  # a ground is darker than its objects, whose mean is 0
        usual = Range(low=blank, median=blank, high=blank, span=1.0)  # which tames any object that the sample missed
        return Levels(shift=blank + FARTHEST_BLANK / 2, scale=0.5, usual=usual)
    if not counted.any():  # the ground, and at most a few dots on it
        counted = np.ones(smooth.shape, bool)
    usual = usual_range(raw[counted], smooth[counted], blank, outliers)
    values = np.where(np.abs(raw - smooth) > usual.span / 2, smooth, raw)
    counted &= (usual.floor <= values) & (values <= usual.ceiling)
    span = usual.span
    if how.glass and is_glass is not None and (counted & ~is_glass).any():
        counted &= ~is_glass
        span = usual_range(raw[counted], smooth[counted], blank, outliers).span
    weights = counted if how.masked else counted * _tile_weights(smooth, counted, span)[:, None]
    shift, scale = _shift_and_scale(values, weights, usual, how)
    scale = scale or usual.span / FARTHEST_BLANK
    if blank is None:
        return Levels(shift=shift, scale=scale, usual=usual)
    # Round an even object, the blank would lie hundreds of its spreads away.
    fill = float(np.clip(blank, shift - FARTHEST_BLANK * scale, shift + FARTHEST_BLANK * scale))
    return Levels(shift=shift, scale=scale, usual=usual, blank=blank, fill=fill)


def usual_range(raw: Array, smooth: Array, blank: float | None, outliers: float = _OUTLIER_SHARE) -> Range:
    """From voxels and their median-filtered values, without that share at either end."""
    ordered = np.sort(smooth)
    noise = 1.5 * float(np.quantile(np.abs(raw[::7] - smooth[::7]), 0.7))
    tail = int(outliers * len(ordered))
    first = max(tail, _count_apart(-ordered[::-1], noise))
    last = len(ordered) - 1 - max(tail, _count_apart(ordered, noise))
    low, median, high = ordered[[first, len(ordered) // 2, last]].tolist()
    span = max(high - low, _NOISES_A_SPAN * noise)
    if span == 0:  # an image without noise, whose objects are even, or very few
        span = float(np.ptp(ordered)) or abs(median - (median if blank is None else blank)) or float(np.ptp(raw))
    return Range(low=low, median=median, high=high, span=span or 1.0)


def _count_apart(ordered: Array, noise: float) -> int:
    """The number of highest values that lie past a wide gap, as a saturated spot's do.

    It is 0 unless the values below the gap show more than noise: otherwise the bright ones are the objects.
    """
    few = int(_MOST_APART * len(ordered))
    if few == 0:
        return 0
    highest = ordered[-1 - few :]
    spans = highest[:-1] - ordered[few]
    gaps = np.flatnonzero((np.diff(highest) > _GAP * spans) & (highest[0] - ordered[few] > _NOISES_A_SPAN * noise))
    return few - int(gaps[0]) if len(gaps) else 0


def _tile_weights(smooth: Array, counted: Array, span: float) -> Array:
    """From 0 for an empty tile to 1, so that the amount of empty ground changes no statistic."""
    contrast = np.where(counted, smooth, -np.inf).max(axis=1) - np.where(counted, smooth, np.inf).min(axis=1)
    weights = np.clip((contrast / span - EMPTY) / (FULL - EMPTY), 0, 1)
    return weights if weights.any() else np.ones_like(weights)


def _shift_and_scale(values: Array, weights: Array, usual: Range, how: Normalisation) -> tuple[float, float]:
    if how.unit_range:
        return usual.low, usual.high - usual.low
    total = weights.sum(dtype=np.float64) or 1.0
    centred = (values - np.float32(usual.median)) / np.float32(usual.span)  # so that no square overflows
    offset = (weights * centred).sum(dtype=np.float64) / total
    if how.mean is not None:
        offset = (how.mean - usual.median) / usual.span
    variance = (weights * np.square(centred - np.float32(offset))).sum(dtype=np.float64) / total
    return float(usual.median + offset * usual.span), how.std or float(np.sqrt(variance) * usual.span)


def _compress_outliers(values: Array, usual: Range) -> None:
    """In place, what lies far outside the range comes nearer by a logarithm. Rare bright objects stay the brightest."""
    knee = usual.span / 4
    for limit, sign, beyond in ((usual.ceiling, 1, np.greater), (usual.floor, -1, np.less)):
        places = np.flatnonzero(beyond(values, limit))
        values[places] = limit + sign * knee * np.log1p(np.abs(values[places] - limit) / knee)
