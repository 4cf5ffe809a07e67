"""How large the training labels' structures are, and so how much larger or smaller those in a mask look."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median

import numpy as np

from segwright.config import Config
from segwright.data.labels.smoothing import measure_chords
from segwright.data.labels.values import map_values, unique_values
from segwright.volumes.box import Array
from segwright.volumes.ids import count_voxels

Chords = Mapping[int, Array]
"""Each class's mean run length along each axis, by its label value, in the data's unit."""
_MIN_UNUSUAL_RATIO = 1.35
_STANDARD_ERRORS = 3


class TypicalSize(Config):
    """The natural logarithm of each class's median thickness, and its standard deviation between cases."""

    thickness: dict[int, float]
    spread: float

    @staticmethod
    def fit(cases: Sequence[Chords]) -> "TypicalSize | None":
        """Return the typical size in the training cases, or None if they have no labels."""
        by_class = defaultdict(list)
        for case in cases:
            for value, chords in case.items():
                by_class[value].append(float(np.log(chords).mean()))
        if not by_class:
            return None
        typical = TypicalSize(thickness={value: median(sizes) for value, sizes in by_class.items()}, spread=0)
        spread = np.log(list(filter(None, map(typical.compare, cases)))).std()
        return typical.model_copy(update={"spread": float(spread)})

    def compare(self, case: Chords) -> float | None:
        """Return how many times as thick a case's classes are as is typical, or None if it has none."""
        excess = [np.log(case[value]).mean() - size for value, size in self.thickness.items() if value in case]
        return math.exp(fmean(excess)) if excess else None

    def is_unusual(self, ratio: float, cases: int) -> bool:
        """Return whether the median ratio of so many cases lies beyond what chance explains."""
        return abs(math.log(ratio)) > max(math.log(_MIN_UNUSUAL_RATIO), _STANDARD_ERRORS * self.spread / cases**0.5)


def measure_classes(mask: Array, spacing: Sequence[float]) -> Chords:
    """Return the chords of each value in a mask."""
    values = unique_values(mask)
    indices = map_values(mask, {value: index for index, value in enumerate(values)})
    return dict(zip(values, measure_chords(indices, count_voxels(indices)) * spacing, strict=True))
