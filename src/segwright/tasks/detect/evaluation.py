"""Score predicted boxes by their average precision, and draw them beside the ground truth."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageDraw

from segwright.data.annotations import BoundingBoxes
from segwright.data.description import name_key
from segwright.data.layouts.annotation_files import find_annotations
from segwright.data.layouts.annotation_formats import has_box_columns, read_annotations
from segwright.data.table import Table
from segwright.errors import Faults, InputError, format_list
from segwright.evaluation.evaluator import Pair, Request
from segwright.evaluation.table_evaluator import TableEvaluator, merge_class_names
from segwright.inference.prediction import Prediction
from segwright.logs import log
from segwright.metrics.boxes import find_ignored_boxes, match_boxes
from segwright.metrics.intervals import Measures, mean_of_finite
from segwright.metrics.objects import THRESHOLDS
from segwright.metrics.scores import Scores, ScoringRules
from segwright.predictions.tables import read_table_entry
from segwright.reports.drawing import COLOURS, Legend, font, sheet
from segwright.reports.planes import choose_slice, is_in_slice, place_annotations, whole_plane
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_MIN_SCORE = 0.3  # only boxes with at least this score are shown, and count for a case's F1
_MIN_CAPTION_WIDTH = 24  # in pixels. Narrower boxes are shown without their score


class BoxEvaluator(TableEvaluator):
    """Scores predicted against true `BoundingBoxes`, both on the file's axes."""

    measures: ClassVar = {"map50": "mAP50", "map": "mAP50-95"}
    class_measures: ClassVar = {"ap50": "AP50", "ap": "AP50-95"}
    class_size = "True boxes"
    columns = ("class", "score", "x0", "y0", "x1", "y1")
    empty = BoundingBoxes()
    pseudo_dice = "the Dice of the boxes' centres on a few fixed patches. It follows the training, but is not mAP"

    def recognises(self, table: Table) -> bool:
        return has_box_columns(table)

    def read_predictions(self, table: Table) -> dict[str, Any]:
        entry = read_table_entry(table.path)  # a case without boxes has no row
        return dict.fromkeys(entry.cases if entry else (), self.empty) | read_annotations(table)

    def convert_prediction(self, prediction: Prediction) -> BoundingBoxes:
        return prediction.values["boxes"]

    def read_truth(self, request: Request, faults: Faults) -> Mapping[str, Any]:
        found = find_annotations(request.truth, faults)
        if not found or not found.are_boxes:
            raise InputError(f"{request.truth}: holds no boxes. Give Pascal VOC files, a COCO file or a table of them.")
        # As in training, an image without a row in the annotation table has no boxes.
        return dict.fromkeys(self.find_images(request.truth) if found.table else (), self.empty) | dict(found.labels)

    def add_empty_cases(self, predictions: dict[str, Any], truths: dict[str, Any], request: Request) -> None:
        """Treat a case that is missing from a table of boxes as empty, unless the table's cases are recorded."""
        without_truth = [name for name in predictions if name not in truths]
        missing = sorted(truths.keys() - predictions.keys())
        if not read_table_entry(request.predictions):
            if missing and not without_truth:
                names = format_list(missing)
                log.warning("%s has no row for %s. Their boxes count as missed.", request.predictions, names)
                predictions |= dict.fromkeys(missing, self.empty)
        elif 0 < len(without_truth) < len(predictions):
            found = find_annotations(request.truth, Faults())
            if found and found.table:
                names = format_list(without_truth)
                log.warning("%s has no row for %s. They count as holding nothing.", request.truth, names)
                truths |= dict.fromkeys(without_truth, self.empty)

    def find_classes(self, pairs: Collection[Pair], table: Path) -> list[str]:
        if len({boxes.corners.shape[2] for pair in pairs for boxes in (pair.predicted, pair.truth) if boxes}) > 1:
            raise InputError(
                f"{table}: its boxes and the true ones are not all 2D, or all 3D. Give z0 and z1 in both or neither."
            )
        true = [name for pair in pairs for name in pair.truth.names]
        return merge_class_names(true, [name for pair in pairs for name in pair.predicted.names], table)

    def convert_label(self, label: BoundingBoxes, image: Volume) -> BoundingBoxes:
        return label.to_file_axes(image)

    def score_case(self, predicted: BoundingBoxes, truth: BoundingBoxes, rules: ScoringRules) -> Scores:
        classes = {structure.name: _match_class(predicted, truth, structure.name) for structure in rules.structures}
        matches = []
        for row in classes.values():
            boxes = zip(row["scores"], row["hits"], _ignored_bits(row), strict=True)
            matches += [hits & 1 for score, hits, ignored in boxes if score >= _MIN_SCORE and not ignored & 1]
        true = len(truth) - sum(truth.difficult)
        total = len(matches) + true
        f1 = 2 * sum(matches) / total if total else None
        return {"true": true, "predicted": len(matches), "matched": sum(matches), "f1": f1, "classes": classes}

    def count_classes(self, cases: Sequence[Scores]) -> dict[str, int]:
        names = dict.fromkeys(name for case in cases for name in case["classes"])
        return {name: sum(row["true"] for row in _class_rows(cases, name)) for name in names}

    def compute_measures(self, cases: Sequence[Scores], weights: Array) -> Measures:
        names = self.count_classes(cases)
        measures: Measures = {}
        for name in names:
            precisions = _average_precisions(_class_rows(cases, name), weights)
            measures[name, "ap50"] = precisions[0]
            measures[name, "ap"] = np.mean(precisions, 0)
        for key in self.class_measures:
            measures[f"m{key}"] = mean_of_finite([measures[name, key] for name in names], len(weights))
        return measures

    def quality(self, scores: Scores, name: str) -> float:
        f1 = scores["cases"][name]["f1"]
        return 1 if f1 is None else f1

    def case_values(self, case: Scores) -> dict[str, Any]:
        return {key: case[key] for key in ("true", "predicted", "matched", "f1")}

    def describe(self, scores: Scores) -> str:
        return (
            "AP50 is the average precision of boxes that match at an IoU of 0.5: 1 is perfect. AP50-95 is its mean "
            f"over stricter matches. A case's own figures take the boxes that score {_MIN_SCORE} or more."
        )

    def draw(self, pair: Pair, legend: Legend) -> Array:
        predicted, truth, image = pair
        assert image
        plane = whole_plane(image)
        shown = predicted.select(np.array(predicted.scores) >= _MIN_SCORE)
        sides = [replace(truth or self.empty, scores=()), shown]
        corners = [place_annotations(boxes, image, plane) for boxes in sides]
        index = choose_slice(plane, corners)
        picture = plane.enlarge(index)
        panels = [_draw_boxes(picture, boxes, ends, index, legend) for boxes, ends in zip(sides, corners, strict=True)]
        titles = ["image" if truth is None else "true boxes", f"predicted, from {_MIN_SCORE}"]
        return sheet([panels], titles, legend.colours)


