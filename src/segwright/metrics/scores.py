"""Score masks for each case and class, take the means, and compare two sets of scores."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import scipy

from segwright.data.labels.scheme import Structure
from segwright.metrics.intervals import Interval, bootstrap, rank_correlation
from segwright.volumes.box import Array, bounding_box
from segwright.volumes.ids import compact_ids
from segwright.volumes.volume import Volume

FORMAT = 1
METRICS = ("dice", "iou", "surface_dice", "hd95")
ABSENT_CLASS = dict.fromkeys(METRICS) | {"true_voxels": 0, "predicted_voxels": 0}  # of a class in neither mask
_FEW_CLASSES = 8  # searching the whole masks for these costs less than finding their boxes
_THICK = 1.5  # times the other side

Scores = dict[str, Any]
"""Plain data, as written to JSON. `docs/reference/evaluation.md` gives the keys."""


class ScoringRules(NamedTuple):
    """What counts when a case is scored. All but the classes are for masks."""

    structures: Sequence[Structure] = ()
    ignore: int | None = None  # voxels with this true value do not count
    drawn: Collection[str] | None = None  # any other class has no scores
    surfaces: bool = False
    tolerance: float | None = None  # in the grid's unit. By default, a voxel's size in plane


def score_case(predicted: Volume, truth: Volume, rules: ScoringRules) -> Scores:
    """Return each class's overlap, and any surface distances, for two masks on one grid."""
    tolerance = _in_plane_size(truth) if rules.tolerance is None else rules.tolerance
    flat = tuple(axis for axis, length in enumerate(truth.shape) if length == 1)  # a lone slice has no top or bottom
    affine = np.delete(truth.affine, flat, axis=1)
    masks = [volume.array[0].squeeze(flat) for volume in (predicted, truth)]
    valid = None if rules.ignore is None else masks[1] != rules.ignore
    classes = {}
    for structure, extent in zip(rules.structures, _find_extents(rules.structures, masks), strict=True):
        in_prediction = structure.within(masks[0][extent])
        in_truth = structure.within(masks[1][extent])
        if valid is not None:
            in_prediction &= valid[extent]
        true_voxels = int(np.count_nonzero(in_truth))
        total = true_voxels + int(np.count_nonzero(in_prediction))
        shared = int(np.count_nonzero(in_prediction & in_truth))
        row = {"dice": 2 * shared / total if total else None, "iou": shared / (total - shared) if total else None}
        if rules.surfaces:
            row |= _score_surfaces(in_prediction, in_truth, affine, tolerance)
        row = row if structure.is_among(rules.drawn) else dict.fromkeys(row) | {"drawn": False}
        classes[structure.name] = row | {"true_voxels": true_voxels, "predicted_voxels": total - true_voxels}
    has_volume = truth.unit == "mm" and len(truth.shape) == 3
    voxel_ml = abs(float(np.linalg.det(truth.affine[:3, :3]))) / 1000 if has_volume else None
    scores: Scores = {"unit": truth.unit, "tolerance": tolerance} if rules.surfaces else {}
    if valid is not None and not valid.all():
        scores["drawn_share"] = np.count_nonzero(valid) / valid.size
    return scores | {"voxel_ml": voxel_ml, "classes": classes}


def _find_extents(structures: Sequence[Structure], masks: Sequence[Array]) -> list[tuple[slice, ...]]:
    """Return a box round each structure in all the masks, so that an atlas is not searched whole for each parcel."""
    if len(structures) <= _FEW_CLASSES or any(structure.bit is not None for structure in structures):
        return [()] * len(structures)
    boxes = []
    for values, indices in map(compact_ids, masks):
        boxes.append(dict(zip(values[1:].tolist(), scipy.ndimage.find_objects(indices), strict=True)))
    extents = []
    for structure in structures:
        parts = [by_value[value] for by_value in boxes for value in structure.values if value in by_value]
        axes = zip(*parts or [(slice(0, 1),) * masks[0].ndim], strict=True)
        union = tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)
        extents.append(() if 0 in structure.values else union)
    return extents


def _score_surfaces(predicted: Array, truth: Array, affine: Array, tolerance: float) -> Scores:
    """Return surface Dice and HD95, from each surface voxel's distance to the nearest of the other mask."""
    surfaces = [_find_surface(mask) @ affine[:3, : mask.ndim].T for mask in (predicted, truth)]
    if not all(map(len, surfaces)):
        return {"surface_dice": 0.0 if any(map(len, surfaces)) else None, "hd95": None}
    distances = [
        scipy.spatial.KDTree(others).query(points, workers=-1 if len(points) > 50_000 else 1)[0]
        for points, others in (surfaces, surfaces[::-1])
    ]
    # A distance of exactly the tolerance is common on a grid, and headers are rounded to single precision.
    is_near = np.concatenate(distances) <= tolerance * (1 + 1e-5)
    return {"surface_dice": float(is_near.mean()), "hd95": float(max(np.percentile(each, 95) for each in distances))}


def _find_surface(mask: Array) -> Array:
    """Return the indices of the voxels that have a face outside the mask."""
    box = bounding_box(mask)
    if box is None:
        return np.zeros((0, mask.ndim))
    inside = mask[box.slices]
    return np.argwhere(inside & ~scipy.ndimage.binary_erosion(inside)) + box.start


def _in_plane_size(volume: Volume) -> float:
    """Return a voxel's longer side within the slices, whichever axis they are stacked along."""
    sides = sorted(size for size, length in zip(volume.spacing, volume.shape, strict=True) if length > 1)
    if len(sides) == 3:
        return sides[1]
    is_cut_across_slices = sides[-1] > _THICK * sides[0]
    return sides[0] if is_cut_across_slices else sides[-1]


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
    rated = [(case["confidence"], mean_dice(case)) for case in cases.values() if "confidence" in case]
    rated = [(confidence, dice) for confidence, dice in rated if dice is not None]
    if rated:
        scores["confidence_correlation"] = rank_correlation(np.array(rated))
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
    by_case = dict(zip(first["cases"], each, strict=True))
    return {"mean": mean, "classes": classes, "invented": invented, "cases": by_case, "other": other}


def mean_dice(case: Scores) -> float | None:
    """Return the mean Dice over the classes of one case."""
    return _mean(row["dice"] for row in case["classes"].values())


def _table(cases: Collection[Scores], names: Sequence[str], key: str) -> Array:
    rows = [[case["classes"].get(name, {}).get(key) for name in names] for case in cases]
    return np.array(rows, float).reshape(len(cases), len(names))


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
