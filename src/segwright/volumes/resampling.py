"""Linear resizing between two grids that cover the same extent, one box of the result at a time."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segwright.volumes.box import Array, Box, Shape, bounding_box

_BAND = 96  # rows of the weight matrix used at once: the matrix is banded, so whole it would be mostly zeros


@dataclass(frozen=True)
class Resize:
    """Output index i is centred on input position (i + 0.5) * old / new - 0.5.

    The filter is a triangle. It widens with the ratio when the grid gets coarser, so that nothing aliases.
    """

    old: Shape
    new: Shape

    def source(self, box: Box) -> Box:
        """The input voxels that a box of the output depends on."""
        ranges = [_support(*axis) for axis in zip(self.old, self.new, box.start, box.stop, strict=True)]
        return Box(tuple(low for low, _ in ranges), tuple(high for _, high in ranges))

    def piece(self, values: Tensor, box: Box) -> Tensor:
        """That box of the output, from the channels-first float `values` in `source(box)`."""
        # Shrinking axes go first, which leaves less work for the others.
        for axis in sorted(range(len(self.old)), key=lambda a: self.new[a] / self.old[a]):
            if self.old[axis] != self.new[axis]:
                values = _resize_axis(values, axis + 1, self.old[axis], self.new[axis], box.start[axis], box.stop[axis])
        return values

    def values(self, values: Tensor) -> Tensor:
        return self.piece(values, Box.of(self.new))

    def classes(self, classes: Array) -> Array:
        """Resizes each class's indicator, and the largest wins. Unlike nearest neighbour, this shifts no edge."""
        if self.old == self.new:
            return classes
        result, best = np.zeros(self.new, classes.dtype), np.zeros(self.new, np.float32)
        for index in range(int(classes.max()) + 1):
            mask = classes == index
            if (extent := bounding_box(mask)) is None:
                continue
            box = Resize(self.new, self.old).source(extent).grown(1).clipped(self.new)
            indicator = torch.from_numpy(mask[self.source(box).slices].astype(np.float32, order="C"))
            share = self.piece(indicator[None], box)[0].numpy()
            # An exact tie is common when a grid is halved. Alternating its winner neither grows nor shrinks objects.
            parity = sum(np.ogrid[box.slices]) % 2
            wins = share + np.where(parity, np.float32(1e-4), np.float32(-1e-4)) > best[box.slices]
            wins &= share > 0
            np.copyto(result[box.slices], index, where=wins)
            np.copyto(best[box.slices], share, where=wins)
        return result


def _support(old: int, new: int, start: int, stop: int) -> tuple[int, int]:
    if old == new:
        return start, stop
    ratio = old / new
    reach = max(ratio, 1)
    low, high = (start + 0.5) * ratio - 0.5 - reach, (stop - 0.5) * ratio - 0.5 + reach
    return max(math.floor(low) + 1, 0), min(math.ceil(high), old)


def _resize_axis(values: Tensor, dim: int, old: int, new: int, start: int, stop: int) -> Tensor:
    ratio, origin = old / new, _support(old, new, start, stop)[0]
    before, after = values.shape[:dim], values.shape[dim + 1 :]
    values = values.reshape(math.prod(before), -1, math.prod(after))
    bands = []
    for first in range(start, stop, _BAND):
        last = min(first + _BAND, stop)
        low, high = _support(old, new, first, last)
        centres = (np.arange(first, last) + 0.5) * ratio - 0.5
        taps = np.maximum(1 - np.abs(np.arange(low, high) - centres[:, None]) / max(ratio, 1), 0)
        weights = torch.from_numpy((taps / taps.sum(1, keepdims=True)).astype(np.float32)).to(values)
        band = values[:, low - origin : high - origin]
        bands.append(weights @ band if after else (band[..., 0] @ weights.T)[..., None])
    return (torch.cat(bands, 1) if len(bands) > 1 else bands[0]).reshape(*before, stop - start, *after)