def _select_class(boxes: BoundingBoxes, name: str) -> BoundingBoxes:
    return boxes.select(np.array([name_key(each) == name_key(name) for each in boxes.names], bool))


def _match_class(predicted: BoundingBoxes, truth: BoundingBoxes, name: str) -> Scores:
    """Return the predicted boxes of one class, the best first, with a bit set for each IoU threshold that matches."""
    detections = _select_class(predicted, name)
    order = np.argsort(np.negative(detections.scores), kind="stable")
    corners = detections.corners[order]
    true = _select_class(truth, name)
    is_difficult = np.array(true.difficult or [False] * len(true), bool)
    crowds = _select_class(truth.crowds or BoundingBoxes(), name)
    is_hit = match_boxes(corners, true.corners[~is_difficult])
    is_ignored = find_ignored_boxes(corners, true.corners[is_difficult], crowds.corners) & ~is_hit
    bits = 1 << np.arange(len(THRESHOLDS))
    scores = [detections.scores[index] for index in order]
    row = {"true": int(np.count_nonzero(~is_difficult)), "scores": scores, "hits": (is_hit @ bits).tolist()}
    return row | {"excused": (is_ignored @ bits).tolist()} if is_ignored.any() else row


def _ignored_bits(row: Scores) -> list[int]:
    return row.get("excused", [0] * len(row["hits"]))


def _class_rows(cases: Sequence[Scores], name: str) -> list[Scores]:
    return [case["classes"].get(name, {"true": 0, "scores": [], "hits": []}) for case in cases]


def _average_precisions(rows: Sequence[Scores], weights: Array) -> list[Array]:
    """Return one class's average precision by IoU threshold and bootstrap sample, or NaN without any true box."""
    order = np.argsort([-score for row in rows for score in row["scores"]], kind="stable")
    hit_bits = np.array([bits for row in rows for bits in row["hits"]], int)[order]
    ignored_bits = np.array([bits for row in rows for bits in _ignored_bits(row)], int)[order]
    box_weights = weights[:, np.repeat(np.arange(len(rows)), [len(row["hits"]) for row in rows])[order]]
    true = weights @ [row["true"] for row in rows]
    running = box_weights.cumsum(1)
    precisions = []
    for bit in range(len(THRESHOLDS)):
        counted = (box_weights * (~ignored_bits >> bit & 1)).cumsum(1) if ignored_bits.any() else running
        is_hit = (hit_bits >> bit & 1) > 0
        precision = box_weights[:, is_hit].cumsum(1) / np.maximum(counted[:, is_hit], 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        precisions.append((envelope * box_weights[:, is_hit]).sum(1) / np.where(true > 0, true, np.nan))
    return precisions


def _draw_boxes(picture: Array, boxes: BoundingBoxes, corners: Array, index: int, legend: Legend) -> Array:
    colours = {name_key(name): colour for name, colour in legend.colours.items()}
    canvas = Image.fromarray(picture)
    pen = ImageDraw.Draw(canvas)
    for n in np.flatnonzero(is_in_slice(corners, index)).tolist():
        (_, top, left), (_, bottom, right) = corners[n].tolist()
        colour = colours.get(name_key(boxes.names[n]), COLOURS[-1])
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        if boxes.scores and right - left > _MIN_CAPTION_WIDTH:
            text = f"{boxes.scores[n]:.2f}"
            pen.text((left + 3, top + 1), text, "white", font(), stroke_width=1, stroke_fill="black")
    return np.asarray(canvas)
