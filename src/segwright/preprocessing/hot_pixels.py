"""Hot and dead pixels: voxels outside an image's usual range whose neighbours do not follow them."""

from itertools import product

import numpy as np

from segwright.config import Config
from segwright.volumes.box import Array

_FOLLOWS = 0.25  # of a voxel's distance from the median, which a neighbour in the same object reaches
_FAR = 5  # spans
_CHUNK = 2**16


class Range(Config):
    """Where the values of a channel lie, but for its outliers."""

    low: float
    median: float
    high: float
    span: float
    """From low to high, or more in an image that is mostly noise. Never 0."""

    @property
    def floor(self) -> float:
        """Below it lie the outliers."""
        return self.low - self.span / 2

    @property
    def ceiling(self) -> float:
        return self.high + self.span / 2


def remove_specks(values: Array, usual: Range, blank: float | None) -> None:
    """In place, each speck in a contiguous channel takes the median of its neighbours."""
    flat = values.reshape(-1)
    repairs = []
    for first in range(0, len(flat), _CHUNK):
        places = first + np.flatnonzero(_stand_out(flat[first : first + _CHUNK], usual, blank))
        if len(places):
            around = _neighbours(values, places)
            is_speck = _are_alone(flat[places], around, usual)
            repairs.append((places[is_speck], np.sort(around[is_speck])[:, around.shape[1] // 2]))
    for places, medians in repairs:
        flat[places] = medians


def speck_share(values: Array, places: Array, usual: Range) -> float:
    """The share of the voxels at those flat indices that `remove_specks` would change."""
    own = values[np.unravel_index(places, values.shape)].astype(np.float32)
    suspects = _stand_out(own, usual, None)
    if not suspects.any():
        return 0.0
    specks = _are_alone(own[suspects], _neighbours(values, places[suspects]), usual)
    return np.count_nonzero(specks) / len(places)


def _stand_out(values: Array, usual: Range, blank: float | None) -> Array:
    is_hot = values > max(usual.high, usual.median + usual.span / 2)
    is_dead = values < min(usual.low, usual.median - usual.span / 2)
    return is_hot | is_dead if blank is None else (is_hot | is_dead) & (values != blank)


def _are_alone(own: Array, around: Array, usual: Range) -> Array:
    """A speck has no neighbour like it, but an outlier may have two, as in a sensor's bad column.

    A far outlier may be part of a cluster two voxels wide, unless the image shows nothing else but noise.
    """
    followers = np.count_nonzero((around - usual.median) / (own[:, None] - usual.median) > _FOLLOWS, axis=1)
    allowed = 2 * ((own < usual.floor) | (own > usual.ceiling))
    if usual.span == usual.high - usual.low:
        allowed[np.abs(own - usual.median) > _FAR * usual.span] = 3 if around.shape[1] <= 8 else 7
    return followers <= allowed


def _neighbours(values: Array, places: Array) -> Array:
    """The values round each flat index, shaped (places, neighbours). The image is mirrored at its ends."""
    choices = [(-1, 0, 1) if length > 1 else (0,) for length in values.shape]
    steps = np.array([step for step in product(*choices) if any(step)] or [(0,) * values.ndim])
    indices = []
    for axis, index in enumerate(np.unravel_index(places, values.shape)):
        last = values.shape[axis] - 1
        indices.append(last - np.abs(last - np.abs(index[:, None] + steps[:, axis])))
    return values[tuple(indices)].astype(np.float32)
