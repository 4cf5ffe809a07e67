"""Score predicted counts by their errors, and draw the density beside the true points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageDraw

from segwright.data.annotations import Annotations, Points, find_points
from segwright.data.description import Description
from segwright.data.images.grids import match_grid
from segwright.data.labels.files import read_label_file
from segwright.data.labels.smoothing import require_sharp
from segwright.data.layouts.annotation_files import find_annotations
from segwright.data.layouts.annotation_formats import has_box_columns
from segwright.data.layouts.case_table import has_label_paths, is_table
from segwright.data.layouts.datasets import find_dataset, find_image_and_label_folders
from segwright.data.naming import index_by_stem, list_entries
from segwright.data.table import Table, read_table
from segwright.errors import Faults, InputError
from segwright.evaluation.evaluator import Pair, Request
from segwright.evaluation.table_evaluator import TableEvaluator, open_table, read_column
from segwright.inference.prediction import Prediction
from segwright.metrics.intervals import Measures
from segwright.metrics.scores import Scores, ScoringRules
from segwright.predictions.tables import read_table_entry
from segwright.reports.curves import Chart, History, chart, series
from segwright.reports.drawing import Legend, resize_smoothly, sheet
from segwright.reports.planes import choose_slice, is_in_slice, place_annotations, whole_plane
from segwright.volumes.box import Array
from segwright.volumes.formats.names import image_files, is_collection, stem
from segwright.volumes.ids import label_components
from segwright.volumes.reading import read
from segwright.volumes.saving import is_unedited_output
from segwright.volumes.volume import Volume

_GREEN = (40, 255, 90)
_DOT_RADIUS = 3.5


@dataclass(frozen=True)
class Count:
    """The predicted or true number of objects in an image."""

    value: float
    components: int | Path | None = None  # the predicted mask's number of components, or its file
    density: Volume | Path | None = None
    points: Points = field(default_factory=Points)  # the true objects on the file's axes, if they are known


class CountEvaluator(TableEvaluator):
    """Scores a predicted `Count` against the true `Count`."""

    measures: ClassVar = {
        "mae": "Mean absolute error",
        "rmse": "Root mean squared error",
        "bias": "Mean error, predicted - true",
        "components_mae": "Mean absolute error of the mask's components",
    }
    lower_is_better = True
    empty = Count(0.0)
    case_format = ".1f"
    pseudo_dice = "the Dice of the mask on a few fixed patches. It follows the training, but is not the count's error"

    def recognises(self, table: Table) -> bool:
        return super().recognises(table) and not has_box_columns(table)

    def read_predictions(self, table: Table) -> dict[str, Count]:
        for row, count in read_column(table, "count").items():
            if count < 0:
                raise InputError(f"{table.path}, row {row}: its count is below 0. Correct it.")
        folder = table.path.parent / "density"
        maps = index_by_stem(image_files(folder), []) if table.path.name == self.table_name and folder.is_dir() else {}
        masks = index_by_stem(image_files(table.path.parent), []) if read_table_entry(table.path) else {}
        counts = super().read_predictions(table)
        return {name: Count(count, masks.get(name), maps.get(name)) for name, count in counts.items()}

    def read_truth(self, request: Request, faults: Faults) -> Mapping[str, Any]:
        """Return the counts in a table of counts, or else count the points, boxes or objects in masks."""
        truth = request.truth
        if is_table(truth) and read_table(truth, "count".__eq__):
            return self.read_predictions(open_table(truth))
        annotations = find_annotations(truth, faults)
        if not annotations:
            threshold = request.known.threshold if request.given.threshold is None else request.given.threshold
            return {name: partial(_count_in_mask, path, threshold) for name, path in _find_masks(truth).items()}
        counts = {name: _count_objects(objects) for name, objects in annotations.labels.items()}
        # As in training, an image without a row in the annotation table has no objects.
        return dict.fromkeys(self.find_images(truth) if annotations.table else (), self.empty) | counts

    def convert_prediction(self, prediction: Prediction) -> Count:
        return Count(prediction.values["count"], prediction.values["components"], prediction.maps.get("density"))

    def convert_label(self, label: Annotations, image: Volume) -> Count:
        return _count_objects(label.to_file_axes(image))

    def score_case(self, predicted: Count, truth: Count, rules: ScoringRules) -> Scores:
        pieces = predicted.components
        if isinstance(pieces, Path):
            pieces = int(label_components(read(pieces).array[0] != 0).max()) if is_unedited_output(pieces) else None
        return {"true": truth.value, "predicted": predicted.value, "components": pieces}

    def compute_measures(self, cases: Sequence[Scores], weights: Array) -> Measures:
        table = [[case["true"], case["predicted"], case["components"]] for case in cases]
        true, predicted, pieces = np.array(table, float).T
        measures: Measures = {
            "mae": weights @ np.abs(predicted - true) / len(cases),
            "rmse": np.sqrt(weights @ (predicted - true) ** 2 / len(cases)),
            "bias": weights @ (predicted - true) / len(cases),
        }
        if np.isfinite(pieces).all():
            measures["components_mae"] = weights @ np.abs(pieces - true) / len(cases)
        return measures

    def quality(self, scores: Scores, name: str) -> float:
        return -abs(self.case_values(scores["cases"][name])["error"])

    def case_values(self, case: Scores) -> dict[str, Any]:
        error = case["predicted"] - case["true"]
        return {"true": case["true"], "predicted": case["predicted"], "error": error, "components": case["components"]}

    def describe(self, scores: Scores) -> str:
        return f"An image holds {np.mean([case['true'] for case in scores['cases'].values()]):.4g} objects on average."

    def training_charts(self, history: History) -> list[Chart | None]:
        lines = {side: series(history, "validation", "counts", side) for side in ("predicted", "true")}
        return [chart("Count on validation patches", lines)]

    def draw(self, pair: Pair, legend: Legend) -> Array:
        predicted, truth, image = pair
        assert image
        plane = whole_plane(image)
        points = place_annotations((truth or self.empty).points, image, plane)
        density = predicted.density
        if isinstance(density, Path):
            density = match_grid(read(density), image, (density, "its image"), trust_grid=None)
        density = whole_plane(density).image if density else None
        index = choose_slice(plane, [points], None if density is None else density[0].sum((1, 2)))
        picture = plane.enlarge(index)
        dotted = Image.fromarray(picture)
        for _, row, column in points[is_in_slice(points, index), 0].tolist():
            box = (column - _DOT_RADIUS, row - _DOT_RADIUS, column + _DOT_RADIUS, row + _DOT_RADIUS)
            ImageDraw.Draw(dotted).ellipse(box, _GREEN, "black")
        if density is not None:
            brightest = max(np.percentile(density, 99.9), density.max() / 4, 1e-9)
            opacity = resize_smoothly(density[0, index].clip(0) / brightest, plane.size).clip(0, 1)[..., None]
            picture = (picture * 0.75 * (1 - opacity) + opacity * _GREEN).astype(np.uint8)
        titles = [f"true: {truth.value:g}" if truth else "image", f"predicted: {predicted.value:.1f}"]
        return sheet([[np.asarray(dotted), picture]], titles)


def _count_objects(objects: Annotations) -> Count:
    return Count(len(objects), points=Points.at(objects.centres))


def _count_in_mask(path: Path, threshold: float | None) -> Count:
    mask = read_label_file(path, Description(overlap=False), threshold=threshold, remedy="--threshold VALUE")
    require_sharp(mask.array[0], (), path)
    return _count_objects(find_points(mask.array[0]).to_file_axes(mask))


def _find_masks(truth: Path) -> dict[str, Path]:
    if is_table(truth) or (truth.is_dir() and has_label_paths(truth / "cases.csv")):
        return {name: case.label for name, case in find_dataset(truth).cases.items()}
    if not is_collection(truth):
        return {stem(truth): truth}
    folders = find_image_and_label_folders(truth)
    return index_by_stem(list_entries(folders[1] if folders else truth))
