"""Boxes of voxels."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """The voxels from `start` up to, but not including, `stop`."""

    start: Shape
    stop: Shape

    @staticmethod
    def of(shape: Shape, at: Shape | None = None) -> "Box":
        """Return the box of that shape whose first corner is `at`, by default the origin."""
        start = at or (0,) * len(shape)
        return Box(start, tuple(a + n for a, n in zip(start, shape, strict=True)))

    @staticmethod
    def from_key(key: tuple[slice, ...], shape: Shape) -> "Box":
        """Return the box that slices without a step select in an array of that shape."""
        starts, stops, _ = zip(*map(slice.indices, key, shape), strict=True)
        return Box(starts, stops)

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def clipped(self, shape: Shape) -> "Box":
        """Return the part of the box that lies in an array of that shape. It may be empty."""
        start = tuple(min(max(i, 0), n) for i, n in zip(self.start, shape, strict=True))
        stop = tuple(min(max(i, 0), n) for i, n in zip(self.stop, shape, strict=True))
        return Box(start, stop)

    def grown(self, margin: int | Shape) -> "Box":
        """Return the box with a margin on every side."""
        margins = (margin,) * len(self.start) if isinstance(margin, int) else margin
        return Box(tuple(map(operator.sub, self.start, margins)), tuple(map(operator.add, self.stop, margins)))

    def moved(self, by: Shape) -> "Box":
        """Return the box shifted by an offset in voxels."""
        return Box.of(self.shape, tuple(map(operator.add, self.start, by)))

    def __and__(self, other: "Box") -> "Box":
        """Return the intersection, which may be empty."""
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def within(self, outer: "Box") -> "Box":
        """Return the box in coordinates that start at the corner of `outer`."""
        return Box.of(self.shape, tuple(map(operator.sub, self.start, outer.start)))

    def along(self, axis: int, start: int, stop: int) -> "Box":
        """Return the box with its range on one axis replaced."""
        after = axis + 1
        return Box((*self.start[:axis], start, *self.start[after:]), (*self.stop[:axis], stop, *self.stop[after:]))


def bounding_box(mask: Array) -> Box | None:
    """Return the smallest box that contains all true voxels, or None if there are none."""
    box = Box.of(mask.shape)
    for axis in range(mask.ndim):
        others = tuple(a for a in range(mask.ndim) if a != axis)
        hits = np.flatnonzero(mask[box.slices].any(others))
        if not len(hits):
            return None
        box = box.along(axis, int(hits[0]), int(hits[-1]) + 1)
    return box
