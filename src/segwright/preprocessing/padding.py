"""Find and replace padding: regions of any shape that have one extreme value and are not image content.

Examples are the area outside a field of view, a burnt-in scale bar, and a sensor's saturated columns.
"""

from collections.abc import Sequence

import numpy as np

from segwright.config import Config
from segwright.preprocessing.normalisation import Normalisation, is_per_image
from segwright.preprocessing.tiles import median_filter
from segwright.volumes.box import Array

_MIN_VOXELS = 8
_RIM_VOXELS = 4
_MAX_NEAR_MAXIMUM_RATIO = 0.005  # near-maximum voxels per region voxel; a saturated object has more, on its rim
_MIN_SIGNAL_TO_NOISE = 12


class Padding(Config):
    """A padding region: the voxels that have `values` in `channels`."""

    channels: tuple[int, ...]
    values: tuple[float, ...]
    replacements: tuple[float, ...]
    """For each of the channels, the median of the voxels beside the padding."""

    def find_mask(self, image: Array) -> Array:
        """Return the mask of the padding in a channels-first image."""
        pairs = zip(self.channels, self.values, strict=True)
        return np.all([image[channel] == value for channel, value in pairs], axis=0)


def replace_padding(image: Array, paddings: Sequence[Padding]) -> Array:
    """Return a float32 copy of a channels-first image, with each padding replaced in turn."""
    result = image.astype(np.float32)
    for padding in paddings:
        mask = padding.find_mask(result)
        for channel, replacement in zip(padding.channels, padding.replacements, strict=True):
            result[channel][mask] = replacement
    return result


def find_padding(tiles: Array, corners: Array, normalisations: Sequence[Normalisation]) -> list[Padding]:
    """Return at most one padding for each channel of a sample shaped (channels, tiles, ...)."""
    if all(normalisation.glass for normalisation in normalisations):  # the colours of a slide count as one channel
        is_black = np.asarray(~tiles.any(axis=0))
        if not _is_region(is_black):
            return []
        low, high = np.percentile(_subsample(tiles.max(axis=0)[~is_black]), [2, 98])
        return [_make_padding(tiles, is_black, range(len(tiles)))] if low > (high - low) / 8 else []
    paddings = []
    for index, (values, normalisation) in enumerate(zip(tiles, normalisations, strict=True)):
        if not is_per_image(normalisation):
            continue
        for value, is_padding in ((values.max(), _is_bright_padding), (values.min(), _is_dark_padding)):
            region = values == value
            fills_corners = bool(np.mean(corners[index] == value) >= 0.75)
            if _is_region(region) and is_padding(values, region, normalisation, fills_corners):
                paddings.append(_make_padding(tiles, region, [index]))
                break
    return paddings


def _is_region(mask: Array) -> bool:
    """Return whether a mask is neither the whole sample nor only dots and thin lines, which despeckling repairs."""
    return bool(_MIN_VOXELS <= np.count_nonzero(mask) < mask.size and median_filter(mask)[1].sum() >= _MIN_VOXELS)


def _is_bright_padding(values: Array, region: Array, normalisation: Normalisation, fills_corners: bool) -> bool:
    """Return whether the highest value is padding, because a gap separates it from the other values.

    Unless it fills the corners, the rest of the image must show more than noise, or the region is the foreground.
    """
    if normalisation.masked and region.mean() > 0.05:
        return False
    value = float(values.max())
    bottom, low, high, top = np.percentile(_subsample(values[~region]), [0.1, 2, 98, 99.9])
    if fills_corners and value > high + (high - low):
        return True
    count = np.count_nonzero(region)
    near = np.count_nonzero(values > value - 0.2 * (value - float(values.min()))) - count
    if not normalisation.despeckle or near > _MAX_NEAR_MAXIMUM_RATIO * count:
        return False
    steps = np.diff(values.astype(np.float32))[~(region[..., 1:] | region[..., :-1])]
    noise = float(np.quantile(np.abs(_subsample(steps)), 0.52)) if len(steps) else 0.0
    return top - bottom > _MIN_SIGNAL_TO_NOISE * noise


def _is_dark_padding(values: Array, region: Array, normalisation: Normalisation, fills_corners: bool) -> bool:
    """Return whether the lowest value is negative and fills the corners, or lies well below a dark background."""
    value = float(values.min())
    low, median, high, top = np.percentile(_subsample(values[~region]), [2, 50, 98, 99.8])
    if fills_corners and value < min(low - (high - low) / 4, 0):
        return low == 0 or not normalisation.masked
    is_below_background = 2 * (median - low) < low - value and top - median > 3 * (median - low) > 0
    return normalisation.despeckle and not normalisation.masked and is_below_background


def _make_padding(tiles: Array, region: Array, channels: Sequence[int]) -> Padding:
    rim = np.zeros_like(region)
    for axis in (-2, -1):
        rim.swapaxes(0, axis)[_RIM_VOXELS:] |= region.swapaxes(0, axis)[:-_RIM_VOXELS]
        rim.swapaxes(0, axis)[:-_RIM_VOXELS] |= region.swapaxes(0, axis)[_RIM_VOXELS:]
    rim &= ~region
    if not rim.any():
        rim = ~region
    return Padding(
        channels=tuple(channels),
        values=tuple(float(np.float32(tiles[channel][region][0])) for channel in channels),
        replacements=tuple(float(np.median(_subsample(tiles[channel][rim]))) for channel in channels),
    )


def _subsample(values: Array) -> Array:
    return values[:: len(values) // 2**14 | 1].astype(np.float32)
