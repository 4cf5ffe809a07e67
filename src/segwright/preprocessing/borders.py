"""Find an image's empty borders.

A border is uniform, or is a noisy frame or the slide glass around a piece of tissue. No margin is kept, so adding a
border to an image does not change the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

from segwright.preprocessing.tiles import BoxReader, sample_tiles
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box

_MAX_ARTEFACT_CONTRAST = 0.02  # structure that JPEG may leave in a border, as a fraction of the intensity range
_JPEG_BLOCK = 8  # in pixels; ringing reaches this far from an edge


@dataclass(frozen=True)
class _Side:
    """One side of a box. Depths are counted inwards from this side."""

    axis: int
    is_upper: bool

    def slab(self, box: Box, start: int, stop: int | None = None) -> Box:
        """Return the part of the box between two depths, or from one depth to the opposite side."""
        stop = box.shape[self.axis] if stop is None else stop
        if self.is_upper:
            return box.along(self.axis, box.stop[self.axis] - stop, box.stop[self.axis] - start)
        return box.along(self.axis, box.start[self.axis] + start, box.start[self.axis] + stop)

    def face_inwards(self, values: Array) -> Array:
        """Return channels-first values as (channels, depth, ...)."""
        slices = np.moveaxis(values, self.axis + 1, 1)
        return slices[:, ::-1] if self.is_upper else slices


def _list_sides(box: Box) -> list[_Side]:
    return [_Side(axis, is_upper) for axis in range(len(box.shape)) for is_upper in (False, True)]


def find_content_box(read: BoxReader, whole: Box) -> Box:
    """Return the box without uniform borders and, in 2D, without noisy borders that end in a straight edge.

    A completely uniform image is not cropped.
    """
    box = _trim(read, whole, _are_uniform)
    if box is None:
        return whole
    inner = _trim_noisy_border(read, box) if len(whole.shape) == 2 else None
    return box if inner is None else _trim(read, inner, _are_uniform) or inner


def _trim(read: BoxReader, box: Box, are_border: Callable[[Array], Array]) -> Box | None:
    """Return the box without its border slices, or None if nothing is left.

    A slice may become uniform once a perpendicular border is gone, so the sides are trimmed until none changes.
    """
    sides = cycle(_list_sides(box))
    unchanged = 0
    while unchanged < 2 * len(box.shape):
        side = next(sides)
        depth = _measure_border(read, box, side, are_border)
        if depth == box.shape[side.axis]:
            return None
        box = side.slab(box, depth)
        unchanged = 1 if depth else unchanged + 1
    return box


def _measure_border(read: BoxReader, box: Box, side: _Side, are_border: Callable[[Array], Array]) -> int:
    """Return the number of border slices on one side. `are_border` tests slices shaped (channels, depth, ...)."""
    length = depth = box.shape[side.axis]
    tile = [8192] * 2 if len(box.shape) == 2 else [128] * 3  # how much of a face is read at once
    tile[side.axis] = length
    for column in Blocks(box.shape, tuple(tile)).boxes():
        done = 0
        while done < depth:
            count = min(max(4 * done, 1), 64, depth - done)
            slab = side.slab(column.moved(box.start), done, min(done + count + 1, length))
            is_border = are_border(side.face_inwards(read(slab)))[:count]
            if not is_border.all():
                depth = done + int(is_border.argmin())
            done += count
        if depth == 0:
            break
    return depth


def _are_uniform(slices: Array) -> Array:
    """Return whether each slice has a single value, apart from isolated voxels."""
    rows = slices.reshape(*slices.shape[:2], -1)
    samples = np.sort(rows[..., np.linspace(0, rows.shape[-1] - 1, 9).astype(int)])
    medians = samples[..., 4].reshape(*slices.shape[:2], *[1] * (slices.ndim - 2))

    differs = np.any(slices != medians, axis=0)
    neighbour_differs = np.zeros_like(differs)
    neighbour_differs[:-1] = np.any(slices[:, 1:] != medians[:, :-1], axis=0)
    for axis in range(1, differs.ndim):
        neighbour_differs.swapaxes(0, axis)[:-1] |= differs.swapaxes(0, axis)[1:]
    return ~(differs & neighbour_differs).reshape(len(differs), -1).any(axis=1)


def _are_near(lines: Array, level: float, tolerance: float) -> Array:
    """Return whether each line's brightness stays near the level, apart from a few pixels of dust."""
    is_far = np.abs(lines.mean(axis=0, dtype=np.float32) - level) > tolerance
    return np.count_nonzero(is_far, axis=1) <= 12


