"""The weights that resize one axis. Output index i is centred on input position (i + 0.5) * old / new - 0.5."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from segwright.volumes.box import Array

Filter = Literal["smooth", "linear", "cubic", "nearest"]
"""`smooth` is `linear`, widened when the grid gets coarser so that nothing aliases. `cubic` is the B-spline."""

_POLE = math.sqrt(3) - 2  # a voxel's pull on a cubic spline falls by this factor with each step
_CUBIC_REACH = 14  # where it has fallen below single precision


@dataclass(frozen=True)
class AxisFilter:
    """The interpolation that takes one axis from `old` to `new` voxels."""

    old: int
    new: int
    name: Filter

    def support(self, start: int, stop: int) -> tuple[int, int]:
        """Return the input range that a range of the output depends on."""
        if self.old == self.new:
            return start, stop
        low, high = self.unclipped_support(start, stop)
        return max(low, 0), min(high, self.old)

    def unclipped_support(self, start: int, stop: int) -> tuple[int, int]:
        """Return the input range that a range of the output depends on, even past the input's edges."""
        ratio = self.old / self.new
        reach = {"smooth": max(ratio, 1), "cubic": _CUBIC_REACH}.get(self.name, 1)
        return math.floor((start + 0.5) * ratio - 0.5 - reach) + 1, math.ceil((stop - 0.5) * ratio - 0.5 + reach)


@lru_cache(1024)
def compute_weights(axis: AxisFilter, start: int, stop: int) -> Array:
    """Return the weights of an output range, of shape (range, its support). They are cached: do not change them."""
    ratio = axis.old / axis.new
    low, high = axis.support(start, stop)
    centres = ((np.arange(start, stop) + 0.5) * ratio - 0.5)[:, None]
    if axis.name == "nearest":
        taps = (np.arange(low, high) == np.floor(centres + 0.5).clip(0, axis.old - 1)).astype(float)
    elif axis.name == "cubic":
        positions = np.arange(*axis.unclipped_support(start, stop))
        taps = np.zeros((stop - start, high - low))
        np.add.at(taps.T, positions.clip(low, high - 1) - low, _spline(centres - positions).T)  # edges repeat
    else:
        width = max(ratio, 1) if axis.name == "smooth" else 1
        taps = np.maximum(1 - np.abs(np.arange(low, high) - centres) / width, 0)
    return (taps / taps.sum(1, keepdims=True)).astype(np.float32)


def _spline(offsets: Array) -> Array:
    """Evaluate the cubic spline that is 1 at 0, and 0 at every other whole number."""
    knots = np.floor(offsets)[..., None] + np.arange(-1, 3)
    gaps = np.abs(offsets[..., None] - knots)
    basis = (np.maximum(2 - gaps, 0) ** 3 - 4 * np.maximum(1 - gaps, 0) ** 3) / 6
    return math.sqrt(3) * (_POLE ** np.abs(knots) * basis).sum(-1)
