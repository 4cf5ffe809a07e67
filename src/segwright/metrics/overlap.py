"""Overlap between two boolean masks."""

import numpy as np

from segwright.volumes.box import Array


class Overlap:
    """The voxel counts of a predicted and a true mask. Dice and IoU are None where both masks are empty."""

    def __init__(self, predicted: Array, truth: Array) -> None:
        self.predicted = int(np.count_nonzero(predicted))
        self.truth = int(np.count_nonzero(truth))
        shared = int(np.count_nonzero(predicted & truth))
        total = self.predicted + self.truth
        self.dice = 2 * shared / total if total else None
        self.iou = shared / (total - shared) if total else None
