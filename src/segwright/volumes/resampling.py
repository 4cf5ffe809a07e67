"""Resizing between two grids that cover the same extent, one box of the result at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import repeat
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from segwright.volumes.box import Array, Box, Shape, bounding_box

Filter = Literal["smooth", "linear", "cubic", "nearest"]
"""`smooth` is `linear`, widened when the grid gets coarser so that nothing aliases. `cubic` is the B-spline."""

_SPLINE_POLE = math.sqrt(3) - 2  # a voxel's influence on a cubic spline falls by this factor with each step
_CUBIC_REACH = 14  # the distance in voxels at which that influence is below single precision
_BAND_ROWS = 64  # the weight matrix is applied in bands, since the full matrix would be mostly zeros
_CPU_TILE_VALUES = 2**20  # small enough to stay in the processor's cache between resizing and use
_GPU_TILE_VALUES = 2**26
_FEW_CLASSES = 32  # below this, testing every class index is faster than `np.unique`
_TIE = np.float32(1e-4)  # classes whose fractions differ by less than this are tied


@dataclass(frozen=True)
class AxisFilter:
    """The interpolation of an axis from `old` to `new` voxels. Output i lies at input (i + 0.5) * old / new - 0.5."""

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
    return math.sqrt(3) * (_SPLINE_POLE ** np.abs(knots) * basis).sum(-1)


@dataclass(frozen=True)
class Resize:
    """The resampling from one shape to another that covers the same extent, with a filter for each axis or `smooth`."""

    old: Shape
    new: Shape
    filters: tuple[Filter, ...] = ()

    @cached_property
    def _axes(self) -> list[AxisFilter]:
        default: Filter = "smooth"
        return list(map(AxisFilter, self.old, self.new, self.filters or repeat(default)))

    def source(self, box: Box) -> Box:
        """Return the input box that a box of the output depends on."""
        starts, stops = zip(*map(AxisFilter.support, self._axes, box.start, box.stop), strict=True)
        return Box(starts, stops)

    def piece(self, values: Tensor, box: Box) -> Tensor:
        """Return a box of the output, from the channels-first float `values` in `source(box)`."""
        # Shrinking axes go first, which leaves less work for the others.
        for axis in sorted(range(len(self.old)), key=lambda a: box.shape[a] / values.shape[a + 1]):
            if self.old[axis] != self.new[axis]:
                values = _resize_axis(values, axis + 1, self._axes[axis], box.start[axis], box.stop[axis])
        return values

    def values(self, values: Tensor) -> Tensor:
        """Return a channels-first float tensor, resized whole."""
        whole = Box.of(self.new)
        return self.piece(values[:, *self.source(whole).slices], whole)

    def tiles(
        self, slabs: Iterable[Tensor], region: Box | None = None, select: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[tuple[Box, Tensor]]:
        """Yield the output in small boxes, from consecutive slabs along the input's first axis.

        Neither input nor output is in memory whole. With a `region`, the slabs must cover only `source(region)`.
        `select` maps a box of the input to a mask. Outputs that depend on no voxel of that mask may be left out.
        """
        source = Box.of(self.old) if region is None else self.source(region)
        region = region or Box.of(self.new)
        buffered: list[Tensor] = []
        origin = end = source.start[0]  # the input rows that are in memory
        done = region.start[0]
        for slab in slabs:
            buffered.append(slab)
            end += slab.shape[1]
            line = len(slab) * math.prod(map(max, source.shape[2:], region.shape[2:]))
            values = _CPU_TILE_VALUES if slab.is_cpu else _GPU_TILE_VALUES
            lines = max(int(values / line * min(self.new[0] / self.old[0], 1)), 1)
            rows = max(lines // region.shape[1], min(math.ceil(2 * self.new[0] / self.old[0]), 4))
            step = max(lines // rows, 1)
            while done < region.stop[0]:
                layer = region.along(0, done, min(done + rows, region.stop[0]))
                low, high = self._axes[0].support(done, layer.stop[0])
                while buffered and origin + buffered[0].shape[1] <= low:
                    origin += buffered.pop(0).shape[1]
                if high > end:
                    break
                for start in range(region.start[1], region.stop[1], step):
                    tile = layer.along(1, start, min(start + step, region.stop[1]))
                    needed = self.source(tile).within(source.along(0, 0, end))
                    inputs = _crop_slabs(buffered, origin, needed)
                    part = self._find_reached(select(inputs), tile) if select else tile
                    if part:
                        yield part, self.piece(inputs[:, *self.source(part).within(self.source(tile)).slices], part)
                done = layer.stop[0]

    def _find_reached(self, mask: Tensor, box: Box) -> Box | None:
        """Return the part of an output box that may depend on the nonzero voxels of a mask of `source(box)`."""
        extent = bounding_box(mask.cpu().numpy())
        if extent is None:
            return None
        part = self._reach(extent.moved(self.source(box).start)) & box
        return None if 0 in part.shape else part

    def _reach(self, box: Box) -> Box:
        """Return a box of the output outside which nothing depends on a box of the input, by any filter but `cubic`."""
        return Resize(self.new, self.old).source(box).grown(1).clipped(self.new)

    def resample(self, array: Array, interpolation: str) -> Array:
        """Return an array without a channel axis, resized as `classes`, by the `nearest` voxel, or else linearly."""
        if interpolation == "linear":
            return self.values(torch.from_numpy(array[None].astype(np.float32)))[0].numpy()
        return self.nearest(array) if interpolation == "nearest" else self.classes(array)

    def nearest(self, ids: Array) -> Array:
        """Return an instance mask resized by nearest neighbour, since objects are too many to resize one by one."""
        steps = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(self.old, self.new, strict=True))
        return ids if self.old == self.new else ids[np.ix_(*steps)]

    def classes(self, classes: Array) -> Array:
        """Return a class mask resized by each class's indicator. Unlike nearest neighbour, this shifts no edge."""
        if self.old == self.new:
            return classes
        result = np.zeros(self.new, classes.dtype)
        best = np.zeros(self.new, np.float32)
        highest = int(classes.max())
        candidates = range(highest + 1) if highest < _FEW_CLASSES else np.unique(classes).tolist()
        for index in candidates:
            mask = classes == index
            extent = bounding_box(mask)
            if extent is None:
                continue
            box = self._reach(extent)
            indicator = torch.from_numpy(mask[self.source(box).slices].astype(np.float32, order="C"))
            fraction = self.piece(indicator[None], box)[0].numpy()
            wins = np.where(self._wins_ties(mask, box), fraction + _TIE, fraction - _TIE) > best[box.slices]
            wins &= fraction > 0
            np.copyto(result[box.slices], index, where=wins)
            np.copyto(best[box.slices], fraction, where=wins)
        return result

    def _wins_ties(self, mask: Array, box: Box) -> Array:
        """Return where the mask's class wins an exact tie, which is common when a grid is halved."""
        if not self.filters:  # alternating the winner neither grows nor shrinks objects
            return reduce(np.logical_xor, (steps % 2 for steps in np.ogrid[box.slices]))
        steps = zip(np.ogrid[box.slices], self.old, self.new, strict=True)
        return mask[tuple(((i + 0.5) * old / new).astype(int) for i, old, new in steps)]  # the nearest voxel's class


