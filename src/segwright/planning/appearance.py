"""A few numbers that describe an image's content: its range, its texture at each scale, and its coarse layout.

Only the range depends on the scale of the values. Borders and hot pixels change none.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from segwright.preprocessing.tiles import BoxReader, sample_tiles
from segwright.volumes.box import Array, Box

_SCALES = 6  # each has half the pixels of the one before, along y and x
_TILE, _TILES = (1, 128, 128), 12
_CELLS_AN_AXIS = {2: 8, 3: 4}
_CELL = (4, 32, 32)
_BELOW_AIR_HU = -1100


@dataclass(frozen=True)
class Appearance:
    ranges: Array
    """Shape (channels, 2): the 0.5th and 99.5th percentiles, without a CT's padding."""
    polarity: Array
    """Numbers that change sign when bright and dark swap. NaN where the image is too small or too flat for one."""
    texture: Array
    """Shape (scales, 3): the logarithm of the mean gradient, how sparse the gradients are, and the Laplacian's skew."""
    layout: Array
    """The brightness of 64 cells, with mean 0 and length 1."""
    side: float
    """The geometric mean of the content's height and width, in pixels."""

    @property
    def lean(self) -> float:
        """From -1 where the median is the top of the range to 1 where it is the bottom, as on a dark ground."""
        return float(self.polarity[0])


def appearance_of(read: BoxReader, content: Box) -> Appearance:
    dims = len(content.shape)
    tiles = sample_tiles(read, content, _TILE[-dims:], _TILES).astype(np.float32)
    tiles = tiles.reshape(len(tiles), -1, *tiles.shape[-2:])
    low, start, median, stop, high = np.transpose([_percentiles(channel) for channel in tiles])
    spans = np.where(high > low, high - low, 1)

    def brightness(values: Array) -> Array:
        channels = np.clip((np.moveaxis(values, 0, -1) - low) / spans, 0, 1, dtype=np.float32)
        return channels @ np.full(len(low), 1 / len(low), np.float32)

    texture = _texture(brightness(tiles))
    lean = np.mean((start + stop - 2 * median) / spans)
    is_colour = len(tiles) == 3 and np.ptp(median) > 0
    tint = (median - median.mean()) / spans.mean() if is_colour else np.full(3, np.nan)
    layout = brightness(np.stack([read(cell) for cell in _cells(content)], axis=1)).mean(axis=tuple(range(1, dims + 1)))
    layout -= layout.mean()
    return Appearance(
        ranges=np.column_stack([start, stop]),
        polarity=np.concatenate([[lean], tint, texture[:4, 2]]),
        texture=texture,
        layout=layout / (np.linalg.norm(layout) or 1),
        side=float(np.sqrt(np.prod(content.shape[-2:]))),
    )


def _percentiles(channel: Array) -> Array:
    """The 0.1th, 0.5th, 50th, 99.5th and 99.9th."""
    values = np.sort(channel.ravel()[:: channel.size // 2**15 | 1])
    if np.percentile(values, 99) > 0:
        values = values[values > _BELOW_AIR_HU]
    return values[(np.array([0.001, 0.005, 0.5, 0.995, 0.999]) * len(values)).astype(int)]


def _texture(tiles: Array) -> Array:
    rows = np.full((_SCALES, 3), np.nan)
    for row in rows:
        if min(tiles.shape[1:]) < 3:
            break
        squares = np.square(np.diff(tiles[:, :, 1:], axis=1)) + np.square(np.diff(tiles[:, 1:], axis=2))
        laplacian = -np.diff(tiles[:, :, 1:-1], 2, axis=1) - np.diff(tiles[:, 1:-1], 2, axis=2)
        gradient = np.sqrt(squares).mean()
        if not laplacian.any():
            break
        row[0] = np.log(gradient)
        row[1] = np.log(np.sqrt(squares.mean()) / gradient)
        row[2] = (laplacian * np.abs(laplacian)).mean() / np.square(laplacian).mean()
        tiles = tiles[:, :-1:2] + tiles[:, 1::2]
        tiles = (tiles[:, :, :-1:2] + tiles[:, :, 1::2]) / 4
    return rows


def _cells(content: Box) -> list[Box]:
    """A small box in the middle of each cell of a grid over the content."""
    dims = len(content.shape)
    count = _CELLS_AN_AXIS[dims]
    sides = np.clip(np.array(content.shape) // count, 1, _CELL[-dims:])
    starts = [
        [int(start + (index + 0.5) * length / count - side / 2 + 0.5) for index in range(count)]
        for start, length, side in zip(content.start, content.shape, sides, strict=True)
    ]
    return [Box.of(tuple(sides.tolist()), corner) for corner in product(*starts)]
