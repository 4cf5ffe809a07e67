"""Carry each object's class in its id through sampling and augmentation, and score the classes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.data.description import name_key
from segwright.metrics.objects import Contingency
from segwright.metrics.scores import Scores
from segwright.sampling.batch import Target
from segwright.volumes.box import Array

_MAX_EXACT_ID = 2**24  # ids are resampled as float32
_COUNTS = ("true", "predicted", "matched", "iou")


def embed_classes(ids: Array, classes: Mapping[int, str], names: Sequence[str]) -> Array:
    """Return ids of the same parity, whose half leaves the number of the class as a remainder, or 0 for none."""
    numbers = {name_key(name): number for number, name in enumerate(names, 1)}
    old = np.arange(max(int(ids.max()), 0) + 1)
    period = len(names) + 1
    halves = (1 + (old + 1) // 2 % (_MAX_EXACT_ID // 2 // period - 2)) * period
    halves += [numbers.get(name_key(classes.get(number, "")), 0) for number in old.tolist()]
    return np.where(ids > 0, (2 * halves - old % 2).astype(np.int32)[np.maximum(ids, 0)], ids)


def make_class_target(ids: Tensor, count: int) -> Target:
    """Return a channel for each class, from ids of `embed_classes`. Only objects that have a class count."""
    numbers = (ids + 1).div(2, rounding_mode="floor") % (count + 1) * (ids > 0)
    return Target(torch.cat([numbers == number for number in range(1, count + 1)], 1).float(), (numbers > 0).float())


def count_by_class(table: Contingency, true: Mapping[int, str], predicted: Mapping[int, str]) -> Scores:
    """Return each class's objects, its matches above IoU 0.5 and their summed IoU.

    A match needs the right class. A prediction that matches an object without a true class is left out.
    """
    rows = np.flatnonzero(table.iou > 0.5)
    pairs = zip(table.true_ids[table.true[rows]], table.predicted_ids[table.predicted[rows]], strict=True)
    matches = dict(zip(pairs, table.iou[rows].tolist(), strict=True))
    unknown = {second for first, second in matches if first not in true}
    spellings = {name_key(name): name for name in (*predicted.values(), *true.values())}
    counts = {key: dict.fromkeys(_COUNTS, 0.0) for key in spellings}
    for side, classes, ids in (("true", true, table.true_ids), ("predicted", predicted, table.predicted_ids)):
        for number in classes.keys() & set(ids.tolist()) - (unknown if side == "predicted" else set()):
            counts[name_key(classes[number])][side] += 1
    for (first, second), iou in matches.items():
        if first in true and name_key(true[first]) == name_key(predicted.get(second, "")):
            counts[name_key(true[first])]["matched"] += 1
            counts[name_key(true[first])]["iou"] += iou
    return {spellings[key]: row for key, row in counts.items()}


def pool_classes(cases: Iterable[Scores]) -> Scores:
    """Return each class's scores over the objects of all cases, from their `count_by_class`."""
    totals: dict[str, Array] = {}
    spellings: dict[str, str] = {}
    for case in cases:
        for name, row in case.items():
            name = spellings.setdefault(name_key(name), name)
            totals[name] = totals.get(name, 0) + np.array([row[key] for key in _COUNTS])
    pooled = {}
    for name in sorted(totals):
        true, predicted, matched, iou = totals[name].tolist()
        quality = 2 * iou / (true + predicted) if true + predicted else None
        counts = {"true": int(true), "predicted": int(predicted), "matched": int(matched)}
        pooled[name] = counts | score_detection(true, predicted, matched) | {"panoptic_quality": quality}
    return pooled


def score_detection(true: float, predicted: float, matched: float) -> Scores:
    """Return precision, recall and F1, each None if it has nothing to count."""
    return {
        "precision_50": matched / predicted if predicted else None,
        "recall_50": matched / true if true else None,
        "f1_50": 2 * matched / (true + predicted) if true + predicted else None,
    }
