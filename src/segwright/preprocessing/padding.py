"""Regions of any shape that hold one extreme value and are no part of the scene.

They are the padding round a field of view, a burnt-in scale bar, or a sensor's saturated columns.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from segwright.config import Config
from segwright.preprocessing.normalisation import Normalisation, is_measured
from segwright.preprocessing.tiles import BoxReader, median_filtered
from segwright.volumes.box import Array, Box

_FEWEST_VOXELS = 8
_REACH = 4  # voxels, within which others are beside a region
_NEAR = 0.2  # of the range
_FEW_NEAR = 0.005  # of a region's voxels. A saturated object has more near its value, on its rim
_NOISES_A_SCENE = 12
_MOST_BESIDE_A_GROUND = 0.05


class Padding(Config):
    """The voxels that have these values in these channels."""

    channels: tuple[int, ...]
    values: tuple[float, ...]
    replacements: tuple[float, ...]
    """The median of the voxels beside them."""

    def holds(self, image: Array) -> Array:
        """For a channels-first image, whether each voxel is padding."""
        pairs = zip(self.channels, self.values, strict=True)
        return np.all([image[channel] == value for channel, value in pairs], axis=0)


def unpadded(image: Array, paddings: Sequence[Padding]) -> Array:
    """A channels-first image in single precision, with each padding replaced in turn."""
    result = image.astype(np.float32)
    for padding in paddings:
        is_padding = padding.holds(result)
        for channel, replacement in zip(padding.channels, padding.replacements, strict=True):
            result[channel][is_padding] = replacement
    return result


def find_padding(tiles: Array, corners: Array, hows: Sequence[Normalisation]) -> list[Padding]:
    """At most one for each channel, from a sample shaped (channels, tiles, ...). Colours count as one channel."""
    if all(how.glass for how in hows):
        found = [_black_round_colours(tiles)]
    else:
        found = [_of_channel(tiles, corners, index, how) for index, how in enumerate(hows) if is_measured(how)]
    return [padding for padding in found if padding]


def corner_values(read: BoxReader, box: Box) -> Array:
    """Shape (channels, corners)."""
    ends = [(start, stop - 1) for start, stop in zip(box.start, box.stop, strict=True)]
    return np.stack([read(Box.of((1,) * len(ends), corner)).ravel() for corner in product(*ends)], axis=1)


def _black_round_colours(tiles: Array) -> Padding | None:
    is_black = np.asarray(~tiles.any(axis=0))
    if not _is_region(is_black):
        return None
    low, high = np.percentile(_few(tiles.max(axis=0)[~is_black]), [2, 98])
    return _padding(tiles, is_black, range(len(tiles))) if low > (high - low) / 8 else None


def _of_channel(tiles: Array, corners: Array, index: int, how: Normalisation) -> Padding | None:
    values = tiles[index]
    for value, is_padding in ((values.max(), _is_bright_padding), (values.min(), _is_dark_padding)):
        region = values == value
        if _is_region(region):
            fills_corners = bool(np.mean(corners[index] == value) >= 0.75)
            if is_padding(values, region, how, fills_corners=fills_corners):
                return _padding(tiles, region, [index])
    return None


def _is_region(mask: Array) -> bool:
    """Whether it is more than specks and thin lines, which their neighbours repair better, and less than all."""
    count = np.count_nonzero(mask)
    return bool(_FEWEST_VOXELS <= count < mask.size and median_filtered(mask)[1].sum() >= _FEWEST_VOXELS)


def _is_bright_padding(values: Array, region: Array, how: Normalisation, *, fills_corners: bool) -> bool:
    """It lies past a gap. Unless it fills the corners, the rest must show more than noise, or it is the objects."""
    if how.masked and region.mean() > _MOST_BESIDE_A_GROUND:
        return False
    value = float(values.max())
    if fills_corners:
        low, high = np.percentile(_few(values[~region]), [2, 98])
        if value > high + (high - low):
            return True
    count = np.count_nonzero(region)
    near = np.count_nonzero(values > value - _NEAR * (value - float(values.min()))) - count
    if not how.despeckle or near > _FEW_NEAR * count:
        return False
    low, high = np.percentile(_few(values[~region]), [0.1, 99.9])
    return bool(high - low > _NOISES_A_SCENE * _noise(values, region))


def _is_dark_padding(values: Array, region: Array, how: Normalisation, *, fills_corners: bool) -> bool:
    """It is negative and fills the corners, or lies well below a dark ground. Otherwise it is the ground itself."""
    value = float(values.min())
    low, median, high, top = np.percentile(_few(values[~region]), [2, 50, 98, 99.8])
    if fills_corners and value < min(low - (high - low) / 4, 0):
        return bool(low == 0 or not how.masked)
    has_ground_above = 2 * (median - low) < low - value and top - median > 3 * (median - low) > 0
    return bool(how.despeckle and not how.masked and has_ground_above)


def _padding(tiles: Array, region: Array, channels: Sequence[int]) -> Padding:
    beside = np.zeros_like(region)
    for axis in (-2, -1):
        beside.swapaxes(0, axis)[_REACH:] |= region.swapaxes(0, axis)[:-_REACH]
        beside.swapaxes(0, axis)[:-_REACH] |= region.swapaxes(0, axis)[_REACH:]
    beside = beside & ~region if (beside & ~region).any() else ~region
    return Padding(
        channels=tuple(channels),
        values=tuple(float(np.float32(tiles[channel][region][0])) for channel in channels),
        replacements=tuple(float(np.median(_few(tiles[channel][beside]))) for channel in channels),
    )


def _noise(values: Array, region: Array) -> float:
    """The spread of the noise outside the region, from the steps along x."""
    steps = np.diff(values.astype(np.float32))[~(region[..., 1:] | region[..., :-1])]
    return float(np.quantile(np.abs(_few(steps)), 0.52)) if len(steps) else 0.0


def _few(values: Array) -> Array:
    """Some thousands of a flat array's values, in single precision."""
    return values[:: len(values) // 2**14 | 1].astype(np.float32)
