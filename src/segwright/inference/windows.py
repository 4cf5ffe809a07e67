"""Where windows go, and how they are weighted."""

import math
from itertools import product

import torch
from torch import Tensor

from segwright.planning.topology import rounded_up
from segwright.volumes.box import Box, Shape

_STEP = 0.5
_STRETCH = 1.35


def starts(length: int, window: int, step: float = _STEP) -> list[int]:
    """Evenly spread from end to end, at most `step` of a window apart."""
    count = math.ceil((length - window) / (step * window)) + 1
    return [round(i * (length - window) / (count - 1)) for i in range(count)] if count > 1 else [0]


def window_for(shape: Shape, patch: Shape, divisor: Shape) -> Shape:
    """The training patch, stretched along each axis where that saves a second window which would add little."""
    whole = rounded_up(shape, divisor)
    return tuple(n if size < n <= _STRETCH * size else size for n, size in zip(whole, patch, strict=True))


def windows(shape: Shape, window: Shape) -> list[Box]:
    """Boxes that cover the shape. Where it is smaller than the window they stick out, the odd voxel after it."""
    corners = (starts(n, size) if n >= size else [-((size - n) // 2)] for n, size in zip(shape, window, strict=True))
    return [Box.of(window, corner) for corner in product(*corners)]


def gaussian(window: Shape) -> Tensor:
    """Weights that trust a window's centre most. In single precision, no corner rounds to 0."""
    weights = torch.ones(())
    for size in window:
        weights = weights[..., None] * torch.exp(-((torch.arange(size) - size // 2) ** 2) / (2 * (size / 8) ** 2))
    return weights
