"""Distance maps of object ids. A negative id is unknown, so it ends no object."""

from collections.abc import Sequence

import numpy as np

from segwright.volumes.box import Array, Box
from segwright.volumes.ids import count_voxels, label_components

_MIN_HOLE_VOXELS = 16
_MAX_SCALED_DISTANCE = 5.0
_OBJECT_WEIGHT = 5.0
_MAX_GAP_WEIGHT = 10.0
_GAP_SPREAD = 50.0
_GAP_REACH = 11  # beyond it, a gap's weight is below 1


def instance_distance(ids: Array, spacing: Sequence[float], padded: bool = False) -> Array:
    """Return each voxel's distance to the outside of its object, from 0 to 1 in each. The background is -1."""
    objects = _fill_small_holes(np.pad(ids, 1) if padded else ids)
    unknown = np.pad(ids < 0, int(padded))
    result = np.full(objects.shape, -1, np.float32)
    for number, box in _find_boxes(objects, 1):
        mask = objects[box] == number
        inside = mask | unknown[box]
        depth = np.ones(mask.sum()) if inside.all() else _distance_transform(inside, spacing)[mask]
        result[box][mask] = depth / (depth.max() + 1e-6)
    return result[(slice(1, -1),) * ids.ndim] if padded else result


def signed_distance(ids: Array, spacing: Sequence[float], inside: float, outside: float) -> Array:
    """Return the tanh of the distance to the foreground's edge, over its scale `inside` or, negated, `outside`."""
    if not (ids > 0).any():
        return np.full(ids.shape, np.tanh(-_MAX_SCALED_DISTANCE))
    if not (ids == 0).any():
        return np.full(ids.shape, np.tanh(_MAX_SCALED_DISTANCE))
    return np.tanh(_distance_transform(ids != 0, spacing) / inside - _distance_transform(ids <= 0, spacing) / outside)


def gap_weights(ids: Array) -> Array:
    """Return the first U-Net's weights for a 2D section, which are highest in the narrow gaps between objects."""
    objects = label_components(np.maximum(ids, 0))
    nearest, second = np.full((2, *ids.shape), np.inf, np.float32)
    for number, box in _find_boxes(objects, _GAP_REACH):
        distance = _distance_transform(objects[box] != number, (1, 1))
        second[box] = np.minimum(second[box], np.maximum(nearest[box], distance))
        nearest[box] = np.minimum(nearest[box], distance)
    gaps = _MAX_GAP_WEIGHT * np.exp(-((nearest + second) ** 2) / _GAP_SPREAD)
    return np.where(ids > 0, _OBJECT_WEIGHT, gaps).clip(1, _MAX_GAP_WEIGHT)


def _distance_transform(mask: Array, spacing: Sequence[float]) -> Array:
    from bioimage_cpp.distance import distance_transform

    return distance_transform(mask, spacing)


def _find_boxes(objects: Array, margin: int) -> list[tuple[int, tuple[slice, ...]]]:
    from scipy.ndimage import find_objects

    boxes = (Box(*zip(*((s.start, s.stop) for s in spans), strict=True)) for spans in find_objects(objects))
    return list(enumerate((box.grown(margin).clipped(objects.shape).slices for box in boxes), 1))


def _fill_small_holes(ids: Array) -> Array:
    """Return the connected objects, with the small holes that lie within one filled."""
    objects = label_components(np.maximum(ids, 0))
    gaps = label_components(ids == 0, corners=False)
    is_small = count_voxels(gaps) < _MIN_HOLE_VOXELS
    if not is_small[1:].any():
        return objects
    holes = is_small[gaps] & (gaps > 0)
    for _, box in _find_boxes(label_components(holes, corners=False), 1):
        hole = holes[box]
        neighbours = np.unique(objects[box][~hole])
        is_enclosed = not any(hole.take([0, -1], axis).any() for axis in range(ids.ndim))
        if is_enclosed and len(neighbours) == 1:
            objects[box][hole] = neighbours[0]
    return objects
