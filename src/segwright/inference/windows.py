"""Where sliding windows lie, and how they are weighted."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from segwright.volumes.box import Box, Shape

Blending = Literal["gaussian", "narrow", "bump", "constant"]
HALF_OVERLAP = 0.5
_FLOORS = {"narrow": 1e-4, "bump": 1e-4}


def window_starts(length: int, window: int, step: float = HALF_OVERLAP) -> list[int]:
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


def weight_profile(size: int, kind: Blending = "gaussian") -> Tensor:
    """Return a window's weights along one axis. Its weights in space are their product, plus any floor."""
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
    """The weights of overlapping windows, normalised to add up to 1 at each voxel of a region.

    The windows form a grid, so the sum of their weights is a product over the axes, and is never held whole.
    """

    def __init__(
        self, region: Box, window: Shape, corners: Sequence[Sequence[int]], kind: Blending, device: torch.device
    ) -> None:
        self._region = region
        self._corners = corners
        self._floor = _FLOORS.get(kind, 0)
        self._profiles = [weight_profile(size, kind).to(device) for size in window]
        self._totals = [self._sum_along(axis, profile) for axis, profile in enumerate(self._profiles)]
        self._counts = [self._sum_along(axis, torch.ones_like(profile)) for axis, profile in enumerate(self._profiles)]

    def weights(self, window: Box, piece: Box) -> Tensor:
        """Return the window's weights over a piece of it that lies in the region."""
        profiles = _slice_axes(self._profiles, piece.within(window))
        totals = _slice_axes(self._totals, piece.within(self._region))
        if not self._floor:  # dividing axis by axis cannot underflow
            return _outer(list(map(torch.div, profiles, totals)))
        counts = _slice_axes(self._counts, piece.within(self._region))
        return (_outer(profiles) + self._floor) / (_outer(totals) + self._floor * _outer(counts))

    def _sum_along(self, axis: int, profile: Tensor) -> Tensor:
        line = Box((self._region.start[axis],), (self._region.stop[axis],))
        total = profile.new_zeros(line.shape)
        for corner in self._corners[axis]:
            window = Box.of((len(profile),), (corner,))
            total[(window & line).within(line).slices] += profile[(window & line).within(window).slices]
        return total


def _slice_axes(lines: Sequence[Tensor], box: Box) -> list[Tensor]:
    return [line[span] for line, span in zip(lines, box.slices, strict=True)]


def _outer(lines: Sequence[Tensor]) -> Tensor:
    return reduce(lambda result, line: result[..., None] * line, lines)
