"""The robust normalisation: a z-score over the parts of an image that show something, with outliers tamed first."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from segwright.config import Config
from segwright.planning.normalisation import FARTHEST_BLANK, Normalisation, is_measured
from segwright.planning.specks import Range, remove_specks
from segwright.planning.tiles import BoxReader, median_filtered, sample_tiles
from segwright.volumes.box import Array, Box

_TILE = {2: (32, 32), 3: (16, 16, 16)}
_READ_VALUES = 2**20
_MEASURED_VOXELS = 2**16
_OUTLIER_SHARE = 0.001  # at each end, which do not widen the range
_NOISES_A_SPAN = 12  # the least span, so that an image of noise has no outliers
_EMPTY, _FULL = 0.05, 0.15  # a tile's contrast, as a share of the span, at which it counts not at all, and wholly
_CHUNK = 2**20


class Levels(Config):
    """What was measured in one channel of one image. All but `shift` and `scale` are in the image's own values."""

    shift: float
    scale: float
    usual: Range | None = None
    """None where the normalisation is fixed."""
    blank: float | None = None
    """The value of its padding, or of the flat ground of a masked channel."""
    fill: float = 0.0
    """What the blank becomes."""


def measure_levels(read: BoxReader, box: Box, hows: Sequence[Normalisation]) -> tuple[Levels, ...]:
    """The levels of each channel within the box, from a sample."""
    if not any(is_measured(how) or how.masked for how in hows):
        return tuple(Levels(shift=how.mean or 0.0, scale=how.std or 1.0) for how in hows)
    tile = _TILE[len(box.shape)]
    tiles = sample_tiles(read, box, tile, max(_READ_VALUES // int(np.prod(tile)) // min(len(hows), 4), 1))
    corners = corner_values(read, box)
    padding = padding_of(tiles, corners)
    return tuple(
        _channel_levels(tiles[index], corners[index], None if padding is None else padding[index], how)
        for index, how in enumerate(hows)
    )


def normalised_by(channel: Array, how: Normalisation, levels: Levels) -> Tensor:
    """A copy of one channel, or of any box of it, as the network takes it."""
    values = torch.from_numpy(np.array(channel, np.float32, order="C"))
    if how.limits != (None, None):
        values.clamp_(*how.limits)
    if how.despeckle and levels.usual:
        remove_specks(values.numpy(), levels.usual, levels.blank)
    for part in values.view(-1).split(_CHUNK):
        is_blank = None if levels.blank is None else part == levels.blank
        if levels.usual:
            _compress_outliers(part.numpy(), levels.usual)
        if is_blank is not None:
            part.masked_fill_(is_blank, levels.fill)
        part.sub_(levels.shift).div_(levels.scale)
    return values


def corner_values(read: BoxReader, box: Box) -> Array:
    """Shape (channels, corners)."""
    ends = [(start, stop - 1) for start, stop in zip(box.start, box.stop, strict=True)]
    return np.stack([read(Box.of((1,) * len(ends), corner)).ravel() for corner in product(*ends)], axis=1)


def padding_of(tiles: Array, corners: Array) -> list[tuple[float, float]] | None:
    """For each channel, the value round a field of view that is no rectangle, and an ordinary value to replace it.

    Padding fills most corners, and lies apart from all other values. Zero is an ordinary ground, except in a bright
    colour image.
    """
    colour, count = Counter(map(tuple, corners.T.tolist())).most_common(1)[0]
    if count < 0.75 * corners.shape[1]:
        return None
    voxels = tiles.reshape(len(tiles), -1)[:, ::31].astype(np.float32)
    others = voxels[:, (voxels != np.array(colour, np.float32)[:, None]).any(axis=0)]
    if not 30 < others.shape[1] < voxels.shape[1]:
        return None
    low, median, high = np.percentile(others.mean(axis=0), [2, 50, 98])
    value = np.mean(colour)
    is_bright_colour = len(tiles) == 3 and median > 0.5 * np.percentile(others, 98, axis=1).max()
    if value > high + (high - low) or (is_bright_colour and value < min(low / 4, low - (high - low) / 8)):
        return list(zip(colour, np.median(others, axis=1).tolist(), strict=True))
    if value < min(low - (high - low) / 4, 0):
        return list(zip(colour, np.percentile(others, 2, axis=1).tolist(), strict=True))
    return None


def blank_of(values: Array, corners: Array) -> float:
    """The flat ground of one channel: its lowest value if many have it, and otherwise that of most corners."""
    lowest = values.min()
    if np.count_nonzero(values == lowest) > 0.01 * values.size:
        return float(lowest)
    return float(Counter(corners.tolist()).most_common(1)[0][0])


def _channel_levels(tiles: Array, corners: Array, padding: tuple[float, float] | None, how: Normalisation) -> Levels:
    if not (is_measured(how) or how.masked):
        return Levels(shift=how.mean or 0.0, scale=how.std or 1.0)
    step = tiles.size // _MEASURED_VOXELS | 1
    raw, smooth = (how.clipped(part.reshape(len(tiles), -1)[:, ::step]) for part in median_filtered(tiles))
    blank, fill = padding or (None, 0.0)
    if how.masked:
        blank = blank_of(smooth, how.clipped(corners))
    counted = np.ones(smooth.shape, bool) if blank is None else (smooth != blank) & (raw != blank)
    if not counted.any():  # the ground, and at most a few dots on it
        counted = np.ones(smooth.shape, bool)
    usual = usual_range(raw[counted], smooth[counted], blank, _OUTLIER_SHARE / step)
    values = np.where(np.abs(raw - smooth) > usual.span / 2, smooth, raw)
    counted &= (usual.floor <= values) & (values <= usual.ceiling)
    shift, scale = _shift_and_scale(values, counted * _tile_weights(smooth, counted, usual)[:, None], usual, how)
    scale = scale or usual.span / FARTHEST_BLANK
    if how.masked and blank is not None:  # round an even object, the blank would lie hundreds of its spreads away
        fill = float(np.clip(blank, shift - FARTHEST_BLANK * scale, shift + FARTHEST_BLANK * scale))
    return Levels(shift=shift, scale=scale, usual=usual, blank=blank, fill=fill)


def usual_range(raw: Array, smooth: Array, blank: float | None, outliers: float = _OUTLIER_SHARE) -> Range:
    """From voxels and their median-filtered values, without that share at either end."""
    ordered = np.sort(smooth)
    tail = int(outliers * len(ordered))
    low, median, high = ordered[[tail, len(ordered) // 2, -1 - tail]].tolist()
    noise = 1.5 * float(np.quantile(np.abs(raw[::7] - smooth[::7]), 0.7))
    span = max(high - low, _NOISES_A_SPAN * noise)
    if span == 0:  # an image without noise, whose objects are even, or very few
        span = float(np.ptp(ordered)) or abs(median - (median if blank is None else blank)) or float(np.ptp(raw))
    return Range(low=low, median=median, high=high, span=span or 1.0)


def _tile_weights(smooth: Array, counted: Array, usual: Range) -> Array:
    """From 0 for an empty tile to 1, so that the amount of glass or of dark ground changes no statistic."""
    contrast = smooth.max(axis=1, where=counted, initial=-np.inf) - smooth.min(axis=1, where=counted, initial=np.inf)
    weights = np.clip((contrast / usual.span - _EMPTY) / (_FULL - _EMPTY), 0, 1)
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
