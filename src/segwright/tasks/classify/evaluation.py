"""Score the predicted classes of images or texts by accuracy, recall, F1 and AUC."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from segwright.data.description import name_key
from segwright.data.image_labels import read_label_column
from segwright.data.layouts.annotation_formats import has_box_columns, parse_class
from segwright.data.table import Table, column_name
from segwright.errors import Faults, InputError
from segwright.evaluation.evaluator import Pair, Request
from segwright.evaluation.table_evaluator import TableEvaluator, merge_class_names, read_column, rows_by_case
from segwright.inference.prediction import Prediction
from segwright.metrics.intervals import Measures, mean_of_finite
from segwright.metrics.scores import Scores, ScoringRules
from segwright.predictions.tables import read_table_entry
from segwright.reports import page
from segwright.reports.drawing import Legend
from segwright.reports.planes import draw_titled
from segwright.tasks.classify.prediction import PROBABILITY_PREFIX
from segwright.texts.records import name_rows, read_records
from segwright.volumes.box import Array

_MAX_CONFUSION_CLASSES = 30
_PICTURES_AT_EACH_END = 4


class ClassEvaluator(TableEvaluator):
    """Scores a predicted `class` with its `probabilities`, as a dict, against the name of the true class."""

    measures: ClassVar = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC", "f1": "F1"}
    class_measures: ClassVar = {"recall": "Recall", "f1": "F1", "auc": "AUC"}
    columns = ("class",)
    empty: Any = {"class": "", "probabilities": {}}  # noqa: RUF012
    curve_name = "F1"
    pseudo_dice = "the mean over the classes, on a few fixed batches"

    def recognises(self, table: Table) -> bool:
        return super().recognises(table) and "count" not in table.columns and not has_box_columns(table)

    def read_predictions(self, table: Table) -> dict[str, Any]:
        names = table.column("class") or {}
        for row, name in names.items():
            if not name:
                raise InputError(f"{table.path}, row {row}: has no class. Fill it in, or remove the row.")
        spellings = {column_name(PROBABILITY_PREFIX + name): name for name in names.values()}
        columns = {
            spellings.get(column, column.removeprefix(PROBABILITY_PREFIX)): read_column(table, column)
            for column in table.columns
            if column.startswith(PROBABILITY_PREFIX)
        }
        predictions = {}
        for case, row in rows_by_case(table).items():
            probabilities = {name: cells[row] for name, cells in columns.items()}
            predictions[case] = {"class": parse_class(names[row]), "probabilities": probabilities}
        return predictions

    def read_truth(self, request: Request, faults: Faults) -> Mapping[str, Any]:
        entry = read_table_entry(request.predictions)
        if not (entry and entry.field and request.truth.is_file()):
            return super().read_truth(request, faults)
        records, _ = read_records(request.truth, entry.field)
        labels = read_label_column(records, request.target or entry.target, name_rows(records), faults)
        return {name: label.value for name, label in labels.items()}

    def find_classes(self, pairs: Collection[Pair], table: Path) -> list[str]:
        return merge_class_names([pair.truth for pair in pairs], [pair.predicted["class"] for pair in pairs], table)

    def convert_prediction(self, prediction: Prediction) -> Mapping[str, Any]:
        return prediction.values

    def score_case(self, predicted: Mapping[str, Any], truth: str, rules: ScoringRules) -> Scores:
        spellings = {name_key(structure.name): structure.name for structure in rules.structures}
        by_column = {name_key(column_name(name)): name for name in spellings.values()} | spellings
        return {
            "true": spellings.get(name_key(truth), truth),
            "predicted": spellings.get(name_key(predicted["class"]), predicted["class"]),
            "probabilities": {by_column.get(name_key(name), name): p for name, p in predicted["probabilities"].items()},
        }

    def count_classes(self, cases: Sequence[Scores]) -> dict[str, int]:
        counts = Counter(case["true"] for case in cases)
        return {name: counts[name] for name in sorted({*counts, *(case["predicted"] for case in cases)})}

    def compute_measures(self, cases: Sequence[Scores], weights: Array) -> Measures:
        true = np.array([case["true"] for case in cases])
        predicted = np.array([case["predicted"] for case in cases])
        names = self.count_classes(cases)
        measures: Measures = {"accuracy": weights @ (true == predicted) / len(cases)}
        for name in names:
            positives = weights @ (true == name)
            correct = weights @ ((true == name) & (predicted == name))
            scores = [case["probabilities"].get(name, 0 if case["probabilities"] else np.nan) for case in cases]
            measures[name, "recall"] = correct / positives
            measures[name, "f1"] = 2 * correct / (positives + weights @ (predicted == name))
            measures[name, "auc"] = _compute_auc(np.array(scores), true == name, weights)
        for mean, key in (("balanced_accuracy", "recall"), ("auc", "auc"), ("f1", "f1")):
            measures[mean] = mean_of_finite([measures[name, key] for name in names], len(weights))
        return measures

    def summarise(self, cases: dict[str, Scores]) -> Scores:
        scores = super().summarise(cases)
        classes = scores["classes"]
        pairs = Counter((case["true"], case["predicted"]) for case in cases.values())
        scores["confusion"] = {true: {predicted: pairs[true, predicted] for predicted in classes} for true in classes}
        scores["commonest"] = max(row["true"] for row in classes.values()) / len(cases)
        return scores

    def quality(self, scores: Scores, name: str) -> float:
        case = scores["cases"][name]
        return (case["true"] == case["predicted"]) + case["probabilities"].get(case["true"], 0)

    def case_values(self, case: Scores) -> dict[str, Any]:
        probability = case["probabilities"].get(case["true"])
        return {"true": case["true"], "predicted": case["predicted"], "probability_of_true": probability}

    def describe(self, scores: Scores) -> str:
        return f"Guessing their commonest class would have an accuracy of {scores['commonest']:.3f}."

    def summary_tables(self, scores: Scores) -> list[page.Table]:
        tables = super().summary_tables(scores)
        confusion = scores["confusion"]
        if len(confusion) <= _MAX_CONFUSION_CLASSES:
            rows = [
                [true, *(page.bold(str(count)) if name == true else str(count) for name, count in row.items())]
                for true, row in confusion.items()
            ]
            tables.insert(2, page.Table("confusion", ["True \\ predicted", *confusion], rows))
        return tables

    def choose_pictures(self, scores: Scores) -> dict[str, str]:
        ranked = self.rank_cases(scores)
        captions = {}
        for name in (*ranked[:_PICTURES_AT_EACH_END], *ranked[-_PICTURES_AT_EACH_END:]):
            case = scores["cases"][name]
            captions[name] = f"{'Right' if case['true'] == case['predicted'] else 'Wrong'}: {name} is {case['true']}"
        return captions

    def draw(self, pair: Pair, legend: Legend) -> Array:
        assert pair.image
        probabilities = pair.predicted["probabilities"].values()
        confidence = f" {max(probabilities):.2f}" if probabilities else ""
        return draw_titled(pair.image, pair.predicted["class"] + confidence)


def _compute_auc(scores: Array, is_positive: Array, weights: Array) -> Array:
    """Return for each sample the probability that a positive case scores above a negative one. A tie counts half."""
    if np.isnan(scores).any():
        return np.full(len(weights), np.nan)
    order = np.argsort(scores[~is_positive])
    negatives = scores[~is_positive][order]
    below = np.pad(weights[:, ~is_positive][:, order].cumsum(1), ((0, 0), (1, 0)))
    left = np.searchsorted(negatives, scores[is_positive], "left")
    right = np.searchsorted(negatives, scores[is_positive], "right")
    positives = weights[:, is_positive]
    return (positives * (below[:, left] + below[:, right])).sum(1) / (2 * positives.sum(1) * below[:, -1])
