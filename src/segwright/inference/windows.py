"""Where windows go, and how they are weighted."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from segwright.planning.topology import round_up_shape
from segwright.volumes.box import Box, Shape

Blending = Literal["gaussian", "narrow", "bump", "constant"]
_STEP = 0.5
_STRETCH = 1.35
_WIDENING, _WIDE_STEP = 2.0, 0.75
_MOST_WIDE_VOXELS = 2**19
_FLOORS = {"narrow": 1e-4, "bump": 1e-4}


def starts(length: int, window: int, step: float = _STEP) -> list[int]:
    """Evenly spread from end to end, at most `step` of a window apart."""
    count = math.ceil((length - window) / max(step * window, 1)) + 1
    return [round(i * (length - window) / (count - 1)) for i in range(count)] if count > 1 else [0]


def corners(shape: Shape, window: Shape, stride: Shape | None = None, part: Box | None = None) -> list[list[int]]:
    """On each axis, where the windows start that touch the part.

    Round a smaller shape they stick out, the odd voxel after. With a stride, the last window ends with the shape.
    """
    part, found = part or Box.of(shape), []
    for axis, (length, size) in enumerate(zip(shape, window, strict=True)):
        if length < size:
            each = [-((size - length) // 2)]
        else:
            each = [*range(0, length - size, stride[axis]), length - size] if stride else starts(length, size)
        found.append([start for start in each if part.start[axis] - size < start < part.stop[axis]])
    return found


def window_for(shape: Shape, patch: Shape, divisor: Shape) -> Shape:
    """The training patch, stretched along each axis where that saves a second window which would add little."""
    whole = round_up_shape(shape, divisor)
    return tuple(n if size < n <= _STRETCH * size else size for n, size in zip(whole, patch, strict=True))


def widest_wide_window(patch: Shape, divisor: Shape) -> Shape:
    """Return twice the patch along each axis, or less where that would take much memory."""
    factor = min(_WIDENING, (_MOST_WIDE_VOXELS / math.prod(patch)) ** (1 / len(patch)))
    return tuple(max(int(factor * size) // step * step, size) for size, step in zip(patch, divisor, strict=True))


def wide_windows(shape: Shape, patch: Shape, divisor: Shape) -> tuple[Shape, Shape]:
    """Return the size and the stride of the fewest wide windows that cover the shape, and overlap by a quarter.

    A patch is mostly border, so half of it has to be predicted again. A wide window repeats only its rim.
    """
    window = []
    stride = []
    for length, size, widest, step in zip(shape, patch, widest_wide_window(patch, divisor), divisor, strict=True):
        spread = _WIDE_STEP if widest > _STRETCH * size else _STEP
        count = len(starts(length, widest, spread))
        needed = length / (1 + spread * (count - 1))
        window.append(max(math.ceil(needed / step) * step, size))
        stride.append(math.ceil((length - window[-1]) / (count - 1) if count > 1 else spread * window[-1]))
    return tuple(window), tuple(stride)


def widest_window(shape: Shape, patch: Shape, divisor: Shape) -> Shape:
    """That any crop of the shape can get."""
    stretched = (int(_STRETCH * size) // step * step for size, step in zip(patch, divisor, strict=True))
    return window_for(tuple(map(min, shape, stretched)), patch, divisor)


def windows(shape: Shape, window: Shape, stride: Shape | None = None, part: Box | None = None) -> list[Box]:
    """The first axis slowest."""
    return [Box.of(window, corner) for corner in product(*corners(shape, window, stride, part))]


def profile(size: int, kind: Blending = "gaussian") -> Tensor:
    """Along one axis. A window's weights are the product over its axes, plus a floor for `narrow` and `bump`."""
    index = torch.arange(size)
    if kind == "gaussian":
        return torch.exp(-((index - size // 2) ** 2) / (2 * (size / 8) ** 2))
    if kind == "constant" or size == 1:
        return torch.ones(size)
    if kind == "narrow":
        return torch.exp(-((2 * index / (size - 1) - 1) ** 2) / (2 * 0.2**2))
    height = -(((index + 1) / (size + 1) * (size - index) / (size + 1)) ** -1.5)
    return torch.exp(height - height.max())


class Blend:
    """Each window's share of each voxel of a part. The windows form a grid, so their sum is a product over the axes."""

    def __init__(
        self, part: Box, window: Shape, corners: Sequence[Sequence[int]], kind: Blending, device: torch.device
    ) -> None:
        self._part, self._floor = part, _FLOORS.get(kind, 0)
        self._profiles = [profile(size, kind).to(device) for size in window]
        self._totals = [self._summed(axis, weights, corners[axis]) for axis, weights in enumerate(self._profiles)]
        self._counts = [self._summed(axis, torch.ones_like(w), corners[axis]) for axis, w in enumerate(self._profiles)]

    def share(self, window: Box, piece: Box) -> Tensor:
        """Over a piece of the window that lies in the part."""
        own, totals = _cut(self._profiles, piece.within(window)), _cut(self._totals, piece.within(self._part))
        if not self._floor:  # axis by axis, which no precision is too low for
            return _outer(list(map(torch.div, own, totals)))
        counts = _cut(self._counts, piece.within(self._part))
        return (_outer(own) + self._floor) / (_outer(totals) + self._floor * _outer(counts))

    def _summed(self, axis: int, weights: Tensor, corners: Sequence[int]) -> Tensor:
        line, total = (
            Box.of(self._part.shape[axis : axis + 1], self._part.start[axis : axis + 1]),
            weights.new_zeros(self._part.shape[axis]),
        )
        for box in (Box.of((len(weights),), (corner,)) for corner in corners):
            total[(box & line).within(line).slices] += weights[(box & line).within(box).slices]
        return total


def _cut(lines: Sequence[Tensor], box: Box) -> list[Tensor]:
    return [line[span] for line, span in zip(lines, box.slices, strict=True)]


def _outer(lines: Sequence[Tensor]) -> Tensor:
    return reduce(lambda result, line: result[..., None] * line, lines)
