"""Compute the overlaps of boxes, suppress duplicates, and match predicted boxes to the ground truth."""

import numpy as np
import scipy

from segwright.metrics.objects import THRESHOLDS
from segwright.volumes.box import Array


def find_overlaps(first: Array, second: Array) -> list[tuple[Array, Array]]:
    """Return for each box of `first` the indices and IoUs of the nearby boxes of `second`.

    Every box with an IoU of 0.5 or more is included. Both arrays have the shape (boxes, 2, axes).
    """
    if not (len(first) and len(second)):
        return [(np.zeros(0, int), np.zeros(0))] * len(first)
    # At an IoU of 0.5, each box contains the other's centre.
    reach = np.ptp(first, axis=1).max(1) / 2 + 1e-6
    near = scipy.spatial.KDTree(second.mean(1)).query_ball_point(first.mean(1), reach, np.inf)
    lengths = list(map(len, near))
    indices = np.fromiter((index for group in near for index in group), int)
    boxes = first.repeat(lengths, 0)
    others = second[indices]
    overlap = _intersection(boxes, others)
    iou = overlap / np.maximum(np.ptp(boxes, axis=1).prod(1) + np.ptp(others, axis=1).prod(1) - overlap, 1e-12)
    splits = np.cumsum(lengths)[:-1]
    return list(zip(np.split(indices, splits), np.split(iou, splits), strict=True))


def non_maximum_suppression(corners: Array, limit: float) -> Array:
    """Return which boxes overlap no kept, higher-scoring box by an IoU above `limit`. Pass them by descending score."""
    kept = np.ones(len(corners), bool)
    for index, (others, iou) in enumerate(find_overlaps(corners, corners)):
        if kept[index]:
            kept[others[(others > index) & (iou > limit)]] = False
    return kept


def match_boxes(predicted: Array, truth: Array) -> Array:
    """Return whether each predicted box matches a true box, with the shape (predicted, thresholds).

    The predicted boxes are sorted by descending score, and each takes the best true box that is still unmatched.
    """
    is_matched = np.zeros((len(predicted), len(THRESHOLDS)), bool)
    is_taken = np.zeros((len(truth), len(THRESHOLDS)), bool)
    for index, (others, iou) in enumerate(find_overlaps(predicted, truth)):
        for best in np.argsort(-iou)[: np.count_nonzero(iou >= THRESHOLDS[0] - 1e-9)]:
            is_new = (iou[best] + 1e-9 >= THRESHOLDS) & ~is_taken[others[best]] & ~is_matched[index]
            is_matched[index] |= is_new
            is_taken[others[best]] |= is_new
    return is_matched


def find_ignored_boxes(predicted: Array, difficult: Array, crowds: Array) -> Array:
    """Return whether each box, if unmatched, is ignored and not a false positive, shaped (predicted, thresholds).

    A box is ignored if it matches a difficult object, as in Pascal VOC, or lies within a crowd, as in COCO.
    """
    best = np.array([iou.max(initial=0) for _, iou in find_overlaps(predicted, difficult)])
    if len(predicted) and len(crowds):
        overlap = _intersection(predicted[:, None], crowds).max(1)
        best = np.maximum(best, overlap / np.maximum(np.ptp(predicted, axis=1).prod(1), 1e-12))
    return best[:, None] + 1e-9 >= THRESHOLDS


def _intersection(first: Array, second: Array) -> Array:
    low = np.maximum(first[..., 0, :], second[..., 0, :])
    high = np.minimum(first[..., 1, :], second[..., 1, :])
    return (high - low).clip(0).prod(-1)