def _trim_noisy_border(read: BoxReader, box: Box) -> Box | None:
    """Return the box inside a low-contrast border that is as bright as one of the sides, or None if there is none.

    The dark background of a fluorescence image has low contrast too, but ends in no straight edge, so it is kept.
    """
    low, high = _measure_range(read, box)
    tolerance = 0.2 * (high - low)  # how much a noisy border may vary
    outermost_lines = [_read_lines(read, box, side, 1)[0] for side in _list_sides(box)]
    levels: list[float] = []
    for line in sorted(outermost_lines, key=np.std):
        level = float(np.median(line))
        if np.mean(np.abs(line - level) > tolerance) > 0.05 or any(abs(level - old) < tolerance for old in levels):
            continue
        levels.append(level)
        content = _trim(read, box, partial(_are_near, level=level, tolerance=tolerance))
        if content is None or min(content.shape) < 32:  # anything narrower on a noisy background is an object
            continue
        is_glass = len(read(Box.of((1, 1), box.start))) == 3 and level > high - tolerance
        fraction = 0.1 if is_glass else 0.75  # tissue has gaps that are glass too
        inner, noise = _cut_at_edges(read, box, content, fraction, _MAX_ARTEFACT_CONTRAST * (high - low))
        if inner != box and np.ptp(_measure_range(read, inner)) > 3 * noise:  # otherwise it is one uniform object
            return inner
    return None


def _cut_at_edges(read: BoxReader, box: Box, content: Box, fraction: float, tolerance: float) -> tuple[Box, float]:
    """Return the box cut at the straight edges around its content, and the noise outside them.

    An edge is a line where `fraction` of the pixels differ clearly from all the lines before it.
    """
    inner = box
    max_noise = 0.0
    for side in _list_sides(box):
        axis = side.axis
        border = box.stop[axis] - content.stop[axis] if side.is_upper else content.start[axis] - box.start[axis]
        if border == 0:
            continue
        lines = _read_lines(read, content.along(axis, box.start[axis], box.stop[axis]), side, border + _JPEG_BLOCK)
        distances = np.sort(np.abs(lines - np.median(lines[0])))
        noise = np.maximum.accumulate(distances[:-1, int(0.95 * lines.shape[1])])
        excess = distances[1:, int((1 - fraction) * lines.shape[1])] - 1.5 * noise
        edge = int(excess.argmax())
        if excess[edge] > 0 and (edge < _JPEG_BLOCK or _is_featureless(lines[: edge + 1 - _JPEG_BLOCK], tolerance)):
            inner = side.slab(inner, edge + 1)
            max_noise = max(max_noise, float(noise[edge]))
    return inner, max_noise


def _is_featureless(lines: Array, tolerance: float) -> bool:
    """Return whether lines show only noise and shading. Beside white glass, dark tissue is faint but has structure."""
    length = lines.shape[1] // _JPEG_BLOCK * _JPEG_BLOCK
    blocks = lines[:, :length].reshape(len(lines), -1, _JPEG_BLOCK).mean(axis=2)
    structure = np.percentile(np.abs(np.diff(blocks)), 95)
    return bool(structure <= max(2 * np.abs(np.diff(lines)).mean(), tolerance))


def _read_lines(read: BoxReader, box: Box, side: _Side, count: int) -> Array:
    """Return the brightness of `count` lines from one side inwards, shaped (lines, pixels). Long lines are sampled."""
    tile = (128, count) if side.axis else (count, 128)
    tiles = sample_tiles(read, side.slab(box, 0, count), tile, limit=8)
    joined = np.concatenate(tiles.swapaxes(0, 1), axis=2 - side.axis)
    return side.face_inwards(joined).mean(axis=0, dtype=np.float32)


def _measure_range(read: BoxReader, box: Box) -> tuple[float, float]:
    """Return the 0.2th and 99.8th percentiles of the brightness."""
    values = np.sort(sample_tiles(read, box, (16, 16), limit=100).mean(axis=0, dtype=np.float32), axis=None)
    tail = len(values) // 500
    return float(values[tail]), float(values[-1 - tail])
