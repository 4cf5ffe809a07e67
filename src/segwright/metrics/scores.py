"""Score masks for each case and class, average the scores, and compare two sets of scores."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import scipy

from segwright.data.labels.scheme import Structure
from segwright.metrics.centrelines import centreline_dice
from segwright.metrics.intervals import Interval, bootstrap, rank_correlation
from segwright.metrics.lesions import LESION_RULES, rate_detection, score_lesions
from segwright.metrics.statistics import Columns
from segwright.volumes.box import Array, bounding_box
from segwright.volumes.ids import compact_ids
from segwright.volumes.volume import Volume

SCORES_FORMAT = 1
METRICS = ("dice", "iou", "surface_dice", "hd95")
FURTHER_METRICS = (
    *("assd", "sensitivity", "precision", "volume_error", "volume_difference_ml"),
    *("lesion_sensitivity", "lesion_f1", "false_positives", "lesion_dice", "cldice"),
)
"""The scores that only `evaluate` computes, some of them only for some classes."""
ABSENT_CLASS = dict.fromkeys(METRICS) | {"true_voxels": 0, "predicted_voxels": 0}  # for a class in neither mask
_FEW_CLASSES = 8  # up to this many classes, searching whole masks costs less than finding bounding boxes
_ANISOTROPY_THRESHOLD = 1.5  # the ratio of the larger spacing to the smaller

Scores = dict[str, Any]
"""The metrics of a class, a case or a whole evaluation, as in JSON. `docs/reference/evaluation.md` lists the keys."""


class ScoringRules(NamedTuple):
    """The options for scoring a case. Only `structures` applies to predictions other than masks."""

    structures: Sequence[Structure] = ()
    ignore: int | None = None  # voxels with this ground-truth value are not scored
    drawn: Collection[str] | None = None  # the annotated classes, or None for all. Other classes are not scored
    surfaces: bool = False  # whether to compute surface distances, and the further metrics
    tolerance: float | None = None  # for surface Dice, in the grid's unit. By default, the in-plane spacing
    class_tolerances: Mapping[str, float] = {}
    lesions: Collection[str] = ()  # the classes that are scored lesion by lesion
    lesion_rules: str = "glioma"
    vessels: Collection[str] = ()  # the classes that get clDice


def score_case(predicted: Volume, truth: Volume, rules: ScoringRules) -> Scores:
    """Return each class's overlap, and any surface distances, for two masks on one grid."""
    tolerance = _in_plane_spacing(truth) if rules.tolerance is None else rules.tolerance
    thin_axes = tuple(axis for axis, length in enumerate(truth.shape) if length == 1)  # or one slice is all surface
    affine = np.delete(truth.affine, thin_axes, axis=1)
    masks = [volume.array[0].squeeze(thin_axes) for volume in (predicted, truth)]
    valid = None if rules.ignore is None else masks[1] != rules.ignore
    voxel_ml = measure_voxel_ml(truth)
    classes = {}
    for structure, extent in zip(rules.structures, find_bounding_boxes(rules.structures, masks), strict=True):
        in_prediction = structure.within(masks[0][extent])
        in_truth = structure.within(masks[1][extent])
        if valid is not None:
            in_prediction &= valid[extent]
        true_voxels = int(np.count_nonzero(in_truth))
        total = true_voxels + int(np.count_nonzero(in_prediction))
        overlap = int(np.count_nonzero(in_prediction & in_truth))
        row = {"dice": 2 * overlap / total if total else None, "iou": overlap / (total - overlap) if total else None}
        if rules.surfaces:
            row |= _score_surfaces(
                in_prediction, in_truth, affine, rules.class_tolerances.get(structure.name, tolerance)
            )
            row |= _score_sizes(true_voxels, total - true_voxels, overlap, voxel_ml)
        if structure.name in rules.lesions:
            row |= score_lesions(in_prediction, in_truth, LESION_RULES[rules.lesion_rules], voxel_ml)
        if structure.name in rules.vessels:
            row["cldice"] = centreline_dice(in_prediction, in_truth)
        row = row if structure.is_among(rules.drawn) else dict.fromkeys(row) | {"drawn": False}
        if structure.name in rules.class_tolerances:
            row["tolerance"] = rules.class_tolerances[structure.name]
        classes[structure.name] = row | {"true_voxels": true_voxels, "predicted_voxels": total - true_voxels}
    scores: Scores = {"unit": truth.unit, "tolerance": tolerance} if rules.surfaces else {}
    if valid is not None and not valid.all():
        scores["drawn_share"] = np.count_nonzero(valid) / valid.size
    return scores | {"voxel_ml": voxel_ml, "classes": classes}


