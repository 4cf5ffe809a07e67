"""Finding an image's content inside its empty borders: padding, a black frame, or the glass round a piece of tissue.

No margin is kept, so an image with a border added gives the same box of voxels as without it.
"""

from itertools import product

import numpy as np

from segwright.planning.tiles import BoxReader, sample_tiles
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box

_FACE_SIDE = {2: 8192, 3: 128}  # of the parts of a face that are read at once
_MOST_SLICES = 64  # that are read at once
_QUIET = 0.2  # of the image's range: how much a noisy border may vary
_LEAST_CONTENT = 32  # pixels across. Anything smaller on a noisy ground is an object
_JPEG_BLOCK = 8  # how far an edge rings
_STEP = 1.5  # times a border's noise


def content_box(read: BoxReader, whole: Box) -> Box:
    """The box without flat borders, and in 2D without noisy ones that end in a straight edge.

    An image that is flat all through is kept whole.
    """
    box = _peeled(read, whole, tolerance=0)
    if box is None:
        return whole
    if len(whole.shape) == 2:
        inner = _without_noisy_borders(read, box)
        if inner != box:
            return _peeled(read, inner, tolerance=0) or inner
    return box


def _peeled(read: BoxReader, box: Box, tolerance: float) -> Box | None:
    """The box without the flat slices on its sides, or None if all are flat.

    A slice may become flat once a border across it is gone, so the sides take turns until none changes.
    """
    sides = list(product(range(len(box.shape)), (False, True)))
    unchanged = 0
    while unchanged < len(sides):
        axis, from_end = sides.pop(0)
        sides.append((axis, from_end))
        depth = _flat_depth(read, box, axis, from_end, tolerance)
        if depth == box.shape[axis]:
            return None
        box = _slices(box, axis, from_end, depth, box.shape[axis])
        unchanged = 1 if depth else unchanged + 1
    return box


def _flat_depth(read: BoxReader, box: Box, axis: int, from_end: bool, tolerance: float) -> int:
    """The number of flat slices on one side."""
    length = depth = box.shape[axis]
    sides = Box.of((_FACE_SIDE[len(box.shape)],) * len(box.shape)).along(axis, 0, length).shape
    for part in Blocks(box.shape, sides).boxes():
        done = 0
        while done < depth:
            count = min(max(4 * done, 1), _MOST_SLICES, depth - done)
            batch = _slices(part.moved(box.start), axis, from_end, done, min(done + count + 1, length))
            is_flat = _are_flat(_from_outside(read(batch), axis, from_end), tolerance)[:count]
            if not is_flat.all():
                depth = done + int(is_flat.argmin())
            done += count
        if depth == 0:
            break
    return depth


def _are_flat(slices: Array, tolerance: float) -> Array:
    """For each of the slices, shaped (channels, slices, ...), whether it has one value but for lone voxels."""
    rows = slices.reshape(*slices.shape[:2], -1)
    few = np.sort(rows[..., np.linspace(0, rows.shape[-1] - 1, 9).astype(int)])
    levels = few[..., 4].reshape(*slices.shape[:2], *[1] * (slices.ndim - 2))

    def differs(values: Array, level: Array) -> Array:
        if tolerance == 0:
            return np.any(values != level, axis=0)
        return np.any(np.abs(values.astype(np.float32) - level) > tolerance, axis=0)

    odd = differs(slices, levels)
    has_odd_neighbour = np.zeros_like(odd)
    has_odd_neighbour[:-1] = differs(slices[:, 1:], levels[:, :-1])
    for axis in range(1, odd.ndim):
        has_odd_neighbour.swapaxes(0, axis)[:-1] |= odd.swapaxes(0, axis)[1:]
    return ~(odd & has_odd_neighbour).reshape(len(odd), -1).any(axis=1)


def _without_noisy_borders(read: BoxReader, box: Box) -> Box:
    """The dark ground of a fluorescence image is quiet too, but no straight edge ends it, so it stays."""
    low, high = _range_of(read, box)
    busy = _peeled(read, box, _QUIET * (high - low))
    if busy is None or min(busy.shape) < _LEAST_CONTENT:
        return box
    inner = box
    noise = 0.0
    for axis, from_end in product(range(2), (False, True)):
        quiet = box.stop[axis] - busy.stop[axis] if from_end else busy.start[axis] - box.start[axis]
        if quiet:
            strip = busy.along(axis, box.start[axis], box.stop[axis])
            strip = _slices(strip, axis, from_end, 0, quiet + _JPEG_BLOCK)
            tiles = sample_tiles(read, strip, Box.of((128, 128)).along(axis, 0, strip.shape[axis]).shape, most=8)
            lines = _from_outside(np.concatenate(tiles.swapaxes(0, 1), axis=2 - axis), axis, from_end)
            depth, border_noise = _edge_depth(lines, low, high)
            inner = _slices(inner, axis, from_end, depth, inner.shape[axis])
            noise = max(noise, border_noise)
    if inner == box or np.ptp(_range_of(read, inner)) < 3 * noise:  # as even as its ground, it is one large object
        return box
    return inner


def _edge_depth(lines: Array, low: float, high: float) -> tuple[int, float]:
    """Where lines shaped (channels, lines, pixels) step away from the level of the first, and the noise before that.

    Nearly all of a line must step. Next to the white glass of a colour image a tenth will do, since tissue has gaps.
    """
    brightness = lines.mean(axis=0, dtype=np.float32)
    level = np.median(brightness[0])
    is_glass = len(lines) == 3 and level > high - _QUIET * (high - low)
    distances = np.sort(np.abs(brightness - level))
    pixels = distances.shape[1]
    noise = np.maximum.accumulate(distances[:-1, int(0.98 * pixels)])
    steps = distances[1:, int((0.9 if is_glass else 0.1) * pixels)]
    edges = np.flatnonzero((steps > _STEP * noise) & (noise <= _QUIET * (high - low)))
    if len(edges) == 0:
        return 0, 0.0
    return int(edges[-1]) + 1, float(noise[edges[-1]])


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
