"""The robust normalisation: repair hot pixels, compress outliers, and z-score the non-empty parts of an image."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from segwright.config import Config
from segwright.preprocessing.hot_pixels import IntensityRange, repair_hot_pixels
from segwright.preprocessing.normalisation import MAX_BACKGROUND_STDS, Normalisation, is_per_image
from segwright.preprocessing.tiles import BoxReader, median_filter, read_corners, sample_tiles
from segwright.volumes.box import Array, Box

TILE_SHAPE = {2: (32, 32), 3: (16, 16, 16)}
EMPTY_CONTRAST = 0.05  # a tile whose contrast is below this fraction of the span has weight 0
FULL_CONTRAST = 0.15  # a tile whose contrast is above this fraction of the span has weight 1
GLASS_FRACTION = 0.1  # the whitest fraction of the intensity range, which counts as slide glass
MAX_GLASS_STDS = 3  # the highest z-score; beside dark tissue, unclipped glass would be far above the mean
_SAMPLED_VALUES = 2**20
_MEASURED_VOXELS = 2**16
_OUTLIER_FRACTION = 0.001  # left out at each end of the intensity range
_MIN_SPAN_TO_NOISE = 12  # so that an image of noise has no outliers
_CHUNK_VOXELS = 2**18


class Levels(Config):
    """The normalisation parameters measured in one channel of one image, in the image's own units."""

    shift: float
    scale: float
    usual: IntensityRange | None = None
    """None where the normalisation is fixed."""
    blank: float | None = None
    """The value of the uniform background of a masked channel."""
    fill: float = 0.0
    """The value that replaces that background."""