def measure_voxel_ml(volume: Volume) -> float | None:
    """Return the volume of a voxel, or None for a 2D image or an unknown voxel size."""
    has_volume = volume.unit == "mm" and len(volume.shape) == 3
    return abs(float(np.linalg.det(volume.affine[:3, :3]))) / 1000 if has_volume else None


def _score_sizes(true: int, predicted: int, overlap: int, voxel_ml: float | None) -> Scores:
    return {
        "sensitivity": overlap / true if true else None,
        "precision": overlap / predicted if predicted else None,
        "volume_error": 100 * abs(predicted - true) / true if true else None,
        "volume_difference_ml": (predicted - true) * voxel_ml if voxel_ml and true + predicted else None,
    }


def find_bounding_boxes(structures: Sequence[Structure], masks: Sequence[Array]) -> list[tuple[slice, ...]]:
    """Return each class's bounding box over all the masks, for speed with many classes. () means the whole image."""
    if len(structures) <= _FEW_CLASSES or any(structure.bit is not None for structure in structures):
        return [()] * len(structures)
    boxes = []
    for mask in masks:
        values, indices = (np.arange(256), mask) if mask.dtype == np.uint8 else compact_ids(mask)
        found = zip(values[1:].tolist(), scipy.ndimage.find_objects(indices), strict=False)
        boxes.append({value: extent for value, extent in found if extent})
    extents = []
    for structure in structures:
        parts = [by_value[value] for by_value in boxes for value in structure.values if value in by_value]
        axes = zip(*parts or [(slice(0, 1),) * masks[0].ndim], strict=True)
        union = tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)
        extents.append(() if 0 in structure.values else union)
    return extents


def _score_surfaces(predicted: Array, truth: Array, affine: Array, tolerance: float) -> Scores:
    """Return surface Dice, HD95 and the mean distance, from each surface voxel's distance to the other surface."""
    surfaces = [_find_surface(mask) @ affine[:3, : mask.ndim].T for mask in (predicted, truth)]
    if not all(map(len, surfaces)):
        return {"surface_dice": 0.0 if any(map(len, surfaces)) else None, "hd95": None, "assd": None}
    distances = [
        scipy.spatial.KDTree(others).query(points, workers=-1 if len(points) > 50_000 else 1)[0]
        for points, others in (surfaces, surfaces[::-1])
    ]
    # A distance of exactly the tolerance is common on a grid, and headers are rounded to single precision.
    is_near = np.concatenate(distances) <= tolerance * (1 + 1e-5)
    hd95 = max(np.percentile(each, 95) for each in distances)
    return {"surface_dice": float(is_near.mean()), "hd95": float(hd95), "assd": float(np.concatenate(distances).mean())}


def _find_surface(mask: Array) -> Array:
    """Return the indices of the voxels that have a face outside the mask."""
    box = bounding_box(mask)
    if box is None:
        return np.zeros((0, mask.ndim))
    inside = mask[box.slices]
    return np.argwhere(inside & ~scipy.ndimage.binary_erosion(inside)) + box.start


def _in_plane_spacing(volume: Volume) -> float:
    """Return the in-plane spacing: the median in 3D. In 2D it is the larger, unless that looks like slice thickness."""
    spacings = sorted(size for size, length in zip(volume.spacing, volume.shape, strict=True) if length > 1)
    if len(spacings) == 3:
        return spacings[1]
    is_cut_across_slices = spacings[-1] > _ANISOTROPY_THRESHOLD * spacings[0]
    return spacings[0] if is_cut_across_slices else spacings[-1]


