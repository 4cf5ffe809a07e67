"""Scores for each case and class, and their means."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from segwright.data.labels import Structure
from segwright.metrics.extents import find_extents
from segwright.metrics.intervals import Interval, bootstrap, rank_correlation
from segwright.metrics.object_scores import goodness, score_objects, summarise_objects
from segwright.metrics.objects import Contingency
from segwright.metrics.overlap import Overlap
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

FORMAT = 1
METRICS = ("dice", "iou", "surface_dice", "hd95")
_THICK = 1.5  # times the other side

Scores = dict[str, Any]
"""Plain data, as written to JSON. `docs/reference/evaluation.md` gives the keys."""


def score_case(
    predicted: Volume,
    truth: Volume,
    structures: Sequence[Structure],
    *,
    ignore: int | None = None,
    surfaces: bool = True,
    tolerance: float | None = None,
    drawn: Collection[str] | None = None,
) -> Scores:
    """Both masks lie on one grid. The tolerance is in the grid's unit; by default it is a voxel's size in plane.

    A class that is not among those `drawn` has no scores.
    """
    if tolerance is None:
        tolerance = in_plane_size(truth)
    flat = tuple(axis for axis, length in enumerate(truth.shape) if length == 1)  # a lone slice has no top or bottom
    affine = np.delete(truth.affine, flat, axis=1)
    masks = [volume.array[0].squeeze(flat) for volume in (predicted, truth)]
    valid = None if ignore is None else masks[1] != ignore
    classes = {}
    for structure, extent in zip(structures, find_extents(structures, masks), strict=True):
        ours, theirs = (structure.within(mask[extent]) for mask in masks)
        if valid is not None:
            ours &= valid[extent]
        overlap = Overlap(ours, theirs)
        row = {"dice": overlap.dice, "iou": overlap.iou}
        if surfaces:
            from segwright.metrics.surface import SurfaceDistances  # SciPy is slow to import

            distances = SurfaceDistances(ours, theirs, affine)
            row |= {"surface_dice": distances.dice(tolerance), "hd95": distances.hausdorff(95)}
        row = row if structure.is_among(drawn) else dict.fromkeys(row) | {"drawn": False}
        classes[structure.name] = row | {"true_voxels": overlap.truth, "predicted_voxels": overlap.predicted}
    has_volume = truth.unit == "mm" and len(truth.shape) == 3
    voxel_ml = abs(float(np.linalg.det(truth.affine[:3, :3]))) / 1000 if has_volume else None
    scores: Scores = {"unit": truth.unit, "tolerance": tolerance} if surfaces else {}
    if valid is not None and not valid.all():
        scores["drawn_share"] = np.count_nonzero(valid) / valid.size
    return scores | {"voxel_ml": voxel_ml, "classes": classes}


def in_plane_size(volume: Volume) -> float:
    """Return a voxel's longer side within the slices, whichever axis they are stacked along."""
    sides = sorted(size for size, length in zip(volume.spacing, volume.shape, strict=True) if length > 1)
    if len(sides) == 3:
        return sides[1]
    is_cut_across_slices = sides[-1] > _THICK * sides[0]
    return sides[0] if is_cut_across_slices else sides[-1]


def score_instances(predicted: Volume, truth: Volume, name: str, **options: Any) -> Scores:
    """The objects' scores, and those of all of them as the class `name`. Negative true ids do not count."""
    classes = [volume.holding(np.sign(volume.array).astype(np.int8)) for volume in (predicted, truth)]
    scores = score_case(classes[0], classes[1], [Structure(name=name, values=(1,))], ignore=-1, **options)
    return scores | {"objects": score_objects(Contingency.of(truth.array, np.maximum(predicted.array, 0)))}


def absent() -> Scores:
    """The row of a class that is in neither mask."""
    return dict.fromkeys(METRICS) | {"true_voxels": 0, "predicted_voxels": 0}