def read_sample(read: BoxReader, box: Box, channels: int) -> tuple[Array, Array]:
    """Return the tiles that levels are measured on, shaped (channels, tiles, ...), and the box's corner values."""
    tile = TILE_SHAPE[len(box.shape)]
    tiles = sample_tiles(read, box, tile, _SAMPLED_VALUES // int(np.prod(tile)) // min(channels, 4))
    return tiles, read_corners(read, box)


def find_fixed_levels(normalisation: Normalisation) -> Levels | None:
    """Return the levels of a fixed normalisation, or None if they must be measured in each image."""
    if is_per_image(normalisation) or normalisation.masked:
        return None
    return Levels(shift=normalisation.mean or 0.0, scale=normalisation.std or 1.0)


def measure_levels(tiles: Array, corners: Array, normalisations: Sequence[Normalisation]) -> list[Levels]:
    """Return the levels of each channel, from the result of `read_sample`."""
    step = tiles[0].size // _MEASURED_VOXELS | 1
    raw, smooth = median_filter(tiles)
    raw = raw.reshape(*tiles.shape[:2], -1)[..., ::step]
    smooth = smooth.reshape(*tiles.shape[:2], -1)[..., ::step]
    is_glass = _find_glass(smooth) if any(each.glass for each in normalisations) else None
    return [
        find_fixed_levels(each)
        or _measure_channel(raw[index], smooth[index], corners[index], is_glass, each, _OUTLIER_FRACTION / step)
        for index, each in enumerate(normalisations)
    ]


def apply_levels(channel: Array, normalisation: Normalisation, levels: Levels) -> None:
    """Normalise one contiguous float32 channel, or any box of it, in place."""
    if normalisation.limits != (None, None):
        np.clip(channel, normalisation.limits[0], normalisation.limits[1], out=channel)
    if normalisation.despeckle and levels.usual:
        repair_hot_pixels(channel, levels.usual, levels.blank)
    for start in range(0, channel.size, _CHUNK_VOXELS):
        chunk = channel.reshape(-1)[start : start + _CHUNK_VOXELS]
        is_background = None if levels.blank is None else chunk == levels.blank
        if levels.usual:
            _compress_outliers(chunk, levels.usual)
        if is_background is not None:
            chunk[is_background] = levels.fill
        chunk -= levels.shift
        chunk /= levels.scale
        if normalisation.glass:
            chunk.clip(max=MAX_GLASS_STDS, out=chunk)


def find_background(values: Array, corners: Array) -> float:
    """Return a channel's background value: the minimum if it is common, unless another value fills the corners."""
    lowest = float(values.min())
    corner = float(Counter(corners.tolist()).most_common(1)[0][0])
    surrounds = (corners == corner).all() and np.mean(values == corner) > 0.1
    return lowest if np.mean(values == lowest) > 0.01 and not surrounds else corner


def measure_range(
    raw: Array, smooth: Array, background: float | None, outliers: float = _OUTLIER_FRACTION
) -> IntensityRange:
    """Return the intensity range, less the fraction `outliers` at each end. `smooth` is `raw` median-filtered."""
    ordered = np.sort(smooth)
    noise = 1.5 * float(np.quantile(np.abs(raw[::7] - smooth[::7]), 0.7))
    tail = int(outliers * len(ordered))
    first = max(tail, _count_past_gap(-ordered[::-1], noise))
    last = len(ordered) - 1 - max(tail, _count_past_gap(ordered, noise))
    low, median, high = ordered[[first, len(ordered) // 2, last]].tolist()
    span = max(high - low, _MIN_SPAN_TO_NOISE * noise)
    if span == 0:  # an image without noise, whose objects are uniform, or very few
        contrast = 0 if background is None else abs(median - background)
        span = float(np.ptp(ordered)) or contrast or float(np.ptp(raw)) or 1.0
    return IntensityRange(low=low, median=median, high=high, span=span)


def _find_glass(smooth: Array) -> Array:
    """Return whether each of the channels-first voxels is among the whitest.

    If the glass is far whiter than all the tissue, the threshold is taken from the whitest tissue instead.
    """
    whiteness = smooth.min(axis=0).astype(np.float32)
    darkest, whitest = np.percentile(whiteness, [0.1, 99.9])
    width = GLASS_FRACTION * (whitest - darkest)
    next_whitest = np.percentile(whiteness[whiteness <= whitest - width], 99.9)
    if next_whitest < whitest - 1.5 * width:
        whitest = next_whitest
    return whiteness > whitest - GLASS_FRACTION * (whitest - darkest)


def _measure_channel(
    raw: Array, smooth: Array, corners: Array, is_glass: Array | None, normalisation: Normalisation, outliers: float
) -> Levels:
    """Return one channel's levels. `raw` and its median-filtered `smooth` are shaped (tiles, voxels)."""
    raw = normalisation.clip_values(raw)
    smooth = normalisation.clip_values(smooth)
    background = None
    counted = np.ones(smooth.shape, bool)
    if normalisation.masked:
        background = find_background(smooth, normalisation.clip_values(corners))
        if (raw == background).all():
            # A background is darker than its objects, whose mean is 0. The range compresses unsampled objects.
            usual = IntensityRange(low=background, median=background, high=background, span=1.0)
            return Levels(shift=background + MAX_BACKGROUND_STDS / 2, scale=0.5, usual=usual)
        is_foreground = (smooth != background) & (raw != background)
        if is_foreground.any():  # otherwise there are at most a few dots
            counted = is_foreground

    usual = measure_range(raw[counted], smooth[counted], background, outliers)
    values = np.where(np.abs(raw - smooth) > usual.span / 2, smooth, raw)
    counted &= (usual.floor <= values) & (values <= usual.ceiling)
    span = usual.span
    if normalisation.glass and is_glass is not None and (counted & ~is_glass).any():
        counted &= ~is_glass
        span = measure_range(raw[counted], smooth[counted], background, outliers).span

    weights = counted if normalisation.masked else counted * _weigh_tiles(smooth, counted, span)[:, None]
    if normalisation.unit_range:
        shift = usual.low
        scale = usual.high - usual.low
    else:
        total = weights.sum(dtype=np.float64) or 1.0
        centred = (values - np.float32(usual.median)) / np.float32(usual.span)  # so that no square overflows
        offset = (weights * centred).sum(dtype=np.float64) / total
        if normalisation.mean is not None:
            offset = (normalisation.mean - usual.median) / usual.span
        variance = (weights * np.square(centred - np.float32(offset))).sum(dtype=np.float64) / total
        shift = float(usual.median + offset * usual.span)
        scale = normalisation.std or float(np.sqrt(variance) * usual.span)
    scale = scale or usual.span / MAX_BACKGROUND_STDS
    reach = MAX_BACKGROUND_STDS * scale
    fill = 0.0 if background is None else np.clip(background, shift - reach, shift + reach)
    return Levels(shift=shift, scale=scale, usual=usual, blank=background, fill=fill)


def _count_past_gap(ordered: Array, noise: float) -> int:
    """Return the number of highest values that lie above a wide gap, like those of a saturated spot.

    It is 0 unless the values below the gap show more than noise: otherwise the bright voxels are the foreground.
    """
    limit = int(0.02 * len(ordered))
    highest = ordered[-1 - limit :]
    spans = highest[:-1] - ordered[limit]
    shows_structure = highest[0] - ordered[limit] > _MIN_SPAN_TO_NOISE * noise
    gaps = np.flatnonzero((np.diff(highest) > 4 * spans) & shows_structure)
    return limit - int(gaps[0]) if len(gaps) else 0


def _weigh_tiles(smooth: Array, counted: Array, span: float) -> Array:
    """Return weights from 0 for an empty tile to 1, so that the amount of empty background changes no statistic."""
    contrast = np.where(counted, smooth, -np.inf).max(axis=1) - np.where(counted, smooth, np.inf).min(axis=1)
    weights = np.clip((contrast / span - EMPTY_CONTRAST) / (FULL_CONTRAST - EMPTY_CONTRAST), 0, 1)
    return weights if weights.any() else np.ones_like(weights)


def _compress_outliers(values: Array, usual: IntensityRange) -> None:
    """Compress values outside the range logarithmically, in place. Rare bright objects stay the brightest."""
    knee = usual.span / 4
    for limit, sign, is_beyond in ((usual.ceiling, 1, np.greater), (usual.floor, -1, np.less)):
        indices = np.flatnonzero(is_beyond(values, limit))
        values[indices] = limit + sign * knee * np.log1p(np.abs(values[indices] - limit) / knee)
