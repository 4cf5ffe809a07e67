"""Score predicted objects against the ground truth. Every score is computed from one sparse table of their overlaps."""

import numpy as np

from segwright.volumes.box import Array

THRESHOLDS = tuple(np.arange(10, 20) / 20)
"""The IoU thresholds at which objects and boxes are matched, from 0.5 to 0.95."""

_RECALLS = np.arange(101) / 100


class Contingency:
    """A table with a row for each overlapping pair of true and predicted objects. Index 0 is the background."""

    def __init__(self, truth: Array, predicted: Array) -> None:
        """Take two masks of ids. Voxels whose true id is negative are left out."""
        truth = truth.ravel()
        predicted = predicted.ravel()
        starts = np.flatnonzero(np.concatenate([[True], (predicted[1:] != predicted[:-1]) | (truth[1:] != truth[:-1])]))
        is_counted = truth[starts] >= 0
        lengths = np.diff(starts, append=len(truth))[is_counted]
        starts = starts[is_counted]
        self.true_ids, rows = np.unique(np.insert(truth[starts], 0, 0), return_inverse=True)
        self.predicted_ids, columns = np.unique(np.insert(predicted[starts], 0, 0), return_inverse=True)
        width = len(self.predicted_ids)
        pairs, indices = np.unique(rows[1:].astype(np.int64) * width + columns[1:], return_inverse=True)
        self.true, self.predicted = np.divmod(pairs, width)
        self.voxels = np.bincount(indices, lengths, len(pairs))
        self.counts = (len(self.true_ids) - 1, width - 1)  # the numbers of true and predicted objects
        self.true_sizes = np.bincount(self.true, self.voxels, len(self.true_ids))
        self.predicted_sizes = np.bincount(self.predicted, self.voxels, width)
        union = self.true_sizes[self.true] + self.predicted_sizes[self.predicted] - self.voxels
        self.iou = self.voxels / union * ((self.true > 0) & (self.predicted > 0))

    def matches(self, threshold: float) -> int:
        """Return the number of one-to-one matches at an IoU of 0.5 or more.

        At such a threshold, only an object that is cut into exact halves has two matches.
        """
        hits = self.iou >= threshold
        return len(np.unique(self.true[hits])) + len(np.unique(self.predicted[hits])) - int(hits.sum())

    def accuracy(self, threshold: float) -> float | None:
        """Return TP / (TP + FP + FN) at an IoU threshold, or None if neither mask has an object."""
        matched = self.matches(threshold)
        return matched / (sum(self.counts) - matched) if sum(self.counts) else None

    def panoptic_quality(self) -> float | None:
        """Return the summed IoU of the matches above 0.5, over TP + (FP + FN) / 2 (Kirillov et al. 2019)."""
        return float(2 * self.iou[self.iou > 0.5].sum() / sum(self.counts)) if sum(self.counts) else None

    def aggregated_jaccard(self) -> float | None:
        """Return AJI (Kumar et al. 2017): each true object with its best match, and all unused ones in the union."""
        if not sum(self.counts):
            return None
        rows = np.argsort(-self.iou, kind="stable")[: np.count_nonzero(self.iou)]
        best = rows[np.unique(self.true[rows], return_index=True)[1]]
        shared = self.voxels[best].sum()
        unused = np.delete(self.predicted_sizes, [0, *self.predicted[best]]).sum()
        union = self.true_sizes[1:].sum() + self.predicted_sizes[self.predicted[best]].sum() - shared + unused
        return float(shared / union)

    def average_precision(self, threshold: float = 0.75) -> float | None:
        """Return COCO's average precision. Masks carry no confidence, so objects are ranked by size."""
        if not self.counts[0]:
            return 0.0 if self.counts[1] else None
        is_hit = np.isin(np.arange(len(self.predicted_ids)), self.predicted[self.iou >= threshold])[1:]
        true_positives = is_hit[np.argsort(-self.predicted_sizes[1:], kind="stable")].cumsum()
        envelope = np.maximum.accumulate((true_positives / np.arange(1, len(true_positives) + 1))[::-1])[::-1]
        return float(np.append(envelope, 0)[np.searchsorted(true_positives / self.counts[0], _RECALLS)].mean())

    def adapted_rand_error(self) -> float | None:
        """Return the error over the voxels of true objects. Voxels predicted as 0 only lower the recall."""
        if not self.counts[0]:
            return None
        both = (self.true > 0) & (self.predicted > 0)
        columns = np.bincount(self.predicted[both], self.voxels[both])
        return float(1 - 2 * (self.voxels[both] ** 2).sum() / ((columns**2).sum() + (self.true_sizes[1:] ** 2).sum()))

    def variation_of_information(self) -> tuple[float, float] | tuple[None, None]:
        """Return split and merge in bits, over the voxels of true objects. The predicted 0 counts as one object."""
        if not self.counts[0]:
            return None, None
        is_object = self.true > 0
        voxels = self.voxels[is_object]

        def conditional_entropy(ids: Array) -> float:
            return float((voxels * np.log2(np.bincount(ids, voxels)[ids] / voxels)).sum() / voxels.sum())

        return conditional_entropy(self.true[is_object]), conditional_entropy(self.predicted[is_object])

    def partners(self) -> Array:
        """Return for each of `predicted_ids` the true id that it matches, or else an id that no true object has."""
        result = np.arange(len(self.predicted_ids)) + int(self.true_ids[-1])
        result[0] = 0
        matched_true = set()
        matched_predicted = set()
        for row in np.argsort(-self.iou)[: np.count_nonzero(self.iou)]:
            if self.true[row] not in matched_true and self.predicted[row] not in matched_predicted:
                result[self.predicted[row]] = self.true_ids[self.true[row]]
                matched_true.add(self.true[row])
                matched_predicted.add(self.predicted[row])
        return result
