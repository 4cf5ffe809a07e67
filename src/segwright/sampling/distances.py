"""Distance maps of object ids. A negative id is not known, so it ends no object."""

from collections.abc import Sequence

import numpy as np

from segwright.volumes.box import Array, Box
from segwright.volumes.ids import components, sizes

_SMALLEST_HOLE = 16
_FARTHEST = 5.0
_GAP_PEAK, _OBJECT_WEIGHT, _GAP_SPREAD = 10.0, 5.0, 50.0
_GAP_REACH = 11  # beyond it, a gap's weight is below 1


def within_objects(ids: Array, steps: Sequence[float], padded: bool = False) -> Array:
    """Each connected object's distance to its outside, over the greatest. The background is -1."""
    pieces = _without_holes(np.pad(ids, 1) if padded else ids)
    result, unknown = np.full(pieces.shape, -1, np.float32), np.pad(ids < 0, int(padded))
    for number, box in _boxes(pieces, 1):
        own = pieces[box] == number
        inside = own | unknown[box]
        depth = np.ones(own.sum()) if inside.all() else _to_zero(inside, steps)[own]
        result[box][own] = depth / (depth.max() + 1e-6)
    return result[(slice(1, -1),) * ids.ndim] if padded else result


def signed(ids: Array, steps: Sequence[float], inside: float, outside: float) -> Array:
    if not (ids > 0).any() or not (ids == 0).any():
        return np.full(ids.shape, np.tanh(_FARTHEST if (ids > 0).any() else -_FARTHEST))
    return np.tanh(_to_zero(ids != 0, steps) / inside - _to_zero(ids <= 0, steps) / outside)


def gap_weights(ids: Array) -> Array:
    """For one section: highest in the narrow gaps between objects, as in the first U-Net."""
    pieces, (nearest, second) = components(np.maximum(ids, 0)), np.full((2, *ids.shape), np.inf, np.float32)
    for number, box in _boxes(pieces, _GAP_REACH):
        away = _to_zero(pieces[box] != number, (1, 1))
        second[box] = np.minimum(second[box], np.maximum(nearest[box], away))
        nearest[box] = np.minimum(nearest[box], away)
    gaps = _GAP_PEAK * np.exp(-((nearest + second) ** 2) / _GAP_SPREAD)
    return np.where(ids > 0, _OBJECT_WEIGHT, gaps).clip(1, _GAP_PEAK)


def _to_zero(mask: Array, steps: Sequence[float]) -> Array:
    from bioimage_cpp.distance import distance_transform

    return distance_transform(mask, steps)


def _boxes(pieces: Array, margin: int) -> list[tuple[int, tuple[slice, ...]]]:
    from scipy.ndimage import find_objects

    boxes = (Box(*zip(*((s.start, s.stop) for s in spans), strict=True)) for spans in find_objects(pieces))
    return list(enumerate((box.grown(margin).clipped(pieces.shape).slices for box in boxes), 1))


def _without_holes(ids: Array) -> Array:
    """The connected objects, with the small holes that lie within one filled."""
    pieces, gaps = components(np.maximum(ids, 0)), components(ids == 0, corners=False)
    if not (is_small := sizes(gaps) < _SMALLEST_HOLE)[1:].any():
        return pieces
    for _, box in _boxes(components(is_small[gaps] & (gaps > 0), corners=False), 1):
        around, hole = pieces[box], is_small[gaps[box]] & (gaps[box] > 0)
        is_enclosed = not any(hole.take([0, -1], axis).any() for axis in range(ids.ndim))
        if is_enclosed and len(owners := np.unique(around[~hole])) == 1:
            around[hole] = owners[0]
    return pieces
