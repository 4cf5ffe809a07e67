"""Finding an image's content inside its empty borders: padding, a black frame, or the glass round a piece of tissue.

No margin is kept, so an image with a border added gives the same box of voxels as without it.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from segwright.preprocessing.tiles import BoxReader, sample_tiles
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box

_FACE_SIDE = {2: 8192, 3: 128}  # of the parts of a face that are read at once
_MOST_SLICES = 64  # that are read at once
_QUIET = 0.2  # of the image's range: how much a noisy border may vary
_LEAST_CONTENT = 32  # pixels across. Anything smaller on a noisy ground is an object
_FAINT = 0.02  # of the range: structure that a border may have, as JPEG leaves it
_DUST = 12  # pixels in a line
_JPEG_BLOCK = 8  # how far an edge rings
_STEP = 1.5  # times a border's noise
_EDGE = 0.75  # the share of a line that must step
_GLASS_EDGE = 0.1  # less, since tissue has gaps that are glass too

_SIDES_2D = list(product(range(2), (False, True)))

SliceTest = Callable[[Array], Array]
"""For slices shaped (channels, slices, ...) that run inwards, whether each is part of a border."""


def content_box(read: BoxReader, whole: Box) -> Box:
    """The box without flat borders, and in 2D without noisy ones that end in a straight edge.

    An image that is flat all through is kept whole.
    """
    box = _peeled(read, whole, _are_flat)
    if box is None:
        return whole
    if len(whole.shape) == 2:
        inner = _without_noisy_border(read, box)
        if inner is not None:
            return _peeled(read, inner, _are_flat) or inner
    return box


def _peeled(read: BoxReader, box: Box, are_border: SliceTest) -> Box | None:
    """The box without the border slices on its sides, or None if nothing is left.

    A slice may become flat once a border across it is gone, so the sides take turns until none changes.
    """
    sides = list(product(range(len(box.shape)), (False, True)))
    unchanged = 0
    while unchanged < len(sides):
        axis, from_end = sides.pop(0)
        sides.append((axis, from_end))
        depth = _border_depth(read, box, axis, from_end, are_border)
        if depth == box.shape[axis]:
            return None
        box = _slices(box, axis, from_end, depth, box.shape[axis])
        unchanged = 1 if depth else unchanged + 1
    return box


def _border_depth(read: BoxReader, box: Box, axis: int, from_end: bool, are_border: SliceTest) -> int:
    """The number of border slices on one side."""
    length = depth = box.shape[axis]
    sides = Box.of((_FACE_SIDE[len(box.shape)],) * len(box.shape)).along(axis, 0, length).shape
    for part in Blocks(box.shape, sides).boxes():
        done = 0
        while done < depth:
            count = min(max(4 * done, 1), _MOST_SLICES, depth - done)
            batch = _slices(part.moved(box.start), axis, from_end, done, min(done + count + 1, length))
            is_border = are_border(_from_outside(read(batch), axis, from_end))[:count]
            if not is_border.all():
                depth = done + int(is_border.argmin())
            done += count
        if depth == 0:
            break
    return depth


def _are_flat(slices: Array) -> Array:
    """Whether each slice has one value, but for lone voxels."""
    rows = slices.reshape(*slices.shape[:2], -1)
    few = np.sort(rows[..., np.linspace(0, rows.shape[-1] - 1, 9).astype(int)])
    levels = few[..., 4].reshape(*slices.shape[:2], *[1] * (slices.ndim - 2))

    odd = np.any(slices != levels, axis=0)
    has_odd_neighbour = np.zeros_like(odd)
    has_odd_neighbour[:-1] = np.any(slices[:, 1:] != levels[:, :-1], axis=0)
    for axis in range(1, odd.ndim):
        has_odd_neighbour.swapaxes(0, axis)[:-1] |= odd.swapaxes(0, axis)[1:]
    return ~(odd & has_odd_neighbour).reshape(len(odd), -1).any(axis=1)


def _are_near(lines: Array, level: float, tolerance: float) -> Array:
    """Whether each line's brightness stays near the level, but for some dust."""
    is_far = np.abs(lines.mean(axis=0, dtype=np.float32) - level) > tolerance
    return np.count_nonzero(is_far, axis=1) <= _DUST


