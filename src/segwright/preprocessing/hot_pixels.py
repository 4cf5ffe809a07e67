"""Find and repair hot and dead pixels: voxels outside an image's usual range whose neighbours are inside it."""

from itertools import product

import numpy as np

from segwright.config import Config
from segwright.volumes.box import Array

_MIN_SIMILARITY = 0.25  # a neighbour in the same object has this fraction of a voxel's distance from the median
_CHUNK_VOXELS = 2**16


class IntensityRange(Config):
    """The range of a channel's values, without its outliers, which lie below `floor` or above `ceiling`."""

    low: float
    median: float
    high: float
    span: float
    """`high - low`, or more in an image that is mostly noise. Never 0."""

    @property
    def floor(self) -> float:
        return self.low - self.span / 2

    @property
    def ceiling(self) -> float:
        return self.high + self.span / 2


def repair_hot_pixels(channel: Array, usual: IntensityRange, background: float | None) -> None:
    """Replace each isolated outlier in a contiguous channel with the median of its neighbours, in place."""
    flat = channel.reshape(-1)
    repairs = []
    for start in range(0, len(flat), _CHUNK_VOXELS):
        chunk = flat[start : start + _CHUNK_VOXELS]
        is_candidate = _are_extreme(chunk, usual)
        if background is not None:
            is_candidate &= chunk != background
        if is_candidate.any():
            repairs.append(_find_isolated(channel, start + np.flatnonzero(is_candidate), usual))
    for indices, neighbours in repairs:
        flat[indices] = np.sort(neighbours)[:, neighbours.shape[1] // 2]


def measure_hot_pixel_fraction(channel: Array, indices: Array, usual: IntensityRange) -> float:
    """Return the fraction of hot and dead pixels among the voxels at the flat `indices`."""
    is_candidate = _are_extreme(channel.flat[indices].astype(np.float32), usual)
    return len(_find_isolated(channel, indices[is_candidate], usual)[0]) / max(len(indices), 1)


def _are_extreme(values: Array, usual: IntensityRange) -> Array:
    is_hot = values > max(usual.high, usual.median + usual.span / 2)
    is_dead = values < min(usual.low, usual.median - usual.span / 2)
    return is_hot | is_dead


def _find_isolated(channel: Array, indices: Array, usual: IntensityRange) -> tuple[Array, Array]:
    """Return the flat indices of the voxels that have no similar neighbour, and their neighbours' values.

    An outlier may have two similar neighbours, as in a sensor's bad column. An extreme outlier may be part of a
    cluster two voxels wide, unless the rest of the image is only noise.
    """
    values = channel.flat[indices].astype(np.float32)
    neighbours = _gather_neighbours(channel, indices)
    similar = np.count_nonzero((neighbours - usual.median) / (values[:, None] - usual.median) > _MIN_SIMILARITY, axis=1)
    allowed = np.where((values < usual.floor) | (values > usual.ceiling), 2, 0)
    if usual.span == usual.high - usual.low:
        allowed[np.abs(values - usual.median) > 5 * usual.span] = 3 if neighbours.shape[1] <= 8 else 7
    is_isolated = similar <= allowed
    return indices[is_isolated], neighbours[is_isolated]


def _gather_neighbours(channel: Array, indices: Array) -> Array:
    """Return the values around each flat index, shaped (indices, neighbours). The image is mirrored at its edges."""
    offsets = [(-1, 0, 1) if length > 1 else (0,) for length in channel.shape]
    steps = np.array([step for step in product(*offsets) if any(step)] or [(0,) * channel.ndim])
    positions = []
    for axis, position in enumerate(np.unravel_index(indices, channel.shape)):
        last = channel.shape[axis] - 1
        positions.append(last - np.abs(last - np.abs(position[:, None] + steps[:, axis])))
    return channel[*positions].astype(np.float32)
