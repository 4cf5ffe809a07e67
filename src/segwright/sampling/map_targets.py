"""From a patch of object ids, after its warp, to each map and its weights. Ids are (samples, 1, *patch)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segwright.sampling import distances
from segwright.sampling.batch import Target
from segwright.sampling.maps import Map, Maps, Weighting
from segwright.sampling.targets import Warp
from segwright.sampling.transfer import to_device
from segwright.volumes.box import Array, Shape

_RAREST = 0.05


@dataclass(frozen=True)
class MapTargets:
    """A target for each kind, and `KIND WEIGHTING` for each weight map that its losses ask for."""

    maps: Maps
    spacing: tuple[float, ...]

    def __call__(self, crop: Tensor, warp: Warp, undrawn: Tensor | None = None) -> dict[str, Target]:
        ids, targets = warp((crop + 1).float(), nearest=True) - 1, dict[str, Target]()  # beyond the crop lies -1
        for config in self.maps.targets:
            targets[config.kind] = target = make_target(config, ids, self.spacing)
            if config.kind == "binary" and not (config.erosion or config.dilation):  # soft, as a class is
                targets[config.kind] = target = Target(warp((crop > 0).float()), target.weight)
            for weighting in {loss.weighting for loss in config.losses} - {"none"}:
                targets[f"{config.kind} {weighting}"] = Target(weight_map(weighting, target, ids), target.weight)
        return targets


def make_target(config: Map, ids: Tensor, spacing: Sequence[float]) -> Target:
    dims = ids.ndim - 2
    axes, valid = range(dims - 2 if config.by_section else 0, dims), ids >= 0
    if config.erosion:
        ids = ids * ~(_holds_two(ids, config.erosion, axes) & valid)
    if config.dilation:
        ids = torch.where(ids == 0, _spread(ids, config.dilation, axes), ids)
    if config.kind == "affinity":
        earlier = [_earlier(ids, offset) for offset in config.offsets]
        values = torch.cat([ids == other for other in earlier], 1) & (ids > 0)
        valid = valid & torch.cat([other >= 0 for other in earlier], 1)
    elif config.kind == "contour":
        values = _holds_two(ids, config.thickness, axes) if config.between else _contour(ids, config.thickness, axes)
        valid = _spread(valid, config.thickness + 1, axes, torch.minimum)
    elif config.kind == "polarity":
        values = torch.cat([ids % 2 == 1, ids % 2 == 0, valid], 1) & (ids > 0)
    elif config.kind == "binary":
        values = ids > 0
    else:
        steps = np.divide(spacing, min(spacing))[axes.start :].tolist()
        if config.kind == "signed-distance":
            values = _on_the_host(ids, len(steps), lambda part: distances.signed(part, steps, *config.scales))
        else:
            values = _on_the_host(ids, len(steps), lambda part: distances.within_objects(part, steps, config.padded))
    return Target(values.float(), valid.float())


def weight_map(weighting: Weighting, target: Target, ids: Tensor) -> Tensor:
    if weighting == "gaps":
        return _on_the_host(ids, 2, distances.gap_weights)
    marked, space = target.values > 0.5, list(range(1, ids.ndim))
    if weighting == "balance-dilated":
        marked = _spread(marked, 1, range(ids.ndim - 4, ids.ndim - 2))
    valid = target.weight.expand_as(marked)
    share = (marked * valid).sum(space, keepdim=True) / valid.sum(space, keepdim=True).clamp_min(1)
    clipped = share.clamp(_RAREST, 1 - _RAREST)
    is_rarer = (marked == (share < 0.5)) & (share > 0) & (share < 1)
    return torch.where(is_rarer, torch.maximum(clipped, 1 - clipped) / torch.minimum(clipped, 1 - clipped), 1)


def _earlier(values: Tensor, offset: Shape) -> Tensor:
    """At each voxel, the value that lies `offset` before it. The edge repeats."""
    for dim, step in enumerate(offset, 2):
        if step:
            length = values.shape[dim]
            step = max(min(step, length), -length)
            edge = values.narrow(dim, 0 if step > 0 else length - 1, 1).repeat_interleave(abs(step), dim)
            rest = values.narrow(dim, max(-step, 0), length - abs(step))
            values = torch.cat([edge, rest] if step > 0 else [rest, edge], dim)
    return values


def _neighbours(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return _earlier(values, (0,) * axis + (1,)), _earlier(values, (0,) * axis + (-1,))


def _spread(
    values: Tensor, reach: int, axes: range, pick: Callable[[Tensor, Tensor], Tensor] = torch.maximum
) -> Tensor:
    """The greatest in a square or cube of side 2 reach + 1."""
    for axis in list(axes) * reach:
        values = pick(values, pick(*_neighbours(values, axis)))
    return values


def _holds_two(ids: Tensor, reach: int, axes: range) -> Tensor:
    return _spread(ids, reach, axes) > _spread(torch.where(ids > 0, ids, torch.inf), reach, axes, torch.minimum)


def _contour(ids: Tensor, thickness: int, axes: range) -> Tensor:
    return _spread(torch.stack([torch.ne(*_neighbours(ids, axis)) for axis in axes]).any(0), thickness, axes)


def _on_the_host(ids: Tensor, dims: int, make: Callable[[Array], Array]) -> Tensor:
    """For each sample, or each of its sections. A GPU is waited for."""
    parts = ids.int().cpu().numpy().reshape(-1, *ids.shape[-dims:])
    return to_device(np.array([make(part) for part in parts], np.float32).reshape(ids.shape), ids.device)
