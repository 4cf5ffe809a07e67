"""Choose an image's windows and mirroring from FLOP counts. Timings are not used, so masks are reproducible."""

import math
from dataclasses import dataclass

import torch

from segwright.networks.architecture import round_up_shape
from segwright.planning.plan import DataProfile, Plan
from segwright.volumes.box import Box, Shape

_MAX_AUTO_TTA_FLOPS = {"cpu": 3e11, "mps": 3e12, "cuda": 3e14}  # a second or two on a laptop; seconds on a GPU
_MAX_NARROW_WINDOWS = 64  # up to this many patch-sized windows are cheap, and slightly more accurate
_MAX_STRETCH = 1.35
_MAX_WIDENING = 2.0
_STEP = 0.5
_WIDE_STEP = 0.75
_MAX_WIDE_VOXELS = 2**19


@dataclass(frozen=True)
class WindowPlan:
    """How an image is covered with windows."""

    window: Shape
    mirror_axes: tuple[int, ...] = ()
    stride: Shape | None = None
    """None if the windows overlap by half."""
    flops: float = 0
    """The cost of one network on the whole image."""
    drafted_window: Shape | None = None
    """If a draft may stand in for windows, the size of those windows, which overlap by half."""
    tile_mirror_axes: tuple[int, ...] = ()
    """The axes along which a whole draft may be mirrored: the windows' axes, and at least one that training had."""


def window_starts(length: int, window: int, step: float = _STEP) -> list[int]:
    """Return where windows start on one axis: evenly spread from end to end, at most `step` of a window apart."""
    count = math.ceil((length - window) / max(step * window, 1)) + 1
    return [round(i * (length - window) / (count - 1)) for i in range(count)] if count > 1 else [0]


def window_corners(
    shape: Shape, window: Shape, stride: Shape | None = None, region: Box | None = None
) -> list[list[int]]:
    """Return, for each axis, the starts of the windows that touch the region.

    A window sticks out on both sides of a smaller image. With a stride, the last window ends with the image.
    """
    region = region or Box.of(shape)
    corners = []
    for axis, (length, size) in enumerate(zip(shape, window, strict=True)):
        if length < size:
            starts = [-((size - length) // 2)]
        elif stride:
            starts = [*range(0, length - size, stride[axis]), length - size]
        else:
            starts = window_starts(length, size)
        corners.append([start for start in starts if region.start[axis] - size < start < region.stop[axis]])
    return corners


def plan_windows(shape: Shape, plan: Plan, data: DataProfile, tta: str, device: torch.device) -> WindowPlan:
    """Return the windows for that shape on the network's grid. `auto` mirrors as many axes as is fast, x first."""
    architecture = plan.architecture(data)
    is_fixed = architecture.has_fixed_window or tta.isdecimal()
    window = plan.patch if is_fixed else stretch_patch(shape, plan.patch, architecture.divisor)
    stride = None
    flops = _count_windows(shape, window) * architecture.cost(window).flops
    trained_axes = tuple(sorted(plan.augmentation.mirror_axes))
    axes = () if tta == "none" else trained_axes
    while tta == "auto" and axes and flops * 2 ** len(axes) > _MAX_AUTO_TTA_FLOPS[device.type]:
        axes = axes[1:]
    drafted_window = window if plan.wide_windows and not is_fixed and tta == "auto" else None
    if not is_fixed and _uses_wide_windows(shape, plan):  # after mirroring is chosen, or it would use up the saving
        window, stride = plan_wide_windows(shape, plan.patch, architecture.divisor)
        flops = _count_windows(shape, window, stride) * architecture.cost(window).flops
    return WindowPlan(window, axes, stride, flops * 2 ** len(axes), drafted_window, axes or trained_axes[-1:])


def largest_window(shape: Shape, plan: Plan, divisor: Shape) -> Shape:
    """Return the largest window that an image of that shape can get, once it is cropped."""
    limits = [int(_MAX_STRETCH * size) // step * step for size, step in zip(plan.patch, divisor, strict=True)]
    window = stretch_patch(tuple(map(min, shape, limits)) if plan.crop else shape, plan.patch, divisor)
    if _uses_wide_windows(shape, plan):
        return tuple(map(max, window, _widest_window(plan.patch, divisor)))
    return window


def stretch_patch(shape: Shape, patch: Shape, divisor: Shape) -> Shape:
    """Return the training patch, stretched along each axis where that avoids a second, mostly overlapping window."""
    whole = round_up_shape(shape, divisor)
    return tuple(n if size < n <= _MAX_STRETCH * size else size for n, size in zip(whole, patch, strict=True))


def plan_wide_windows(shape: Shape, patch: Shape, divisor: Shape) -> tuple[Shape, Shape]:
    """Return the size and the stride of the fewest wide windows that cover the shape, and overlap by a quarter.

    A patch is mostly border, so half of it has to be predicted again. A wide window repeats only its rim.
    """
    window = []
    stride = []
    for length, size, widest, step in zip(shape, patch, _widest_window(patch, divisor), divisor, strict=True):
        spread = _WIDE_STEP if widest > _MAX_STRETCH * size else _STEP
        count = len(window_starts(length, widest, spread))
        needed = length / (1 + spread * (count - 1))
        window.append(max(math.ceil(needed / step) * step, size))
        stride.append(math.ceil((length - window[-1]) / (count - 1) if count > 1 else spread * window[-1]))
    return tuple(window), tuple(stride)


def _widest_window(patch: Shape, divisor: Shape) -> Shape:
    factor = min(_MAX_WIDENING, (_MAX_WIDE_VOXELS / math.prod(patch)) ** (1 / len(patch)))
    return tuple(max(int(factor * size) // step * step, size) for size, step in zip(patch, divisor, strict=True))


def _uses_wide_windows(shape: Shape, plan: Plan) -> bool:
    return plan.wide_windows and _count_windows(shape, plan.patch) > _MAX_NARROW_WINDOWS


def _count_windows(shape: Shape, window: Shape, stride: Shape | None = None) -> int:
    return math.prod(map(len, window_corners(shape, window, stride)))
