"""Boxes: their overlap, the suppression of doubles, matching, and average precision."""

import numpy as np

from segwright.metrics.objects import THRESHOLDS
from segwright.volumes.box import Array


def overlaps(first: Array, second: Array) -> list[tuple[Array, Array]]:
    """For each of the first, some of the second with their IoU: all that reach 0.5. Shapes are (boxes, 2, axes)."""
    from scipy.spatial import KDTree  # SciPy is slow to import

    if not (len(first) and len(second)):
        return [(np.zeros(0, int), np.zeros(0))] * len(first)
    # At an IoU of 0.5, each box holds the other's centre.
    near = KDTree(second.mean(1)).query_ball_point(first.mean(1), np.ptp(first, axis=1).max(1) / 2 + 1e-6, np.inf)
    lengths = list(map(len, near))
    theirs = np.fromiter((index for some in near for index in some), int)
    ours, others = first.repeat(lengths, 0), second[theirs]
    shared = (np.minimum(ours[:, 1], others[:, 1]) - np.maximum(ours[:, 0], others[:, 0])).clip(0).prod(1)
    iou = shared / np.maximum(np.ptp(ours, axis=1).prod(1) + np.ptp(others, axis=1).prod(1) - shared, 1e-12)
    return list(zip(*(np.split(values, np.cumsum(lengths)[:-1]) for values in (theirs, iou)), strict=True))


def non_maximum_suppression(ends: Array, limit: float) -> Array:
    """Of boxes in order of falling score, which are kept: those that overlap no better one by more than `limit`."""
    kept = np.ones(len(ends), bool)
    for index, (others, iou) in enumerate(overlaps(ends, ends)):
        if kept[index]:
            kept[others[(others > index) & (iou > limit)]] = False
    return kept


def hits(predicted: Array, truth: Array) -> Array:
    """Shape (predicted, thresholds). In order of falling score, each takes the best true box that is still free."""
    found, taken = (np.zeros((len(side), len(THRESHOLDS)), bool) for side in (predicted, truth))
    for index, (others, iou) in enumerate(overlaps(predicted, truth)):
        for best in np.argsort(-iou)[: np.count_nonzero(iou >= THRESHOLDS[0] - 1e-9)]:
            takes = (iou[best] + 1e-9 >= THRESHOLDS) & ~taken[others[best]] & ~found[index]
            found[index] |= takes
            taken[others[best]] |= takes
    return found


def excused(predicted: Array, difficult: Array, crowds: Array) -> Array:
    """Shape (predicted, thresholds): whether a box that hits nothing is no false positive either.

    That is so if it matches a difficult object, as in Pascal VOC, or lies within a crowd, as in COCO.
    """
    best = np.array([iou.max(initial=0) for _, iou in overlaps(predicted, difficult)])
    if len(predicted) and len(crowds):
        low = np.maximum(predicted[:, None, 0], crowds[:, 0])
        high = np.minimum(predicted[:, None, 1], crowds[:, 1])
        shared = (high - low).clip(0).prod(2).max(1)
        best = np.maximum(best, shared / np.maximum(np.ptp(predicted, axis=1).prod(1), 1e-12))
    return best[:, None] + 1e-9 >= THRESHOLDS


def average_precision(is_hit: Array, weights: Array, seen: Array, true: Array) -> Array:
    """The area under the precision's envelope, for each draw. NaN where there is no true box.

    Boxes are in order of falling score. `weights` is (draws, boxes), and `seen` its running sum.
    """
    own = weights[:, is_hit]
    precision = own.cumsum(1) / np.maximum(seen[:, is_hit], 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    return (envelope * own).sum(1) / np.where(true > 0, true, np.nan)
