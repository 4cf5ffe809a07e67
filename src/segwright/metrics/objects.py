"""How well predicted objects agree with true ones. Every score follows from one sparse table of their overlaps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from segwright.volumes.box import Array

THRESHOLDS = tuple(np.arange(10, 20) / 20)
"""Of IoU, from 0.5 to 0.95."""

_RECALLS = np.arange(101) / 100


@dataclass(frozen=True)
class Contingency:
    """A row for each true and predicted object that share voxels. Objects are numbered from 1, and 0 is none."""

    true: Array
    predicted: Array
    voxels: Array
    true_ids: Array
    predicted_ids: Array

    @staticmethod
    def of(truth: Array, predicted: Array) -> "Contingency":
        """Voxels whose true id is negative are left out."""
        ours, theirs = predicted.ravel(), truth.ravel()
        starts = np.flatnonzero(np.concatenate([[True], (ours[1:] != ours[:-1]) | (theirs[1:] != theirs[:-1])]))
        counted = theirs[starts] >= 0
        lengths, starts = np.diff(starts, append=len(ours))[counted], starts[counted]
        (true_ids, rows), (predicted_ids, columns) = (
            np.unique(np.insert(ids[starts], 0, 0), return_inverse=True) for ids in (theirs, ours)
        )
        pairs, places = np.unique(rows[1:].astype(np.int64) * len(predicted_ids) + columns[1:], return_inverse=True)
        voxels = np.bincount(places, lengths, len(pairs))
        return Contingency(*np.divmod(pairs, len(predicted_ids)), voxels, true_ids, predicted_ids)

    @property
    def counts(self) -> tuple[int, int]:
        """Of the true objects, and of the predicted."""
        return len(self.true_ids) - 1, len(self.predicted_ids) - 1

    @cached_property
    def true_sizes(self) -> Array:
        return np.bincount(self.true, self.voxels, len(self.true_ids))

    @cached_property
    def predicted_sizes(self) -> Array:
        return np.bincount(self.predicted, self.voxels, len(self.predicted_ids))

    @cached_property
    def iou(self) -> Array:
        union = self.true_sizes[self.true] + self.predicted_sizes[self.predicted] - self.voxels
        return self.voxels / union * ((self.true > 0) & (self.predicted > 0))

    def matches(self, threshold: float) -> int:
        """One to one, for a threshold of 0.5 or more. There, only an object cut into exact halves has two partners."""
        hits = self.iou >= threshold
        rows, columns = len(np.unique(self.true[hits])), len(np.unique(self.predicted[hits]))
        return rows + columns - int(hits.sum())

    def accuracy(self, threshold: float) -> float | None:
        """TP / (TP + FP + FN). None if neither has an object."""
        matched = self.matches(threshold)
        return matched / (sum(self.counts) - matched) if sum(self.counts) else None

    def average_precision(self, threshold: float = 0.75) -> float | None:
        """By COCO's rule. Masks carry no confidence, so a larger object counts as a surer one."""
        if not self.counts[0]:
            return 0.0 if self.counts[1] else None
        is_hit = np.isin(np.arange(len(self.predicted_ids)), self.predicted[self.iou >= threshold])[1:]
        found = is_hit[np.argsort(-self.predicted_sizes[1:], kind="stable")].cumsum()
        best = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
        return float(np.append(best, 0)[np.searchsorted(found / self.counts[0], _RECALLS)].mean())

    def adapted_rand_error(self) -> float | None:
        """Over the voxels of true objects. Those predicted as 0 belong to no object, and only lower the recall."""
        if not self.counts[0]:
            return None
        both = (self.true > 0) & (self.predicted > 0)
        columns = np.bincount(self.predicted[both], self.voxels[both])
        return float(1 - 2 * (self.voxels[both] ** 2).sum() / ((columns**2).sum() + (self.true_sizes[1:] ** 2).sum()))

    def variation_of_information(self) -> tuple[float, float] | tuple[None, None]:
        """Split and merge, in bits, over the voxels of true objects. What is predicted as 0 counts as one object."""
        if not self.counts[0]:
            return None, None
        true, predicted, voxels = (column[self.true > 0] for column in (self.true, self.predicted, self.voxels))
        split, merge = (
            float((voxels * np.log2(np.bincount(given, voxels)[given] / voxels)).sum() / voxels.sum())
            for given in (true, predicted)
        )
        return split, merge

    def partners(self) -> Array:
        """For each of `predicted_ids`, the true id that it stands for, or one that no true object has."""
        result = np.arange(len(self.predicted_ids)) + int(self.true_ids[-1])
        result[0], rows, columns = 0, set(), set()
        for row in np.argsort(-self.iou)[: np.count_nonzero(self.iou)]:
            if self.true[row] not in rows and self.predicted[row] not in columns:
                result[self.predicted[row]] = self.true_ids[self.true[row]]
                rows.add(self.true[row])
                columns.add(self.predicted[row])
        return result
