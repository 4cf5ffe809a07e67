"""Score masks of object ids: by matching their objects, and as one class."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from segwright.data.labels.objects import FILLED_FRACTION, IGNORED_ID, renumber_objects
from segwright.data.labels.scheme import Structure, list_structures
from segwright.data.labels.smoothing import require_sharp
from segwright.data.object_classes import read_object_classes, vote_on_classes
from segwright.errors import format_list
from segwright.evaluation.evaluator import Pair
from segwright.evaluation.mask_evaluator import MaskEvaluator, difference_cells, note_annotated
from segwright.evaluation.mask_pairs import MaskPairs
from segwright.logs import log
from segwright.metrics.intervals import Interval, bootstrap
from segwright.metrics.objects import THRESHOLDS, Contingency
from segwright.metrics.scores import Scores, ScoringRules, compare, list_patients, mean_dice
from segwright.metrics.statistics import Columns
from segwright.predictions.tables import read_class_column
from segwright.reports import page
from segwright.reports.drawing import Legend, sheet
from segwright.reports.overlays import draw_overlays
from segwright.reports.tables import format_interval, format_number, format_table
from segwright.tasks.instances.classes import count_by_class, pool_classes, score_detection
from segwright.tasks.instances.prediction import InstancePrediction
from segwright.volumes.box import Array
from segwright.volumes.frames import count_time_points
from segwright.volumes.ids import compact_ids, find_touching_voxels
from segwright.volumes.volume import ObjectMask, Volume, get_classes

_TITLES = {
    "accuracy_50": "Accuracy at IoU 0.5",
    "accuracy_75": "Accuracy at IoU 0.75",
    "accuracy": "Accuracy, mean of IoU 0.5 to 0.95",
    "precision_50": "Precision at IoU 0.5",
    "recall_50": "Recall at IoU 0.5",
    "f1_50": "F1 at IoU 0.5",
    "ap75": "AP75",
    "panoptic_quality": "Panoptic quality",
    "aji": "AJI",
    "adapted_rand_error": "Adapted Rand error",
    "voi_split": "VOI split",
    "voi_merge": "VOI merge",
}
_HOW_TO_READ = (
    "Accuracy is the matched objects, over those that are matched, missed or extra: 1 is perfect, as it is for AP75, "
    "panoptic quality and AJI. For the Rand error and for VOI, in bits, 0 is perfect. Split grows as true objects "
    "are cut up, and merge as they are joined. The next table takes all objects as one class."
)
_FRAME_OFFSET = 2**32
_BY_CLASS = "Over the objects of all cases. A match needs an IoU above 0.5 and the right class."


class ObjectEvaluator(MaskEvaluator):
    """Scores instance masks, in which negative true ids are ignored. The object scores are under the key `objects`."""

    def read_pair(self, masks: MaskPairs, name: str) -> tuple[Volume, Volume]:
        predicted_path, truth_path = masks.paths[name]
        predicted = masks.read_prediction(predicted_path)
        truth = masks.read_truth(truth_path)
        require_sharp(truth.array[0], masks.description.values, truth_path)
        frames = max(map(count_time_points, (predicted, truth)))
        in_frames = [_separate_frames(mask, frames, masks.description.ignore) for mask in (predicted, truth)]
        true_ids = truth.holding(renumber_objects(in_frames[1].array[0], masks.description.ignore)[None])
        ids = predicted.holding(renumber_objects(in_frames[0].array[0], None)[None])
        true_classes = read_object_classes(truth_path, truth, true_ids, masks.description)
        listed = read_class_column(predicted_path.parent / InstancePrediction.case_table_folder / f"{name}.csv")
        names = {number + frame * _FRAME_OFFSET: each for (number, frame), each in listed.items()}
        classes = vote_on_classes(ids, in_frames[0], names) if listed else {}
        classes = classes or read_object_classes(predicted_path, predicted, ids, masks.description)
        ids, true_ids = masks.align(name, ids, true_ids)
        return ObjectMask.of(ids, classes), ObjectMask.of(true_ids, true_classes)

    def score_pairs(self, masks: MaskPairs) -> tuple[dict[str, Scores], Sequence[Structure]]:
        masks.description = replace(masks.description, overlap=False)
        if masks.request.known.threshold is not None:  # the model's threshold was for its labels, and would erase ids
            masks.prediction_threshold = None
        structures = list_structures({1}, masks.description.merge_objects())
        rules = ScoringRules(structures, surfaces=True, tolerance=masks.request.tolerance)
        return {name: self.score_case(*self.read_pair(masks, name), rules) for name in masks.paths}, structures

    def score_case(self, predicted: Volume, truth: Volume, rules: ScoringRules) -> Scores:
        foreground = Structure(name=rules.structures[-1].name, values=(1,))
        rules = rules._replace(structures=[foreground], ignore=IGNORED_ID, drawn=None)
        merged = [ids.holding(np.sign(ids.array).astype(np.int8)) for ids in (predicted, truth)]
        scores = super().score_case(merged[0], merged[1], rules)
        table = Contingency(truth.array, np.maximum(predicted.array, 0))
        objects = score_objects(table)
        if get_classes(truth) or get_classes(predicted):
            objects["classes"] = count_by_class(table, get_classes(truth), get_classes(predicted))
        return scores | {"objects": objects}

    def summarise(self, cases: dict[str, Scores]) -> Scores:
        """Return the means over the cases that have a score. `headline` names the metric that suits these objects."""
        rows = [case["objects"] for case in cases.values()]
        table = np.array([[row.get(key) for key in _TITLES] for row in rows], float)
        is_filled = np.median([row["filled"] for row in rows]) > FILLED_FRACTION
        objects: Scores = {"headline": "adapted_rand_error" if is_filled else "accuracy_50"}
        for key, column in zip(_TITLES, table.T, strict=True):
            objects[key] = float(np.nanmean(column)) if np.isfinite(column).any() else None
        objects["intervals"] = dict(zip(_TITLES, bootstrap(table, list_patients(cases))[0], strict=True))
        objects |= {side: sum(row[side] for row in rows) for side in ("true", "predicted")}
        objects["matched"] = {key: sum(row["matched"][key] for row in rows) for key in rows[0]["matched"]}
        classes = pool_classes(row.get("classes", {}) for row in rows)
        if all(any(row[side] for row in classes.values()) for side in ("true", "predicted")) and len(classes) > 1:
            objects["classes"] = classes
            if not any(row["true"] and row["predicted"] for row in classes.values()):
                log.warning("No class has one name in the truth and in the predictions: %s.", format_list(classes, 8))
        return {"objects": objects} | super().summarise(cases)

    def compare(self, first: Scores, other: Scores) -> Scores:
        """Compare the headline, as if it were the Dice of one class."""

        def convert_to_dice(scores: Scores) -> Scores:
            rescored = scores | {"objects": first["objects"]}  # use the first scores' headline metric for both
            cases = {}
            for name, case in scores["cases"].items():
                (row,) = case["classes"].values()
                cases[name] = case | {"classes": {"objects": row | {"dice": self.quality(rescored, name)}}}
            (row,) = scores["classes"].values()
            return {"classes": {"objects": row}, "cases": cases}

        measure = "Rand F-score" if self.is_error(first) else _TITLES["accuracy_50"]
        extras = {"other": other, "measure": measure, "statistics": self.compare_statistics(first, other)}
        return compare(convert_to_dice(first), convert_to_dice(other)) | extras

    def list_columns(self, cases: Sequence[Scores]) -> Columns:
        ((name, columns),) = super().list_columns(cases).items()
        return {name: {**{key: [case["objects"].get(key) for case in cases] for key in _TITLES}, **columns}}

    def headline(self, scores: Scores) -> tuple[str, float | None, Interval]:
        objects = scores["objects"]
        key = objects["headline"]
        return _TITLES[key], objects[key], objects["intervals"][key]

    def quality(self, scores: Scores, name: str) -> float | None:
        value = scores["cases"][name]["objects"][scores["objects"]["headline"]]
        return 1 - value if value is not None and self.is_error(scores) else value

    def is_error(self, scores: Scores) -> bool:
        return scores["objects"]["headline"] == "adapted_rand_error"

    def make_legend(self, classes: Sequence[Structure], palette: Sequence[str], ignore: int | None) -> Legend:
        return Legend(classes, ignore=IGNORED_ID, objects=True)

    def draw(self, pair: Pair, legend: Legend) -> Array:
        """Draw each object in its own colour and, if the objects have classes, again in its class's."""
        by_object = super().draw(pair, legend)
        sides = {"truth": pair.truth, "prediction": pair.predicted}
        masks = {side: mask for side, mask in sides.items() if mask is not None}
        names = sorted({name for mask in masks.values() for name in get_classes(mask).values()})
        if len(names) < 2:
            return by_object
        assert pair.image
        by_class = {side: _colour_by_class(mask, names) for side, mask in masks.items()}
        structures = [Structure(name=name, values=(value,)) for value, name in enumerate(names, 1)]
        return sheet([[by_object], [draw_overlays(pair.image, by_class, Legend(structures))]])

    def format_means(self, scores: Scores) -> str:
        objects = scores["objects"]
        rows = [[note_annotated("Objects", scores), "Mean", "95% interval"], *_mean_rows(objects, ".4f")]
        table = format_table(rows if any(objects["intervals"].values()) else [row[:2] for row in rows], 1)
        text = f"{_describe_matches(objects)} Accuracy is TP / (TP + FP + FN)."
        if "classes" in objects:
            text += f"\n\n{format_table(_class_rows(objects), 1)}\n{_BY_CLASS}"
        return f"{super().format_means(scores)}\n\n{table}\n{text}"

    def format_cases(self, scores: Scores) -> str:
        keys = ("accuracy_50", "ap75", "adapted_rand_error", "voi_split", "voi_merge")
        rows = [["Case", "True", "Predicted", *(_TITLES[key] for key in keys)]]
        for name, case in scores["cases"].items():
            row = case["objects"]
            rows.append([name, str(row["true"]), str(row["predicted"]), *(format_number(row[k], ".4f") for k in keys)])
        return format_table(rows, 1)

    def csv_cells(self, case: Scores) -> dict[str, Any]:
        row = case["objects"]
        return {"true_objects": row["true"], "predicted_objects": row["predicted"]} | {
            key: row.get(key) for key in _TITLES
        }

    def summary_sections(self, scores: Scores, legend: Legend) -> list[page.Section]:
        objects = scores["objects"]
        rows = [[title, page.bold(mean), interval] for title, mean, interval in _mean_rows(objects, ".3f")]
        table = page.Table("objects", ["Objects", "Mean of the cases", "95% interval"], rows)
        blocks: list[page.Block] = [page.Text(_describe_matches(objects)), table, page.Text(_HOW_TO_READ, "faint")]
        if "classes" in objects:
            header, *rows = _class_rows(objects)
            blocks[2:2] = [page.Table("types", header, rows), page.Text(_BY_CLASS, "faint")]
        return [page.Section(blocks), *super().summary_sections(scores, legend)]

    def case_cells(self, scores: Scores, name: str) -> list[tuple[str, str]]:
        case = scores["cases"][name]
        cells = [("True objects", str(case["objects"]["true"])), ("Predicted", str(case["objects"]["predicted"]))]
        cells += [(title, format_number(case["objects"].get(key))) for key, title in _TITLES.items()]
        return [*cells, ("Dice", format_number(mean_dice(case))), *difference_cells(scores, name)]

    def describe_case(self, scores: Scores, name: str) -> str:
        key = scores["objects"]["headline"]
        return f"{_TITLES[key]}: {format_number(scores['cases'][name]['objects'][key])}"


