"""Padding round a field of view that is no rectangle, such as a scanner's circle or a rotated picture."""

from collections import Counter
from itertools import product

import numpy as np

from segwright.config import Config
from segwright.planning.tiles import BoxReader, sample_tiles
from segwright.volumes.box import Array, Box

_TILES = 128
_FEWEST_VOXELS = 100


class Padding(Config):
    """Of one channel."""

    value: float
    replacement: float
    """The median of the voxels beside it."""

    def replaced(self, channel: Array) -> Array:
        """A single-precision copy."""
        values = np.array(channel, np.float32, order="C")
        for plane in values:  # so that no mask of the whole is held
            plane[plane == np.float32(self.value)] = self.replacement
        return values


def find_padding(read: BoxReader, box: Box, *, has_flat_ground: bool) -> tuple[Padding, ...] | None:
    """The padding of each channel, if a value fills most corners and lies apart from all others.

    Zero is an ordinary ground, except in a bright colour image. Where a flat ground is expected, only a negative
    value round a ground of zeros is padding.
    """
    corners = corner_values(read, box).astype(np.float32)
    colour, count = Counter(map(tuple, corners.T.tolist())).most_common(1)[0]
    if count < 0.75 * corners.shape[1]:
        return None
    tiles = sample_tiles(read, box, (1, 16, 16)[-len(box.shape) :], _TILES).astype(np.float32)
    tiles = tiles.reshape(*tiles.shape[:2], -1)
    is_other = (tiles != np.array(colour, np.float32)[:, None, None]).any(axis=0)
    others = tiles[:, is_other]
    if not _FEWEST_VOXELS < others.shape[1] < is_other.size:
        return None
    value = np.mean(colour)
    low, median, high = np.percentile(others.mean(axis=0), [2, 50, 98])
    is_bright_colour = len(colour) == 3 and median > 0.5 * np.percentile(others, 98, axis=1).max()
    is_black_on_colour = is_bright_colour and value < min(low / 4, low - (high - low) / 8)
    is_negative = value < min(low - (high - low) / 4, 0)
    if has_flat_ground:
        return tuple(Padding(value=old, replacement=0) for old in colour) if is_negative and low == 0 else None
    if not (is_negative or is_black_on_colour or value > high + (high - low)):
        return None
    is_beside = is_other & ~is_other.all(axis=1, keepdims=True)
    replacements = np.median(tiles[:, is_beside] if is_beside.any() else others, axis=1).tolist()
    return tuple(Padding(value=old, replacement=new) for old, new in zip(colour, replacements, strict=True))


def corner_values(read: BoxReader, box: Box) -> Array:
    """Shape (channels, corners)."""
    ends = [(start, stop - 1) for start, stop in zip(box.start, box.stop, strict=True)]
    return np.stack([read(Box.of((1,) * len(ends), corner)).ravel() for corner in product(*ends)], axis=1)
