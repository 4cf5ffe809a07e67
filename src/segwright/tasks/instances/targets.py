"""Make the maps that tell objects apart, and their weights, from a warped patch of object ids."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.sampling.batch import Target
from segwright.sampling.targets import Warp
from segwright.sampling.transfer import to_device
from segwright.tasks.instances.distances import gap_weights, instance_distance, signed_distance
from segwright.tasks.instances.settings import Map, Maps, Weighting
from segwright.volumes.box import Array, Shape

_MIN_CLASS_SHARE = 0.05


def make_map_targets(labels: Tensor, warp: Warp, maps: Maps, spacing: Sequence[float]) -> dict[str, Target]:
    """Return a target for each kind of map, and one called `KIND WEIGHTING` for each weight map of its losses."""
    ids = warp((labels + 1).float(), nearest=True) - 1  # beyond the crop lies -1
    targets: dict[str, Target] = {}
    for config in maps.targets:
        target = make_target(config, ids, spacing)
        if config.kind == "binary" and not (config.erosion or config.dilation):  # soft, as a class is
            target = Target(warp((labels > 0).float()), target.weight)
        targets[config.kind] = target
        for weighting in {loss.weighting for loss in config.losses} - {"none"}:
            targets[f"{config.kind} {weighting}"] = Target(weight_map(weighting, target, ids), target.weight)
    return targets


def make_target(config: Map, ids: Tensor, spacing: Sequence[float]) -> Target:
    """Return one map of object ids that are shaped (samples, 1, *patch). A negative id does not count."""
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
    positive = target.values > 0.5
    if weighting == "balance-dilated":
        positive = _dilate(positive, 1, range(ids.ndim - 4, ids.ndim - 2))
    valid = target.weight.expand_as(positive)
    axes = list(range(1, ids.ndim))
    share = (positive * valid).sum(axes, keepdim=True) / valid.sum(axes, keepdim=True).clamp_min(1)
    clipped = share.clamp(_MIN_CLASS_SHARE, 1 - _MIN_CLASS_SHARE)
    is_rarer = (positive == (share < 0.5)) & (share > 0) & (share < 1)
    return torch.where(is_rarer, torch.maximum(clipped, 1 - clipped) / torch.minimum(clipped, 1 - clipped), 1)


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
    """Apply a function to each sample, or to each of its sections. A GPU is waited for."""
    parts = ids.int().cpu().numpy().reshape(-1, *ids.shape[-dims:])
    return to_device(np.array([function(part) for part in parts], np.float32).reshape(ids.shape), ids.device)
