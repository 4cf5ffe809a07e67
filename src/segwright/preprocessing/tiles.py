"""A sample of an image as small tiles. It costs the same for any size, and is the same from memory as from a file."""

import math
from collections.abc import Callable

import numpy as np

from segwright.randomness import generator
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape

BoxReader = Callable[[Box], Array]
"""Returns a box of an image, channels first."""


def array_reader(array: Array) -> BoxReader:
    return lambda box: array[:, *box.slices]


def sample_tiles(read: BoxReader, within: Box, tile: Shape, most: int) -> Array:
    """Tiles that cover the box, or `most` that are spread over it, shaped (channels, tiles, *tile).

    A tile is cut down to the box where that is smaller.
    """
    tile = tuple(map(min, tile, within.shape))
    counts = Blocks(within.shape, tile).counts
    total = math.prod(counts)
    numbers = np.arange(min(total, most))
    if total > most:
        jitter = generator(0, "tiles").random(most)
        numbers = ((numbers + jitter) * total / most).astype(np.int64)
    indices = np.transpose(np.unravel_index(numbers, counts))
    steps = np.subtract(within.shape, tile) / np.maximum(np.subtract(counts, 1), 1)
    starts = np.rint(within.start + indices * steps).astype(np.int64)
    boxes = map(Box, map(tuple, starts.tolist()), map(tuple, (starts + tile).tolist()))
    return np.stack([read(box) for box in boxes], axis=1)


def median_filtered(tiles: Array) -> tuple[Array, Array]:
    """The tiles without their outermost rows and columns, and the same voxels as medians of three along y, then x."""
    filtered = tiles
    for axis in (-2, -1):
        if tiles.shape[axis] >= 3:
            lines = np.moveaxis(filtered, axis, 0)
            lower = np.minimum(lines[:-2], lines[2:])
            upper = np.maximum(lines[:-2], lines[2:])
            filtered = np.moveaxis(np.maximum(lower, np.minimum(upper, lines[1:-1])), 0, axis)
            tiles = np.moveaxis(np.moveaxis(tiles, axis, 0)[1:-1], 0, axis)
    return tiles, filtered
