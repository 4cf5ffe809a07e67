"""Sample an image as small tiles. The cost is independent of image size, and arrays and files give equal samples."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from segwright.randomness import generator
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape

BoxReader = Callable[[Box], Array]
"""A function that returns a box of an image, channels first."""


def array_reader(array: Array) -> BoxReader:
    """Return a `BoxReader` for a channels-first array."""
    return lambda box: array[:, *box.slices]


def sample_tiles(read: BoxReader, box: Box, tile: Shape, limit: int) -> Array:
    """Return tiles that cover the box, or `limit` tiles spread over it, shaped (channels, tiles, *tile)."""
    tile = tuple(map(min, tile, box.shape))  # the box may be smaller than a tile
    counts = Blocks(box.shape, tile).counts
    total = math.prod(counts)
    numbers = np.arange(min(total, limit))
    if total > limit:
        jitter = generator(0, "tiles").random(limit)
        numbers = ((numbers + jitter) * total / limit).astype(np.int64)
    indices = np.transpose(np.unravel_index(numbers, counts))
    steps = np.subtract(box.shape, tile) / np.maximum(np.subtract(counts, 1), 1)
    starts = np.rint(box.start + indices * steps).astype(np.int64)
    if total <= limit and len(tile) == 2:  # the tiles are many, small, and cover the box: one read is cheaper
        windows = sliding_window_view(read(box), tile, tuple(range(1, 1 + len(tile))))
        return np.ascontiguousarray(windows[:, *(starts - box.start).T])
    return np.stack([read(Box.of(tile, tuple(start))) for start in starts.tolist()], axis=1)


def read_corners(read: BoxReader, box: Box) -> Array:
    """Return the values at the corners of a box, shaped (channels, corners)."""
    ends = [(start, stop - 1) for start, stop in zip(box.start, box.stop, strict=True)]
    return np.stack([read(Box.of((1,) * len(ends), corner)).ravel() for corner in product(*ends)], axis=1)


def median_filter(tiles: Array) -> tuple[Array, Array]:
    """Return the tiles without their outermost rows and columns: raw, and after a 3-voxel median along y, then x."""
    filtered = tiles
    for axis in (-2, -1):
        if tiles.shape[axis] >= 3:
            lines = np.moveaxis(filtered, axis, 0)
            lower = np.minimum(lines[:-2], lines[2:])
            upper = np.maximum(lines[:-2], lines[2:])
            filtered = np.moveaxis(np.maximum(lower, np.minimum(upper, lines[1:-1])), 0, axis)
            tiles = np.moveaxis(np.moveaxis(tiles, axis, 0)[1:-1], 0, axis)
    return tiles, filtered
