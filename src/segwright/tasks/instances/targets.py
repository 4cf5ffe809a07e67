"""Make the target maps that separate objects, and their weights, from object ids. A negative id is unannotated."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.sampling.batch import Target, to_device
from segwright.sampling.targets import Warp
from segwright.tasks.instances.classes import make_class_target
from segwright.tasks.instances.flows import number_objects, point_to_centroids, sum_by_object
from segwright.tasks.instances.settings import Map, Maps, Weighting
from segwright.volumes.box import Array, Shape
from segwright.volumes.ids import count_voxels, label_components

_MIN_CLASS_FRACTION = 0.05
_MIN_HOLE_VOXELS = 16
_MAX_SCALED_DISTANCE = 5.0
_OBJECT_WEIGHT = 5.0
_MAX_GAP_WEIGHT = 10.0
_MAX_SIZE_WEIGHT = 8.0
_GAP_SPREAD = 50.0
_GAP_REACH = 11  # in voxels. Farther from an object, a gap's weight is below 1


def make_map_targets(labels: Tensor, warp: Warp, maps: Maps, spacing: Sequence[float]) -> dict[str, Target]:
    """Return a target for each kind of map, and one called `KIND WEIGHTING` for each weight map of its losses."""
    ids = warp((labels + 1).float(), nearest=True) - 1  # voxels beyond the crop get -1
    targets: dict[str, Target] = {}
    for config in maps.targets:
        target = make_target(config, ids, spacing)
        if config.kind == "binary" and not (config.erosion or config.dilation):  # soft, like class targets
            target = Target(warp((labels > 0).float()), target.weight)
        targets[config.kind] = target
        for weighting in {loss.weighting for loss in config.losses} - {"none"}:
            targets[f"{config.kind} {weighting}"] = Target(weight_map(weighting, target, ids), target.weight)
    return targets


def make_target(config: Map, ids: Tensor, spacing: Sequence[float]) -> Target:
    """Return one target map from object ids shaped (samples, 1, *patch). A negative id gets weight 0."""
    if config.kind == "types":
        return make_class_target(ids, len(config.classes))
    dims = ids.ndim - 2
    axes = range(dims - 2 if config.by_section else 0, dims)
    valid = ids >= 0
    if config.erosion:
        ids = ids * ~(_is_near_two_objects(ids, config.erosion, axes) & valid)
    if config.dilation:
        ids = torch.where(ids == 0, _dilate(ids, config.dilation, axes), ids)
    if config.kind == "affinity":
        neighbours = [_shift(ids, offset) for offset in config.offsets]
        values = torch.cat([ids == other for other in neighbours], 1) & (ids > 0)
        valid = valid & torch.cat([other >= 0 for other in neighbours], 1)
    elif config.kind == "contour":
        values = (_is_near_two_objects if config.between else _is_near_contour)(ids, config.thickness, axes)
        valid = ~_dilate(~valid, config.thickness + 1, axes)
    elif config.kind == "polarity":
        values = torch.cat([ids % 2 == 1, ids % 2 == 0, valid], 1) & (ids > 0)
    elif config.kind == "binary":
        values = ids > 0
    elif config.kind == "flow":
        values = point_to_centroids(number_objects(ids)) * (ids > 0)
        valid = ids > 0
    else:
        steps = np.divide(spacing, min(spacing))[axes.start :].tolist()
        if config.kind == "signed-distance":
            values = _map_on_cpu(ids, len(steps), lambda part: signed_distance(part, steps, *config.scales))
        else:
            values = _map_on_cpu(ids, len(steps), lambda part: instance_distance(part, steps, config.padded))
    return Target(values.float(), valid.float())


def weight_map(weighting: Weighting, target: Target, ids: Tensor) -> Tensor:
    """Return each voxel's weight, which is above 1 in narrow gaps between objects or for the rarer value."""
    if weighting == "gaps":
        return _map_on_cpu(ids, 2, gap_weights)
    if weighting == "sizes":
        return size_weights(ids)
    positive = target.values > 0.5
    if weighting == "balance-dilated":
        positive = _dilate(positive, 1, range(ids.ndim - 4, ids.ndim - 2))
    valid = target.weight.expand_as(positive)
    axes = list(range(1, ids.ndim))
    fraction = (positive * valid).sum(axes, keepdim=True) / valid.sum(axes, keepdim=True).clamp_min(1)
    clipped = fraction.clamp(_MIN_CLASS_FRACTION, 1 - _MIN_CLASS_FRACTION)
    is_rarer = (positive == (fraction < 0.5)) & (fraction > 0) & (fraction < 1)
    return torch.where(is_rarer, torch.maximum(clipped, 1 - clipped) / torch.minimum(clipped, 1 - clipped), 1)