def summarise(cases: dict[str, Scores]) -> Scores:
    """Means over cases, which share a unit, then over classes. A score that is None is left out of its mean."""
    rows = [case["classes"] for case in cases.values()]
    names = list(dict.fromkeys(name for row in rows for name in row))
    metrics = [metric for metric in METRICS if any(metric in scores for row in rows for scores in row.values())]
    classes = {}
    for name in names:
        own = [row[name] for row in rows if name in row and row[name].get("drawn", True)]
        classes[name] = {metric: _mean(scores[metric] for scores in own) for metric in metrics} | {
            "cases": sum(scores["dice"] is not None for scores in own),
            "missed": sum(scores["true_voxels"] > 0 == scores["predicted_voxels"] for scores in own),
            "invented": sum(scores["predicted_voxels"] > 0 == scores["true_voxels"] for scores in own),
        }
    by_class, overall = bootstrap(_dice_table(cases, names))
    objects = [case["objects"] for case in cases.values() if "objects" in case]
    return {
        "format": FORMAT,
        **({"task": "instances", "objects": summarise_objects(objects)} if objects else {}),
        "unit": next(iter(cases.values())).get("unit"),
        **_tolerances(cases),
        **_drawn_share(cases),
        "mean": {metric: _mean(row[metric] for row in classes.values()) for metric in metrics},
        "dice_interval": overall,
        **_confidence_correlation(cases),
        "classes": {name: classes[name] | {"dice_interval": ends} for name, ends in zip(names, by_class, strict=True)},
        "cases": cases,
    }


def compare(first: Scores, second: Scores) -> Scores:
    """The first's Dice less the second's, for the same cases, wherever the truth holds the class.

    For objects, their headline score takes the place of Dice.
    """
    if "objects" in first:
        headline = first["objects"]["headline"]
        measure = "Accuracy at IoU 0.5" if headline == "accuracy_50" else "Rand F-score"
        return _compared(*(_as_one_class(side, headline) for side in (first, second))) | {
            "other": second,
            "measure": measure,
        }
    return _compared(first, second)


def _as_one_class(scores: Scores, headline: str) -> Scores:
    def row(case: Scores) -> Scores:
        (own,) = case["classes"].values()
        return {"classes": {"objects": own | {"dice": goodness(case["objects"], headline)}}}

    (own,) = scores["classes"].values()
    return {"classes": {"objects": own}, "cases": {name: row(case) for name, case in scores["cases"].items()}}


def _compared(first: Scores, second: Scores) -> Scores:
    names = list(dict.fromkeys([*first["classes"], *second["classes"]]))
    ours = _dice_table(first["cases"], names)
    theirs = _dice_table({name: second["cases"][name] for name in first["cases"]}, names)
    held = [[case["classes"].get(name, {}).get("true_voxels", 0) for name in names] for case in first["cases"].values()]
    gaps = np.where(held, ours - theirs, np.nan)
    by_class, overall = bootstrap(gaps)

    def row(values: Array, interval: Interval) -> Scores:
        values = values[np.isfinite(values)]
        counts = {"cases": len(values), "better": int((values > 0).sum()), "worse": int((values < 0).sum())}
        return {"difference": _mean(values.tolist()), "interval": interval} | counts

    classes = dict(zip(names, map(row, gaps.T, by_class), strict=True))
    each = [_mean(values[np.isfinite(values)].tolist()) for values in gaps]
    mean = row(np.array(each, float), overall) | {"difference": _mean(r["difference"] for r in classes.values())}
    invented = [sum(row["invented"] for row in side["classes"].values()) for side in (first, second)]
    return {
        "mean": mean,
        "classes": classes,
        "invented": invented,
        "cases": dict(zip(first["cases"], each, strict=True)),
        "other": second,
    }


def mean_dice(case: Scores) -> float | None:
    """Over the classes of one case."""
    return _mean(row["dice"] for row in case["classes"].values())


def _tolerances(cases: dict[str, Scores]) -> Scores:
    used = [case["tolerance"] for case in cases.values() if "tolerance" in case]
    return {"tolerance": [min(used), max(used)]} if used else {}


def _drawn_share(cases: dict[str, Scores]) -> Scores:
    shares = [case.get("drawn_share", 1) for case in cases.values()]
    return {"drawn_share": fmean(shares)} if min(shares) < 1 else {}


def _confidence_correlation(cases: dict[str, Scores]) -> Scores:
    pairs = [
        (case["confidence"], dice)
        for case in cases.values()
        if "confidence" in case and (dice := mean_dice(case)) is not None
    ]
    return {"confidence_correlation": rank_correlation(np.array(pairs))} if pairs else {}


def _dice_table(cases: dict[str, Scores], names: Sequence[str]) -> Array:
    rows = [[case["classes"].get(name, {}).get("dice") for name in names] for case in cases.values()]
    return np.array(rows, float).reshape(len(cases), len(names))


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
