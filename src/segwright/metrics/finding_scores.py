"""The scores of counts, boxes and classes. Each is a function of the cases' weights, so that all are drawn alike."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from segwright.data.description import name_key
from segwright.data.findings import Prediction
from segwright.data.marks import Marks
from segwright.data.table import column_name
from segwright.metrics.boxes import average_precision, excused, hits
from segwright.metrics.intervals import FEWEST_CASES
from segwright.metrics.objects import THRESHOLDS
from segwright.metrics.scores import FORMAT
from segwright.volumes.box import Array

HEADLINES = {"count": "mae", "detect": "map50", "classify": "accuracy"}
SHOWN_SCORE = 0.3
"""From which a box is drawn, and counts for its case's F1."""

_DRAWS, _AT_ONCE = 500, 50
_Row = dict[str, Any]
_Measures = Iterator[tuple[str | None, str, Array]]
"""The class or None for all, the measure, and its value in each draw."""


def score_finding(task: str, predicted: Prediction, truth: Prediction, classes: Sequence[str]) -> _Row:
    """For one case. Classes get the spelling that they have in `classes`."""
    spellings = {name_key(name): name for name in classes}
    if task == "count":
        return {"true": truth.count, "predicted": predicted.count, "components": predicted.components}
    if task == "classify":
        ours, theirs = (spellings.get(name_key(side.name), side.name) for side in (predicted, truth))
        in_columns = {name_key(column_name(name)): name for name in classes} | spellings
        probabilities = {in_columns.get(name_key(name), name): p for name, p in predicted.probabilities.items()}
        return {"true": theirs, "predicted": ours, "probabilities": probabilities}
    boxes = predicted.boxes.only(np.argsort(np.negative(predicted.boxes.scores), kind="stable"))
    rows = {name: _of_one_class(boxes, truth.boxes, key) for key, name in spellings.items()}
    shown = [
        bits & 1
        for row in rows.values()
        for score, bits, left_out in zip(row["scores"], row["hits"], _excused_in(row), strict=True)
        if score >= SHOWN_SCORE and not left_out & 1
    ]
    true = len(truth.boxes) - sum(truth.boxes.difficult)
    total = len(shown) + true
    return {
        "true": true,
        "predicted": len(shown),
        "matched": sum(shown),
        "f1": 2 * sum(shown) / total if total else None,
        "classes": rows,
    }


def _of_one_class(predicted: Marks, truth: Marks, key: str) -> _Row:
    """Each predicted box has a bit for each threshold: in `hits`, and in `excused` if any box has one there."""

    def own(marks: Marks) -> Marks:
        return marks.only(np.array([name_key(name) == key for name in marks.names], bool))

    found = own(predicted)
    true = own(truth)
    is_difficult = np.array(true.difficult or [False] * len(true), bool)
    crowds = own(truth.crowds).ends if truth.crowds else true.ends[:0]
    is_hit = hits(found.ends, true.ends[~is_difficult])
    is_excused = excused(found.ends, true.ends[is_difficult], crowds) & ~is_hit
    bits = 1 << np.arange(len(THRESHOLDS))
    row = {"true": int(np.count_nonzero(~is_difficult)), "scores": list(found.scores), "hits": (is_hit @ bits).tolist()}
    return row | {"excused": (is_excused @ bits).tolist()} if is_excused.any() else row


def _excused_in(row: _Row) -> list[int]:
    return row.get("excused", [0] * len(row["hits"]))


def summarise_findings(task: str, cases: dict[str, _Row]) -> _Row:
    rows = list(cases.values())
    result: _Row = {"format": FORMAT, "task": task, "headline": HEADLINES[task], "mean": {}, "intervals": {}}
    classes: dict[str, _Row] = {name: {"true": _true(task, rows, name)} for name in _class_names(task, rows)}
    for (name, measure), values in _drawn(task, rows).items():
        value, interval = _finite(values[0]), _interval(values, len(rows))
        if name is None:
            result["mean"][measure], result["intervals"][measure] = value, interval
        else:
            classes[name] |= {measure: value, f"{measure}_interval": interval}
    if task == "classify":
        pairs = Counter((row["true"], row["predicted"]) for row in rows)
        result["confusion"] = {true: {ours: pairs[true, ours] for ours in classes} for true in classes}
        result["commonest"] = max(row["true"] for row in classes.values()) / len(rows)
    return result | {"classes": classes, "cases": cases}


def compare_findings(first: _Row, second: _Row) -> _Row:
    """The first's scores less the second's, on the same draws of the same cases."""
    ours, theirs = (_drawn(first["task"], [side["cases"][name] for name in first["cases"]]) for side in (first, second))
    gaps = {key[1]: ours[key] - theirs[key] for key in ours if key[0] is None and key in theirs}
    cases = len(first["cases"])
    return {
        "mean": {m: {"difference": _finite(gap[0]), "interval": _interval(gap, cases)} for m, gap in gaps.items()},
        "other": second,
    }


def goodness(task: str, row: _Row) -> float:
    """For ranking cases: more is better."""
    if task == "count":
        return -abs(row["predicted"] - row["true"])
    if task == "classify":
        return (row["true"] == row["predicted"]) + row["probabilities"].get(row["true"], 0)
    return 1 if row["f1"] is None else row["f1"]


