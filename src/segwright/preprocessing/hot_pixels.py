"""Find and repair hot and dead pixels: voxels outside an image's usual range whose neighbours are inside it."""

from itertools import product

import numpy as np

from segwright.config import Config
from segwright.volumes.box import Array

_SIMILAR_SHARE = 0.25  # of a voxel's distance from the median, which a neighbour in the same object reaches
_CANDIDATES_AT_ONCE = 2**16


class IntensityRange(Config):
    """The range of a channel's values, without its outliers, which lie below `floor` or above `ceiling`."""

    low: float
    median: float
    high: float
    span: float
    """From low to high, or more in an image that is mostly noise. Never 0."""

    @property
    def floor(self) -> float:
        return self.low - self.span / 2

    @property
    def ceiling(self) -> float:
        return self.high + self.span / 2


def repair_hot_pixels(channel: Array, usual: IntensityRange, background: float | None) -> None:
    """Replace each hot or dead pixel, a lone outlier, of a contiguous channel by its neighbours' median, in place."""
    flat = channel.reshape(-1)
    repairs = []
    for start in range(0, len(flat), _CANDIDATES_AT_ONCE):
        chunk = flat[start : start + _CANDIDATES_AT_ONCE]
        is_candidate = _are_extreme(chunk, usual)
        if background is not None:
            is_candidate &= chunk != background
        if is_candidate.any():
            repairs.append(_find_isolated(channel, start + np.flatnonzero(is_candidate), usual))
    for indices, neighbours in repairs:
        flat[indices] = np.sort(neighbours)[:, neighbours.shape[1] // 2]


def measure_hot_pixel_share(channel: Array, indices: Array, usual: IntensityRange) -> float:
    """Return the share of hot and dead pixels among the voxels at those flat indices."""
    is_candidate = _are_extreme(channel.flat[indices].astype(np.float32), usual)
    return len(_find_isolated(channel, indices[is_candidate], usual)[0]) / max(len(indices), 1)


def _are_extreme(values: Array, usual: IntensityRange) -> Array:
    is_hot = values > max(usual.high, usual.median + usual.span / 2)
    is_dead = values < min(usual.low, usual.median - usual.span / 2)
    return is_hot | is_dead


def _find_isolated(channel: Array, indices: Array, usual: IntensityRange) -> tuple[Array, Array]:
    """Return the flat indices of the voxels that have no similar neighbour, and their neighbours' values.

    An outlier may have two, as in a sensor's bad column. A far outlier may be part of a cluster two voxels wide,
    unless the image shows nothing else but noise.
    """
    values = channel.flat[indices].astype(np.float32)
    neighbours = _gather_neighbours(channel, indices)
    similar = np.count_nonzero((neighbours - usual.median) / (values[:, None] - usual.median) > _SIMILAR_SHARE, axis=1)
    allowed = np.where((values < usual.floor) | (values > usual.ceiling), 2, 0)
    if usual.span == usual.high - usual.low:
        allowed[np.abs(values - usual.median) > 5 * usual.span] = 3 if neighbours.shape[1] <= 8 else 7
    is_isolated = similar <= allowed
    return indices[is_isolated], neighbours[is_isolated]


def _gather_neighbours(channel: Array, indices: Array) -> Array:
    """Return the values round each flat index, shaped (indices, neighbours). The image is mirrored at its ends."""
    choices = [(-1, 0, 1) if length > 1 else (0,) for length in channel.shape]
    steps = np.array([step for step in product(*choices) if any(step)] or [(0,) * channel.ndim])
    positions = []
    for axis, position in enumerate(np.unravel_index(indices, channel.shape)):
        last = channel.shape[axis] - 1
        positions.append(last - np.abs(last - np.abs(position[:, None] + steps[:, axis])))
    return channel[*positions].astype(np.float32)