def summarise(cases: dict[str, Scores]) -> Scores:
    """Return the means over cases, which must have the same unit, and then over classes. None values are skipped."""
    tables = [case["classes"] for case in cases.values()]
    names = list(dict.fromkeys(name for table in tables for name in table))
    metrics = [metric for metric in METRICS if any(metric in row for table in tables for row in table.values())]
    by_class, overall = bootstrap(_table(cases.values(), names, "dice"), list_patients(cases))
    classes: dict[str, Scores] = {}
    for name, interval in zip(names, by_class, strict=True):
        rows = [table[name] for table in tables if name in table and table[name].get("drawn", True)]
        classes[name] = {metric: _mean(row[metric] for row in rows) for metric in metrics} | {
            "cases": sum(row["dice"] is not None for row in rows),
            "missed": sum(row["true_voxels"] > 0 == row["predicted_voxels"] for row in rows),
            "invented": sum(row["predicted_voxels"] > 0 == row["true_voxels"] for row in rows),
            "dice_interval": interval,
        }
        if any("true_lesions" in row for row in rows):
            counts = {
                key: sum(row.get(key, 0) for row in rows)
                for key in ("true_lesions", "found_lesions", "false_positives")
            }
            classes[name]["lesions"] = counts | rate_detection(*counts.values())
    scores = {"format": SCORES_FORMAT, "unit": next(iter(cases.values())).get("unit")}
    tolerances = [
        row.get("tolerance", case["tolerance"])
        for case in cases.values()
        if "tolerance" in case
        for row in case["classes"].values() or [{}]
    ]
    if tolerances:
        scores["tolerance"] = [min(tolerances), max(tolerances)]
    annotated_fractions = [case.get("drawn_share", 1) for case in cases.values()]
    if min(annotated_fractions) < 1:
        scores["drawn_share"] = fmean(annotated_fractions)
    scores["mean"] = {metric: _mean(row[metric] for row in classes.values()) for metric in metrics}
    scores["dice_interval"] = overall
    pairs = [(case["confidence"], mean_dice(case)) for case in cases.values() if "confidence" in case]
    pairs = [(confidence, dice) for confidence, dice in pairs if dice is not None]
    if pairs:
        scores["confidence_correlation"] = rank_correlation(np.array(pairs))
    return scores | {"classes": classes, "cases": cases}


def compare(first: Scores, other: Scores) -> Scores:
    """Return the paired Dice differences (first - other), wherever the ground truth contains the class."""
    names = list(dict.fromkeys([*first["classes"], *other["classes"]]))
    cases = first["cases"].values()
    deltas = _table(cases, names, "dice") - _table([other["cases"][name] for name in first["cases"]], names, "dice")
    deltas = np.where(_table(cases, names, "true_voxels") > 0, deltas, np.nan)
    by_class, overall = bootstrap(deltas, list_patients(first["cases"]))

    def row(values: Array, interval: Interval) -> Scores:
        values = values[np.isfinite(values)]
        counts = {"cases": len(values), "better": int((values > 0).sum()), "worse": int((values < 0).sum())}
        return {"difference": _mean(values.tolist()), "interval": interval} | counts

    classes = dict(zip(names, map(row, deltas.T, by_class), strict=True))
    case_means = [_mean(values[np.isfinite(values)].tolist()) for values in deltas]
    mean = row(np.array(case_means, float), overall) | {"difference": _mean(r["difference"] for r in classes.values())}
    invented = [sum(row["invented"] for row in side["classes"].values()) for side in (first, other)]
    by_case = dict(zip(first["cases"], case_means, strict=True))
    return {"mean": mean, "classes": classes, "invented": invented, "cases": by_case, "other": other}


def list_patients(cases: Mapping[str, Scores]) -> list[str]:
    """Return each case's patient. A case that has none is its own."""
    return [case.get("patient", name) for name, case in cases.items()]


def list_columns(cases: Sequence[Scores]) -> Columns:
    """Return every score that the classes have, with its value in each case."""
    columns = {}
    for name in cases[0]["classes"]:
        rows = [case["classes"][name] for case in cases]
        metrics = [metric for metric in (*METRICS, *FURTHER_METRICS) if any(metric in row for row in rows)]
        columns[name] = {metric: [row.get(metric) for row in rows] for metric in metrics}
    return columns


def mean_dice(case: Scores) -> float | None:
    """Return the mean Dice over the classes of one case."""
    return _mean(row["dice"] for row in case["classes"].values())


def _table(cases: Collection[Scores], names: Sequence[str], key: str) -> Array:
    rows = [[case["classes"].get(name, {}).get(key) for name in names] for case in cases]
    return np.array(rows, float).reshape(len(cases), len(names))


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