def _of_counts(rows: Sequence[_Row], weights: Array) -> _Measures:
    true, predicted, components = np.array(
        [[row[k] for k in ("true", "predicted", "components")] for row in rows], float
    ).T
    yield None, "mae", weights @ np.abs(predicted - true) / len(rows)
    yield None, "rmse", np.sqrt(weights @ (predicted - true) ** 2 / len(rows))
    yield None, "bias", weights @ (predicted - true) / len(rows)
    if np.isfinite(components).all():
        yield None, "components_mae", weights @ np.abs(components - true) / len(rows)


def _of_boxes(rows: Sequence[_Row], weights: Array) -> _Measures:
    each = []
    for name in _class_names("detect", rows):
        own = [row["classes"].get(name, {"true": 0, "scores": [], "hits": []}) for row in rows]
        order = np.argsort([-score for row in own for score in row["scores"]], kind="stable")
        bits = np.array([bits for row in own for bits in row["hits"]], int)[order]
        boxes = weights[:, np.repeat(np.arange(len(own)), [len(row["hits"]) for row in own])[order]]
        left_out = np.array([bits for row in own for bits in _excused_in(row)], int)[order]
        true = weights @ [row["true"] for row in own]
        seen = boxes.cumsum(1)
        areas = []
        for n in range(len(THRESHOLDS)):
            counted = (boxes * (~left_out >> n & 1)).cumsum(1) if left_out.any() else seen
            areas.append(average_precision((bits >> n & 1) > 0, boxes, counted, true))
        each.append((areas[0], np.mean(areas, 0)))
        yield from ((name, "ap50", each[-1][0]), (name, "ap", each[-1][1]))
    for column, measure in enumerate(("map50", "map")):
        yield None, measure, _mean_of_known([pair[column] for pair in each], len(weights))


def _of_classes(rows: Sequence[_Row], weights: Array) -> _Measures:
    true, predicted = (np.array([row[key] for row in rows]) for key in ("true", "predicted"))
    each: dict[str, list[Array]] = {"recall": [], "f1": [], "auc": []}
    for name in _class_names("classify", rows):
        positives, claimed = weights @ (true == name), weights @ (predicted == name)
        right = weights @ ((true == name) & (predicted == name))
        scores = np.array([row["probabilities"].get(name, 0 if row["probabilities"] else np.nan) for row in rows])
        found = {
            "recall": right / positives,
            "f1": 2 * right / (positives + claimed),
            "auc": _auc(scores, true == name, weights),
        }
        for measure, values in found.items():
            each[measure].append(values)
            yield name, measure, values
    yield None, "accuracy", weights @ (true == predicted) / len(rows)
    for measure, title in (("recall", "balanced_accuracy"), ("auc", "auc"), ("f1", "f1")):
        yield None, title, _mean_of_known(each[measure], len(weights))


def _auc(scores: Array, is_positive: Array, weights: Array) -> Array:
    """The chance that a positive case scores above a negative one. A tie counts half."""
    if np.isnan(scores).any():
        return np.full(len(weights), np.nan)
    order = np.argsort(scores[~is_positive])
    below = np.pad(weights[:, ~is_positive][:, order].cumsum(1), ((0, 0), (1, 0)))
    left, right = (
        np.searchsorted(scores[~is_positive][order], scores[is_positive], side) for side in ("left", "right")
    )
    own = weights[:, is_positive]
    return (own * (below[:, left] + below[:, right])).sum(1) / (2 * own.sum(1) * below[:, -1])


_MEASURES: dict[str, Callable[[Sequence[_Row], Array], _Measures]] = {
    "count": _of_counts,
    "detect": _of_boxes,
    "classify": _of_classes,
}


def _drawn(task: str, rows: Sequence[_Row]) -> dict[tuple[str | None, str], Array]:
    """The first draw is the cases as they are."""
    rng, found = np.random.default_rng(0), dict[tuple[str | None, str], list[Array]]()
    for part in range(1 + _DRAWS // _AT_ONCE * (len(rows) >= FEWEST_CASES)):
        weights = (
            rng.multinomial(len(rows), np.full(len(rows), 1 / len(rows)), _AT_ONCE) if part else np.ones((1, len(rows)))
        )
        with np.errstate(invalid="ignore"):  # a draw may hold no case of a class
            for name, measure, values in _MEASURES[task](rows, weights.astype(float)):
                found.setdefault((name, measure), []).append(values)
    return {key: np.concatenate(parts) for key, parts in found.items()}


def _class_names(task: str, rows: Sequence[_Row]) -> list[str]:
    if task == "classify":
        return sorted({row[side] for row in rows for side in ("true", "predicted")})
    return list(dict.fromkeys(name for row in rows for name in row.get("classes", ())))


def _true(task: str, rows: Sequence[_Row], name: str) -> int:
    return sum(
        row["true"] == name if task == "classify" else row["classes"].get(name, {}).get("true", 0) for row in rows
    )


def _mean_of_known(values: Sequence[Array], draws: int) -> Array:
    table = np.reshape(values, (-1, draws))
    return np.nansum(table, 0) / np.isfinite(table).sum(0)


def _interval(values: Array, cases: int) -> list[float] | None:
    known = values[1:][np.isfinite(values[1:])]
    return np.percentile(known, [2.5, 97.5]).tolist() if cases >= FEWEST_CASES and len(known) else None


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