def _without_noisy_border(read: BoxReader, box: Box) -> Box | None:
    """The box inside a quiet border with the brightness of one of the sides, or None if there is none.

    The dark ground of a fluorescence image is quiet too, but no straight edge ends it, so it stays.
    """
    low, high = _range_of(read, box)
    tolerance = _QUIET * (high - low)
    outermost = [_lines(read, box, axis, from_end, 1)[0] for axis, from_end in _SIDES_2D]
    tried: list[float] = []
    for line in sorted(outermost, key=np.std):
        level = float(np.median(line))
        if np.mean(np.abs(line - level) > tolerance) > 0.05 or any(abs(level - old) < tolerance for old in tried):
            continue
        tried.append(level)
        busy = _peeled(read, box, partial(_are_near, level=level, tolerance=tolerance))
        if busy is None or min(busy.shape) < _LEAST_CONTENT:
            continue
        is_glass = len(read(Box.of((1, 1), box.start))) == 3 and level > high - tolerance
        inner, noise = _inside_edges(read, box, busy, _GLASS_EDGE if is_glass else _EDGE, _FAINT * (high - low))
        if inner != box and np.ptp(_range_of(read, inner)) > 3 * noise:  # or else it is one large, even object
            return inner
    return None


def _inside_edges(read: BoxReader, box: Box, busy: Box, share: float, faint: float) -> tuple[Box, float]:
    """The box cut at the straight edges round its busy part, and the noise outside them.

    At an edge, that share of a line steps away from all the lines before it.
    """
    inner = box
    most_noise = 0.0
    for axis, from_end in _SIDES_2D:
        quiet = box.stop[axis] - busy.stop[axis] if from_end else busy.start[axis] - box.start[axis]
        if quiet == 0:
            continue
        lines = _lines(read, busy.along(axis, box.start[axis], box.stop[axis]), axis, from_end, quiet + _JPEG_BLOCK)
        distances = np.sort(np.abs(lines - np.median(lines[0])))
        noise = np.maximum.accumulate(distances[:-1, int(0.95 * lines.shape[1])])
        excess = distances[1:, int((1 - share) * lines.shape[1])] - _STEP * noise
        edge = int(excess.argmax())
        if excess[edge] > 0 and (edge < _JPEG_BLOCK or _is_featureless(lines[: edge + 1 - _JPEG_BLOCK], faint)):
            inner = _slices(inner, axis, from_end, edge + 1, inner.shape[axis])
            most_noise = max(most_noise, float(noise[edge]))
    return inner, most_noise


def _is_featureless(lines: Array, faint: float) -> bool:
    """Whether they hold only noise and shading. Beside white glass, dark tissue is quiet too, but has structure."""
    length = lines.shape[1] // _JPEG_BLOCK * _JPEG_BLOCK
    blocks = lines[:, :length].reshape(len(lines), -1, _JPEG_BLOCK).mean(axis=2)
    structure = np.percentile(np.abs(np.diff(blocks)), 95)
    return bool(structure <= max(2 * np.abs(np.diff(lines)).mean(), faint))


def _lines(read: BoxReader, box: Box, axis: int, from_end: bool, count: int) -> Array:
    """The brightness of so many lines from one side inwards, shaped (lines, pixels). Long lines are sampled."""
    strip = _slices(box, axis, from_end, 0, count)
    tiles = sample_tiles(read, strip, Box.of((128, 128)).along(axis, 0, count).shape, most=8)
    joined = np.concatenate(tiles.swapaxes(0, 1), axis=2 - axis)
    return _from_outside(joined, axis, from_end).mean(axis=0, dtype=np.float32)


def _range_of(read: BoxReader, box: Box) -> tuple[float, float]:
    """Where nearly all of the brightness lies."""
    values = np.sort(sample_tiles(read, box, (16, 16), most=100).mean(axis=0, dtype=np.float32), axis=None)
    tail = len(values) // 500
    return float(values[tail]), float(values[-1 - tail])


def _slices(box: Box, axis: int, from_end: bool, first: int, stop: int) -> Box:
    """The part of the box between two depths, counted from one of its sides."""
    if from_end:
        return box.along(axis, box.stop[axis] - stop, box.stop[axis] - first)
    return box.along(axis, box.start[axis] + first, box.start[axis] + stop)


def _from_outside(values: Array, axis: int, from_end: bool) -> Array:
    """Channels-first values with that axis next, and running inwards."""
    slices = np.moveaxis(values, axis + 1, 1)
    return slices[:, ::-1] if from_end else slices
