"""How an image is covered, whether it is mirrored, and what that costs. No timing enters, so masks are repeatable."""

import math
from dataclasses import dataclass

import torch

from segwright.inference.windows import corners, wide_windows, widest_wide_window, widest_window, window_for
from segwright.networks.cost import DECODERS, cost_of, with_transformer
from segwright.planning.plan import DataProfile, Plan
from segwright.volumes.box import Shape

_QUICK_FLOPS = {"cpu": 3e11, "cuda": 3e14}  # a second or two on a laptop; seconds on a GPU
_MANY_WINDOWS = 64  # fewer cost little, and their average gains a little


@dataclass(frozen=True)
class Effort:
    window: Shape
    mirror_axes: tuple[int, ...]
    flops: float
    stride: Shape | None = None
    """None where the windows overlap by half."""


def effort(shape: Shape, plan: Plan, data: DataProfile, tta: str, device: torch.device) -> Effort:
    """For an image of that shape on the network's grid. `auto` mirrors as many axes as stay quick, x first."""
    is_fixed = plan.custom.network or plan.transformer.enabled or tta.isdecimal()
    window = plan.patch if is_fixed else window_for(shape, plan.patch, plan.network.divisor)
    flops = _count(shape, window) * _flops(window, plan, data)
    axes = () if tta == "none" else tuple(sorted(plan.augmentation.mirror_axes))
    while tta == "auto" and axes and flops * 2 ** len(axes) > _QUICK_FLOPS[device.type]:
        axes = axes[1:]
    stride = None
    if not is_fixed and _is_widened(shape, plan):  # after the mirroring is chosen, so that the saving stays one
        window, stride = wide_windows(shape, plan.patch, plan.network.divisor)
        flops = _count(shape, window, stride) * _flops(window, plan, data)
    return Effort(window, axes, flops * 2 ** len(axes), stride)


def largest_window(shape: Shape, plan: Plan) -> Shape:
    """Return the largest window that an image of that shape can get, once it is cropped."""
    divisor = plan.network.divisor
    usual = (widest_window if plan.crop else window_for)(shape, plan.patch, divisor)
    return tuple(map(max, usual, widest_wide_window(plan.patch, divisor))) if _is_widened(shape, plan) else usual


def _is_widened(shape: Shape, plan: Plan) -> bool:
    return plan.wide_windows and _count(shape, plan.patch) > _MANY_WINDOWS


def _count(shape: Shape, window: Shape, stride: Shape | None = None) -> int:
    return math.prod(map(len, corners(shape, window, stride)))


def _flops(window: Shape, plan: Plan, data: DataProfile) -> float:
    cost = cost_of(plan.network, len(data.channels), plan.outputs(data), window, DECODERS.get(plan.task, 1))
    if plan.transformer.enabled:
        cost = with_transformer(cost, plan.transformer, plan.network, window)
    return plan.structure.cost * cost.flops
