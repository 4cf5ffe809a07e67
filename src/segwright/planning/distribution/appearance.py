"""Describe an image's content by a few numbers: its range, its texture at each scale, and its coarse layout.

Only the range depends on the scale of the values. Borders and hot pixels change none.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from segwright.preprocessing.tiles import BoxReader, sample_tiles
from segwright.volumes.box import Array, Box

_SCALES = 6  # each has half the pixels of the one before, along y and x
_TILE_SHAPE = (1, 128, 128)
_TILES = 12
_CELLS_PER_AXIS = {2: 8, 3: 4}
_CELL_SHAPE = (4, 32, 32)
_BELOW_AIR_HU = -1100


@dataclass(frozen=True)
class Appearance:
    """The features by which an image is compared with the training images."""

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
    def skew(self) -> float:
        """The skew of the values: -1 if the median is the top of the range, and 1 if it is the bottom."""
        return float(self.polarity[0])

    @property
    def fine_texture(self) -> Array:
        """Features of all scales but the coarsest, which do not depend on the contrast."""
        return _flatten_scales(self.texture[:-1])

    @property
    def coarse_texture(self) -> Array:
        """The same features, each one scale coarser. They are the fine ones of the image at half the magnification."""
        return _flatten_scales(self.texture[1:])


def measure_appearance(read: BoxReader, content: Box) -> Appearance:
    """Return the appearance of the part of an image that lies in the box `content`."""
    dims = len(content.shape)
    tiles = sample_tiles(read, content, _TILE_SHAPE[-dims:], _TILES).astype(np.float32)
    tiles = tiles.reshape(len(tiles), -1, *tiles.shape[-2:])
    bottom, low, median, high, top = np.transpose(list(map(_compute_percentiles, tiles)))
    spans = np.where(top > bottom, top - bottom, 1)

    def compute_brightness(values: Array) -> Array:
        channels = np.clip((np.moveaxis(values, 0, -1) - bottom) / spans, 0, 1, dtype=np.float32)
        return channels @ np.full(len(spans), 1 / len(spans), np.float32)

    texture = _measure_scales(compute_brightness(tiles))
    skew = np.mean((low + high - 2 * median) / spans)
    is_colour = len(tiles) == 3 and np.ptp(median) > 0
    tint = (median - median.mean()) / spans.mean() if is_colour else np.full(3, np.nan)
    cells = np.stack(list(map(read, _list_cells(content))), axis=1)
    layout = compute_brightness(cells).mean(axis=tuple(range(1, dims + 1)))
    layout -= layout.mean()
    return Appearance(
        ranges=np.column_stack([low, high]),
        polarity=np.concatenate([[skew], tint, texture[:4, 2]]),
        texture=texture,
        layout=layout / (np.linalg.norm(layout) or 1),
        side=float(np.sqrt(np.prod(content.shape[-2:]))),
    )


def _compute_percentiles(channel: Array) -> Array:
    values = np.sort(channel.ravel()[:: channel.size // 2**15 | 1])
    if np.percentile(values, 99) > 0:
        values = values[values > _BELOW_AIR_HU]
    return values[(np.array([0.001, 0.005, 0.5, 0.995, 0.999]) * len(values)).astype(int)]


def _measure_scales(tiles: Array) -> Array:
    rows = np.full((_SCALES, 3), np.nan)
    for row in rows:
        if min(tiles.shape[1:]) < 3:
            break
        laplacian = -np.diff(tiles[:, :, 1:-1], 2, axis=1) - np.diff(tiles[:, 1:-1], 2, axis=2)
        if not laplacian.any():
            break
        squares = np.square(np.diff(tiles[:, :, 1:], axis=1)) + np.square(np.diff(tiles[:, 1:], axis=2))
        gradient = np.sqrt(squares).mean()
        row[0] = np.log(gradient)
        row[1] = np.log(np.sqrt(squares.mean()) / gradient)
        row[2] = (laplacian * np.abs(laplacian)).mean() / np.square(laplacian).mean()
        tiles = tiles[:, :-1:2] + tiles[:, 1::2]
        tiles = (tiles[:, :, :-1:2] + tiles[:, :, 1::2]) / 4
    return rows


def _flatten_scales(texture: Array) -> Array:
    return np.concatenate([np.diff(texture[:, 0]), texture[:, 1:].ravel()])


def _list_cells(content: Box) -> list[Box]:
    """Return a small box in the middle of each cell of a grid over the content."""
    dims = len(content.shape)
    count = _CELLS_PER_AXIS[dims]
    sides = np.clip(np.array(content.shape) // count, 1, _CELL_SHAPE[-dims:]).tolist()
    starts = [
        [int(start + (index + 0.5) * length / count - side / 2 + 0.5) for index in range(count)]
        for start, length, side in zip(content.start, content.shape, sides, strict=True)
    ]
    return [Box.of(sides, corner) for corner in product(*starts)]
