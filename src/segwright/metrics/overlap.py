"""Overlap between two boolean masks."""

from dataclasses import dataclass

import numpy as np

from segwright.volumes.box import Array


@dataclass(frozen=True)
class Overlap:
    """Voxel counts. Scores are None where both masks are empty."""

    shared: int
    predicted: int
    truth: int

    @staticmethod
    def of(predicted: Array, truth: Array) -> "Overlap":
        return Overlap(*(int(np.count_nonzero(mask)) for mask in (predicted & truth, predicted, truth)))

    @property
    def dice(self) -> float | None:
        return 2 * self.shared / (self.predicted + self.truth) if self.predicted or self.truth else None

    @property
    def iou(self) -> float | None:
        return self.shared / (self.predicted + self.truth - self.shared) if self.predicted or self.truth else None