def _crop_slabs(slabs: Iterable[Tensor], origin: int, box: Box) -> Tensor:
    """Return a box of consecutive slabs, of which the first starts at `origin`."""
    parts = []
    for slab in slabs:
        if origin < box.stop[0] and origin + slab.shape[1] > box.start[0]:
            parts.append(slab[:, max(box.start[0] - origin, 0) : box.stop[0] - origin, *box.slices[1:]])
        origin += slab.shape[1]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _resize_axis(values: Tensor, dim: int, axis: AxisFilter, start: int, stop: int) -> Tensor:
    origin = axis.support(start, stop)[0]
    before = values.shape[:dim]
    after = values.shape[dim + 1 :]
    values = values.reshape(math.prod(before), -1, math.prod(after))
    result = values.new_empty(len(values), stop - start, values.shape[2])
    for first in range(start, stop, _BAND_ROWS):
        last = min(first + _BAND_ROWS, stop)
        low, high = axis.support(first, last)
        taps = torch.from_numpy(compute_weights(axis, first, last)).to(values)
        band = values[:, low - origin : high - origin]
        target = result[:, first - start : last - start]
        if after:
            torch.bmm(taps.expand(len(band), -1, -1), band, out=target)
        else:
            torch.mm(band[..., 0], taps.T, out=target[..., 0])
    return result.view(*before, stop - start, *after)
