"""A sliding window that leaves out the windows that no wanted voxel depends on."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

from segwright.inference.sliding_window import Pass, SlidingWindow
from segwright.volumes.box import Box


@dataclass(frozen=True, kw_only=True)
class SparseWindows(SlidingWindow):
    """Its scores are those of all the windows wherever a voxel is wanted. Each row of its region must have one."""

    is_wanted: Callable[[Box], object]
    """Whether a box has a wanted voxel."""

    @staticmethod
    def of(windows: SlidingWindow, is_wanted: Callable[[Box], object]) -> "SparseWindows":
        settings = {field.name: getattr(windows, field.name) for field in fields(windows)}
        return SparseWindows(**settings, is_wanted=is_wanted)

    @cached_property
    def rounds(self) -> list[list[Pass]]:
        kept = ([each for each in passes if self.is_wanted(each[0] & self.region)] for passes in super().rounds)
        return list(filter(None, kept))
