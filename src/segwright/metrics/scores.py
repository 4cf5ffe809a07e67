"""Score masks for each case and class, take the means, and compare two sets of scores."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from segwright.data.labels.scheme import Structure
from segwright.metrics.extents import find_extents
from segwright.metrics.intervals import Interval, bootstrap, rank_correlation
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
    """Return each class's overlap, and with `surfaces` its surface distances, for two masks on one grid.

    The tolerance is in the grid's unit; by default it is a voxel's size in plane. Voxels whose true value is `ignore`
    do not count, and a class that is not among those `drawn` has no scores.
    """
    if tolerance is None:
        tolerance = in_plane_size(truth)
    flat = tuple(axis for axis, length in enumerate(truth.shape) if length == 1)  # a lone slice has no top or bottom
    affine = np.delete(truth.affine, flat, axis=1)
    masks = [volume.array[0].squeeze(flat) for volume in (predicted, truth)]
    valid = None if ignore is None else masks[1] != ignore
    classes = {}
    for structure, extent in zip(structures, find_extents(structures, masks), strict=True):
        in_prediction = structure.within(masks[0][extent])
        in_truth = structure.within(masks[1][extent])
        if valid is not None:
            in_prediction &= valid[extent]
        overlap = Overlap(in_prediction, in_truth)
        row = {"dice": overlap.dice, "iou": overlap.iou}
        if surfaces:
            from segwright.metrics.surface import SurfaceDistances  # SciPy is slow to import

            distances = SurfaceDistances(in_prediction, in_truth, affine)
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


def absent_class_scores() -> Scores:
    """Return the scores of a class that is in neither mask."""
    return dict.fromkeys(METRICS) | {"true_voxels": 0, "predicted_voxels": 0}


def summarise(cases: dict[str, Scores]) -> Scores:
    """Return the means over cases, which share a unit, and then over classes. A None is left out of its mean."""
    tables = [case["classes"] for case in cases.values()]
    names = list(dict.fromkeys(name for table in tables for name in table))
    metrics = [metric for metric in METRICS if any(metric in row for table in tables for row in table.values())]
    by_class, overall = bootstrap(_table(cases.values(), names, "dice"))
    classes: dict[str, Scores] = {}
    for name, interval in zip(names, by_class, strict=True):
        rows = [table[name] for table in tables if name in table and table[name].get("drawn", True)]
        classes[name] = {metric: _mean(row[metric] for row in rows) for metric in metrics} | {
            "cases": sum(row["dice"] is not None for row in rows),
            "missed": sum(row["true_voxels"] > 0 == row["predicted_voxels"] for row in rows),
            "invented": sum(row["predicted_voxels"] > 0 == row["true_voxels"] for row in rows),
            "dice_interval": interval,
        }
    scores = {"format": FORMAT, "unit": next(iter(cases.values())).get("unit")}
    tolerances = [case["tolerance"] for case in cases.values() if "tolerance" in case]
    if tolerances:
        scores["tolerance"] = [min(tolerances), max(tolerances)]
    shares = [case.get("drawn_share", 1) for case in cases.values()]
    if min(shares) < 1:
        scores["drawn_share"] = fmean(shares)
    scores["mean"] = {metric: _mean(row[metric] for row in classes.values()) for metric in metrics}
    scores["dice_interval"] = overall
    rated = [case for case in cases.values() if "confidence" in case and mean_dice(case) is not None]
    if rated:
        pairs = [(case["confidence"], mean_dice(case)) for case in rated]
        scores["confidence_correlation"] = rank_correlation(np.array(pairs))
    return scores | {"classes": classes, "cases": cases}


def compare(first: Scores, other: Scores) -> Scores:
    """Return the first scores' Dice less the other's, for the same cases, wherever the truth holds the class."""
    names = list(dict.fromkeys([*first["classes"], *other["classes"]]))
    cases = first["cases"].values()
    gaps = _table(cases, names, "dice") - _table([other["cases"][name] for name in first["cases"]], names, "dice")
    gaps = np.where(_table(cases, names, "true_voxels") > 0, gaps, np.nan)
    by_class, overall = bootstrap(gaps)

    def row(values: Array, interval: Interval) -> Scores:
        values = values[np.isfinite(values)]
        counts = {"cases": len(values), "better": int((values > 0).sum()), "worse": int((values < 0).sum())}
        return {"difference": _mean(values.tolist()), "interval": interval} | counts

    classes = dict(zip(names, map(row, gaps.T, by_class), strict=True))
    each = [_mean(values[np.isfinite(values)].tolist()) for values in gaps]
    mean = row(np.array(each, float), overall) | {"difference": _mean(r["difference"] for r in classes.values())}
    invented = [sum(row["invented"] for row in side["classes"].values()) for side in (first, other)]
    return {
        "mean": mean,
        "classes": classes,
        "invented": invented,
        "cases": dict(zip(first["cases"], each, strict=True)),
        "other": other,
    }


def mean_dice(case: Scores) -> float | None:
    """Return the mean Dice over the classes of one case."""
    return _mean(row["dice"] for row in case["classes"].values())


def _table(cases: Collection[Scores], names: Sequence[str], key: str) -> Array:
    rows = [[case["classes"].get(name, {}).get(key) for name in names] for case in cases]
    return np.array(rows, float).reshape(len(cases), len(names))


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