def size_weights(ids: Tensor) -> Tensor:
    """Return weights that rise within an object as it falls below half the usual size of the batch's objects."""
    numbers = number_objects(ids)
    sizes = sum_by_object(numbers, torch.ones_like(ids, dtype=torch.float32))
    usual = (sizes * (ids > 0)).sum() / (ids > 0).sum().clamp_min(1)
    return torch.where(ids > 0, (usual / 2 / sizes).clamp(1, _MAX_SIZE_WEIGHT), 1)


def _shift(values: Tensor, offset: Shape) -> Tensor:
    """Return at each voxel the value that lies `offset` before it. The edge repeats."""
    for dim, step in enumerate(offset, 2):
        if step:
            length = values.shape[dim]
            step = max(min(step, length), -length)
            edge = values.narrow(dim, 0 if step > 0 else length - 1, 1).repeat_interleave(abs(step), dim)
            rest = values.narrow(dim, max(-step, 0), length - abs(step))
            values = torch.cat([edge, rest] if step > 0 else [rest, edge], dim)
    return values


def _neighbours(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return _shift(values, (0,) * axis + (1,)), _shift(values, (0,) * axis + (-1,))


def _dilate(values: Tensor, radius: int, axes: range) -> Tensor:
    for axis in list(axes) * radius:
        values = torch.maximum(values, torch.maximum(*_neighbours(values, axis)))
    return values


def _is_near_two_objects(ids: Tensor, radius: int, axes: range) -> Tensor:
    lowest = -_dilate(torch.where(ids > 0, -ids, -torch.inf), radius, axes)
    return _dilate(ids, radius, axes) > lowest


def _is_near_contour(ids: Tensor, radius: int, axes: range) -> Tensor:
    return _dilate(torch.stack([torch.ne(*_neighbours(ids, axis)) for axis in axes]).any(0), radius, axes)


def _map_on_cpu(ids: Tensor, dims: int, function: Callable[[Array], Array]) -> Tensor:
    """Apply a function to each sample, or to each of its sections. This forces a GPU to synchronise."""
    parts = ids.int().cpu().numpy().reshape(-1, *ids.shape[-dims:])
    return to_device(np.array([function(part) for part in parts], np.float32).reshape(ids.shape), ids.device)


def instance_distance(ids: Array, spacing: Sequence[float], padded: bool = False) -> Array:
    """Return each voxel's distance to the outside of its object, scaled to [0, 1] per object. The background is -1."""
    objects = _fill_small_holes(np.pad(ids, 1) if padded else ids)
    unannotated = np.pad(ids < 0, int(padded))
    result = np.full(objects.shape, -1, np.float32)
    for number, box in _find_boxes(objects, 1):
        mask = objects[box] == number
        inside = mask | unannotated[box]  # an unannotated voxel is not an object boundary
        depth = np.ones(mask.sum()) if inside.all() else _distance_transform(inside, spacing)[mask]
        result[box][mask] = depth / (depth.max() + 1e-6)
    return result[(slice(1, -1),) * ids.ndim] if padded else result


def signed_distance(ids: Array, spacing: Sequence[float], inside: float, outside: float) -> Array:
    """Return tanh(d / `inside`) in the foreground and tanh(-d / `outside`) elsewhere, for a distance d to its edge."""
    if not (ids > 0).any():
        return np.full(ids.shape, np.tanh(-_MAX_SCALED_DISTANCE))
    if not (ids == 0).any():
        return np.full(ids.shape, np.tanh(_MAX_SCALED_DISTANCE))
    return np.tanh(_distance_transform(ids != 0, spacing) / inside - _distance_transform(ids <= 0, spacing) / outside)


def gap_weights(ids: Array) -> Array:
    """Return the original U-Net's weights for a 2D section, which are highest in the narrow gaps between objects."""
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

    return [
        (number, tuple(slice(max(span.start - margin, 0), span.stop + margin) for span in spans))
        for number, spans in enumerate(find_objects(objects), 1)
    ]


def _fill_small_holes(ids: Array) -> Array:
    """Return the connected objects, after filling each small hole that a single object encloses."""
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
