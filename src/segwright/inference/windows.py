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
    count = math.ceil((length - window) / max(step * window, 1)) + 1
    return [round(i * (length - window) / (count - 1)) for i in range(count)] if count > 1 else [0]


def window_for(shape: Shape, patch: Shape, divisor: Shape) -> Shape:
    """The training patch, stretched along each axis where that saves a second window which would add little."""
    whole = rounded_up(shape, divisor)
    return tuple(n if size < n <= _STRETCH * size else size for n, size in zip(whole, patch, strict=True))


def widest_window(shape: Shape, patch: Shape, divisor: Shape) -> Shape:
    """That any crop of the shape can get."""
    stretched = (int(_STRETCH * size) // step * step for size, step in zip(patch, divisor, strict=True))
    return window_for(tuple(map(min, shape, stretched)), patch, divisor)


def windows(shape: Shape, window: Shape) -> list[Box]:
    """Boxes that cover the shape, the first axis slowest. Round a smaller shape they stick out, the odd voxel after."""
    corners = (starts(n, size) if n >= size else [-((size - n) // 2)] for n, size in zip(shape, window, strict=True))
    return [Box.of(window, corner) for corner in product(*corners)]


def gaussian(size: int) -> Tensor:
    """Weights along one axis that trust a window's centre most."""
    return torch.exp(-((torch.arange(size) - size // 2) ** 2) / (2 * (size / 8) ** 2))


class Blend:
    """Each window's share of each voxel. The weights are a product over the axes, and so is their sum."""

    def __init__(self, shape: Shape, window: Shape, device: torch.device) -> None:
        self._shares: list[dict[int, Tensor]] = []
        for length, size in zip(shape, window, strict=True):
            boxes, total = windows((length,), (size,)), torch.zeros(length)
            parts = [gaussian(size)[box.clipped((length,)).within(box).slices] for box in boxes]
            for box, part in zip(boxes, parts, strict=True):
                total[box.clipped((length,)).slices] += part
            shares = (part / total[box.clipped((length,)).slices] for box, part in zip(boxes, parts, strict=True))
            self._shares.append({box.start[0]: share.to(device) for box, share in zip(boxes, shares, strict=True)})

    def share(self, window: Box, part: Box) -> Tensor:
        """Over a part of the window that lies in the image."""
        result = torch.ones(())
        for shares, corner, start, stop in zip(self._shares, window.start, part.start, part.stop, strict=True):
            along = shares[corner][start - max(corner, 0) : stop - max(corner, 0)]
            result = result[..., None] * along if result.ndim else along
        return result