def _colour_by_class(mask: Volume, names: list[str]) -> Volume:
    classes = get_classes(mask)
    ids, indices = compact_ids(mask.array)
    values = [names.index(classes[number]) + 1 if number in classes else 0 for number in ids.tolist()]
    return mask.holding(np.array(values, np.uint8)[indices] * ~find_touching_voxels(indices[0]))


def _separate_frames(mask: Volume, frames: int, ignore: int | None) -> Volume:
    """Return a movie's mask with other ids in each frame, so that a cell is scored in each, linked or not."""
    if frames == 1 or mask.shape[0] % frames:
        return mask
    offsets = np.repeat(np.arange(frames) * _FRAME_OFFSET, mask.shape[0] // frames)[:, None, None]
    return mask.holding(np.where((mask.array > 0) & (mask.array != ignore), mask.array + offsets, mask.array))


def score_objects(table: Contingency) -> Scores:
    """Return the scores of one case's objects."""
    true, predicted = table.counts
    split, merge = table.variation_of_information()
    return {
        "true": true,
        "predicted": predicted,
        "matched": {f"{threshold:g}": table.matches(threshold) for threshold in THRESHOLDS},
        "filled": float(table.true_sizes[1:].sum() / max(table.voxels.sum(), 1)),
        "accuracy_50": table.accuracy(0.5),
        "accuracy_75": table.accuracy(0.75),
        "accuracy": fmean(table.accuracy(threshold) or 0 for threshold in THRESHOLDS) if true + predicted else None,
        **score_detection(true, predicted, table.matches(0.5)),
        "ap75": table.average_precision(),
        "panoptic_quality": table.panoptic_quality(),
        "aji": table.aggregated_jaccard(),
        "adapted_rand_error": table.adapted_rand_error(),
        "voi_split": split,
        "voi_merge": merge,
    }


def _mean_rows(objects: Scores, form: str) -> list[list[str]]:
    intervals = objects["intervals"]
    return [[_TITLES[key], format_number(objects[key], form), format_interval(intervals[key])] for key in intervals]


def _class_rows(objects: Scores) -> list[list[str]]:
    rows = [["Class", "True", "Predicted", "Precision", "Recall", "F1", "Panoptic quality"]]
    for name, row in objects["classes"].items():
        scores = (format_number(row[key]) for key in ("precision_50", "recall_50", "f1_50", "panoptic_quality"))
        rows.append([name, str(row["true"]), str(row["predicted"]), *scores])
    return rows


def _describe_matches(objects: Scores) -> str:
    matched = objects["matched"]["0.5"]
    return f"{objects['true']} true objects, {objects['predicted']} predicted, {matched} matched at IoU 0.5."
