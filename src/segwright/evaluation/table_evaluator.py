"""Score predictions that are rows of a table, such as a number or a class for each image."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from segwright.data.description import class_spellings
from segwright.data.images.loading import read_image
from segwright.data.labels.scheme import LabelScheme, Structure
from segwright.data.layouts.annotation_formats import CASE_COLUMNS, case_name, first_column, read_numbers
from segwright.data.layouts.case_table import is_table
from segwright.data.table import Table, column_name, read_table
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError, format_list
from segwright.evaluation.caveats import find_caveat_facts
from segwright.evaluation.evaluator import Evaluation, Evaluator, Pair, Request, find_evaluator
from segwright.inference.prediction import Prediction
from segwright.logs import log
from segwright.metrics.intervals import Interval, Measures, judge_difference, percentile_interval, resample
from segwright.metrics.scores import SCORES_FORMAT, Scores, ScoringRules
from segwright.plugins import iterate_tasks, load_plugin
from segwright.predictions.tables import read_table_entry
from segwright.reports import page
from segwright.reports.drawing import Legend
from segwright.reports.planes import draw_titled
from segwright.reports.tables import format_interval, format_number, format_table
from segwright.volumes.box import Array
from segwright.volumes.saving import was_edited
from segwright.volumes.volume import Volume

_FORMULA_GUARD = re.compile(r"^'(?=\s*[=+@-])")
_NUMBER = re.compile(r"[-+\u2212]?([\d.,]+(e[-+]?\d+)?|nan|inf)|", re.IGNORECASE)  # or an empty cell


class TableEvaluator(Evaluator):
    """The evaluator of a task whose predictions are a table. It supplies intervals, comparison, tables, CSV and page.

    Set `measures` and write `score_case`. It gets the cell of the one column, or a list of several, and the label. It
    returns `true`, `predicted`, and a value under the key of each measure, which is then averaged over the cases.
    """

    measures: ClassVar[Mapping[str, str]]  # each measure's title, by its key. The first is the headline
    lower_is_better = False
    columns: Sequence[str] = ()  # the required columns. By default, those of the task's prediction part
    empty: Any = None  # what a case with no prediction is taken to predict, as a failure. By default, 0 in each column
    class_measures: ClassVar[Mapping[str, str]] = {}  # the titles of the measures that each class has
    class_size = "Cases"  # the title of what `count_classes` counts
    case_format = ".3f"
    summary_seconds = 0.8

    def __init__(self, task: str) -> None:
        super().__init__(task)
        prediction = load_plugin("tasks", task).prediction
        self.table_name: str = prediction.table
        self.columns = self.columns or prediction.columns

    def recognises(self, table: Table) -> bool:
        """Return whether a table has this task's columns."""
        return all(column_name(column) in table.columns for column in self.columns)

    def read_predictions(self, table: Table) -> dict[str, Any]:
        """Return each case's prediction. By default that is the cell of the one column, or a list of several."""
        columns = [_read_numbers_or_text(table, column_name(column)) for column in self.columns]
        return {name: _unwrap_single([cells[row] for cells in columns]) for name, row in rows_by_case(table).items()}

    def read_truth(self, request: Request, faults: Faults) -> Mapping[str, Any]:
        """Return each case's ground truth, or a function that reads it. By default the `labels` part finds them."""
        entry = read_table_entry(request.predictions)
        target = request.target or (entry.target if entry else None)
        return load_plugin("tasks", self.task).labels.find_truth(request.truth, target, faults)

    def find_images(self, truth: Path) -> Mapping[str, Sequence[Path]]:
        """Return the files of each image beside the ground truth, or {} if they cannot be found."""
        with suppress(InputError):
            return find_labels(self.task).find_images(truth)
        return {}

    def add_empty_cases(self, predictions: dict[str, Any], truths: dict[str, Any], request: Request) -> None:
        """Add the cases that either side omits for having no objects, if the task's tables omit such cases."""

    def find_classes(self, pairs: Collection[Pair], table: Path) -> list[str]:
        """Return the names of the classes in the pairs, for a task that has classes."""
        return []

    def convert_prediction(self, prediction: Prediction) -> Any:
        return _unwrap_single([prediction.values[column] for column in self.columns])

    def open_predictions(self, folder: Path, labels: LabelScheme) -> Callable[[str, Volume], Any]:
        table = folder / self.table_name
        predictions = self.read_predictions(open_table(table)) if table.is_file() else {}
        return lambda name, image: predictions.get(name)

    def score_files(self, request: Request) -> Evaluation:
        table = request.predictions
        if request.tolerance is not None or request.given.model_fields_set - {"task", "threshold"}:
            raise InputError("The tolerance, spacing, background, ignore and grid are for masks. Leave them out.")
        if not request.truth.exists():
            raise InputError(f"{request.truth}: does not exist. Give the true labels, or their data folder.")
        predictions = self.read_predictions(open_table(table))
        truths = self._match_truths(request, predictions)
        without_truth = [name for name in predictions if name not in truths]
        self.add_empty_cases(predictions, truths, request)
        if predictions.keys() - truths.keys():
            names = format_list(without_truth)
            raise InputError(f"{request.truth}: holds no truth for {names}. A prediction and its truth share a name.")
        pairs = {name: Pair(predicted, _resolve(truths[name])) for name, predicted in predictions.items()}
        if not pairs:
            raise InputError(f"{table}: has no rows, so there is nothing to score.")
        rules = ScoringRules(number_classes(self.find_classes(pairs.values(), table)))
        cases = {name: self.score_case(pairs[name].predicted, pairs[name].truth, rules) for name in sorted(pairs)}

        def count_as_failures(missing: Sequence[str]) -> Scores:
            empty = _unwrap_single([0.0] * len(self.columns)) if self.empty is None else self.empty
            failed = {name: self.score_case(empty, _resolve(truths[name]), rules) for name in missing}
            title, value, _ = self.headline(self.summarise(cases | failed))
            return {"measure": title, "value": value or 0}

        missing = sorted(truths.keys() - pairs.keys())
        scores = self.summarise(cases)
        scores |= find_caveat_facts(request, dict.fromkeys(cases, table), missing, count_as_failures)
        if without_truth:
            scores["without_truth"] = without_truth
        if was_edited(table):
            scores["edited_table"] = True
        named = find_labels(self.task).find_images(request.images) if request.images else None
        find_images = cache(lambda: named or self.find_images(request.truth))

        def load_pair(name: str) -> Pair:
            files = find_images().get(name) or find_images().get(f"{name}_0000")
            if not files:
                raise InputError("--images gives the folder of the images.")
            return pairs[name]._replace(image=read_image(files))

        return Evaluation(scores, Legend(rules.structures), load_pair)

    def _match_truths(self, request: Request, predicted: Collection[str]) -> dict[str, Any]:
        """Return each ground truth by its prediction's name, or by its own name if it has no prediction."""
        errors = Faults()
        found = self.read_truth(request, errors)
        errors.refuse()
        truths = {case_name(name): truth for name, truth in found.items()}
        truths |= {name: found[name] for name in predicted if name in found}
        matched = {}
        missing = set(truths)
        for name in predicted:
            spellings = (name, case_name(name), f"{name}_0000", name.removesuffix("_0000"))
            match = next(filter(truths.__contains__, spellings), None)
            if match:
                matched[name] = truths[match]
                missing -= {match, case_name(match)}
        return matched | {name: truths[name] for name in missing}

    def compute_measures(self, cases: Sequence[Scores], weights: Array) -> Measures:
        """Return the measures of each bootstrap sample. By default each is the mean of the per-case values.

        `weights` has the shape (samples, cases), and says how often each case occurs in each sample.
        """
        return {key: weights @ [case[key] for case in cases] / len(cases) for key in self.measures}

    def count_classes(self, cases: Sequence[Scores]) -> dict[str, int]:
        """Return the number of ground-truth items of each class, for a task that has `class_measures`."""
        return {}

    def summarise(self, cases: dict[str, Scores]) -> Scores:
        rows = list(cases.values())
        means = {}
        intervals = {}
        classes: dict[str, Scores] = {name: {"true": count} for name, count in self.count_classes(rows).items()}
        for key, values in resample(self.compute_measures, rows).items():
            if isinstance(key, str):
                means[key] = _finite(values[0])
                intervals[key] = percentile_interval(values[1:])
            else:
                name, measure = key
                classes[name] |= {measure: _finite(values[0]), f"{measure}_interval": percentile_interval(values[1:])}
        header = {"format": SCORES_FORMAT, "task": self.task, "headline": next(iter(self.measures))}
        return header | {"mean": means, "intervals": intervals, "classes": classes, "cases": cases}

    def compare(self, first: Scores, other: Scores) -> Scores:
        first_values = resample(self.compute_measures, list(first["cases"].values()))
        other_values = resample(self.compute_measures, [other["cases"][name] for name in first["cases"]])
        means = {}
        for key in filter(other_values.__contains__, first["mean"]):
            deltas = first_values[key] - other_values[key]
            means[key] = {"difference": _finite(deltas[0]), "interval": percentile_interval(deltas[1:])}
        return {"mean": means, "other": other}

    def headline(self, scores: Scores) -> tuple[str, float | None, Interval]:
        key = scores["headline"]
        return self.measures[key], scores["mean"][key], scores["intervals"][key]

    def quality(self, scores: Scores, name: str) -> float:
        value = scores["cases"][name][scores["headline"]]
        return -value if self.lower_is_better else value

    def missed_classes(self, scores: Scores) -> list[str]:
        return [name for name, row in scores["classes"].items() if row[next(iter(self.class_measures))] == 0]

    def case_values(self, case: Scores) -> dict[str, Any]:
        """Return a case's row in the tables of cases, by its columns. By default that is all of its scores."""
        return case

    def describe(self, scores: Scores) -> str:
        """Return a sentence or two that help to read the measures."""
        return ""

    def summary_tables(self, scores: Scores) -> list[page.Table]:
        """Return the tables of means, for both the terminal and the page."""
        intervals = {key: format_interval(ends) for key, ends in scores["intervals"].items()}
        rows = [[self.measures[key], format_number(value), intervals[key]] for key, value in scores["mean"].items()]
        tables = [page.Table("overall", ["Measure", "Value", "95% interval"], rows)]
        if scores["classes"]:
            first, *others = self.class_measures
            rows = []
            for name, row in scores["classes"].items():
                cells = [name, str(row["true"]), format_number(row[first]), format_interval(row[f"{first}_interval"])]
                rows.append([*cells, *(format_number(row[key]) for key in others)])
            titles = list(self.class_measures.values())
            header = ["Class", self.class_size, titles[0], "95% interval", *titles[1:]]
            tables.append(page.Table("classes", header, rows))
        if "comparison" in scores:
            rows = []
            for key, row in scores["comparison"]["mean"].items():
                means = [format_number(side["mean"][key]) for side in (scores, scores["comparison"]["other"])]
                delta = [format_number(row["difference"], "+.3f"), format_interval(row["interval"], "+.3f")]
                rows.append([self.measures[key], *means, *delta])
            header = ["Measure", "First", "Other", "First - other", "95% interval"]
            tables.append(page.Table("comparison", header, rows))
        return tables

    def draw(self, pair: Pair, legend: Legend) -> Array:
        assert pair.image
        truth = "" if pair.truth is None else f", truly {_format_value(pair.truth, 'g')}"
        return draw_titled(pair.image, _format_value(pair.predicted, ".4g") + truth)

    def format_summary(self, scores: Scores) -> str:
        tables = [format_table([table.header, *table.rows], 1) for table in self.summary_tables(scores)]
        return "\n\n".join([*tables, "\n".join(self._list_notes(scores))]).rstrip()

    def csv_rows(self, scores: Scores) -> list[dict[str, Any]]:
        return [{"case": name} | self.case_values(case) for name, case in scores["cases"].items()]

    def case_cells(self, scores: Scores, name: str) -> list[tuple[str, str]]:
        return [
            (self.measures.get(key, key.replace("_", " ").capitalize()), _format_value(value, self.case_format))
            for key, value in self.case_values(scores["cases"][name]).items()
        ]

    def summary_sections(self, scores: Scores, legend: Legend) -> list[page.Section]:
        blocks: list[page.Block] = [*self.summary_tables(scores)]
        points = [(case.get("true"), case.get("predicted")) for case in scores["cases"].values()]
        if not scores["classes"] and all(isinstance(value, int | float) for point in points for value in point):
            blocks.append(page.Scatter(points))
        reading = page.Text("An interval shows how far the figure might move with other cases like these.", "faint")
        return [page.Section([page.Row(blocks), page.Text(" ".join(self._list_notes(scores))), reading])]

    def _list_notes(self, scores: Scores) -> list[str]:
        notes = [self.describe(scores)]
        if "comparison" in scores:
            interval = scores["comparison"]["mean"][scores["headline"]]["interval"]
            notes.append(judge_difference(len(scores["cases"]), interval, lower_is_better=self.lower_is_better))
        return list(filter(None, notes))


def find_table(predictions: Path, task: str | None) -> tuple[TableEvaluator, Path] | None:
    """Return the table at or in a path, with the evaluator for its columns, or None for masks."""
    if task and not isinstance(find_evaluator(task), TableEvaluator):
        return None
    evaluators = [each for each in map(find_evaluator, dict(iterate_tasks())) if isinstance(each, TableEvaluator)]
    path = predictions
    if not (predictions.is_file() and is_table(predictions)):
        names = sorted({each.table_name for each in evaluators if task in (None, each.task)})
        found = [name for name in names if (predictions / name).is_file()]
        if len(found) > 1:
            raise InputError(f"{predictions}: holds {format_list(found)}. Give --task, or one of them.")
        if task and not found:
            raise InputError(f"{predictions}: holds no {names[0]}. Give the folder that predict wrote, or that table.")
        if not found:
            return None
        path = predictions / found[0]
    table = open_table(path)
    suited = [each for each in evaluators if each.recognises(table)]
    if not suited:
        needs = [f"{', '.join(each.columns)} for {each.task}" for each in evaluators if task in (None, each.task)]
        header = f"its header, row {table.header_row}, holds {format_list(table.columns, 12)}"
        raise InputError(f"{path}: {header}. It needs the columns {'; or '.join(needs)}.")
    evaluator = max(suited, key=lambda each: (each.task == task, each.table_name == path.name))  # or else a built-in
    if task not in (None, evaluator.task):
        raise InputError(f"{path}: has the columns of the task {evaluator.task}, not of {task}. Leave --task out.")
    return evaluator, path


def number_classes(names: Sequence[str]) -> list[Structure]:
    """Return a class for each name, with values from 1."""
    return [Structure(name=name, values=(value,)) for value, name in enumerate(names, 1)]


def merge_class_names(true: Collection[str], predicted: Collection[str], table: Path) -> list[str]:
    """Return the sorted classes of both sides, in the ground truth's spelling. Warns if no class is in both."""
    true_names = class_spellings(true, table)
    predicted_names = class_spellings(predicted, table)
    if true_names and predicted_names and true_names.keys().isdisjoint(predicted_names):
        sides = [format_list(names.values()) for names in (predicted_names, true_names)]
        log.warning("The predictions name %s and the truth %s, so nothing matches.", *sides)
    return sorted((predicted_names | true_names).values())


def _resolve(truth: Any) -> Any:
    return truth() if callable(truth) else truth


def _unwrap_single(cells: list[Any]) -> Any:
    return cells[0] if len(cells) == 1 else cells


def _format_value(value: Any, form: str) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(_format_value(part, form) for part in value)})"
    return str(value) if isinstance(value, str | int) else format_number(value, form)


def _read_numbers_or_text(table: Table, column: str) -> Mapping[int, Any]:
    cells = table.column(column) or {}
    return read_column(table, column) if any(map(_NUMBER.fullmatch, cells.values())) else cells


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def open_table(path: Path) -> Table:
    """Return a table of predictions, without the quotes that keep a spreadsheet from running its cells."""
    table = read_table(path, lambda name: name in CASE_COLUMNS)
    if table is None:
        raise InputError(f"{path}: has no column named case. Add one with the images' names.")
    rows = {number: [_FORMULA_GUARD.sub("", cell) for cell in row] for number, row in table.rows.items()}
    return replace(table, rows=rows)


def read_column(table: Table, column: str) -> dict[int, float]:
    """Return a column's numbers by their rows. Refuses an empty cell."""
    numbers = read_numbers(table, column)
    for number in table.rows:
        if number not in numbers:
            raise InputError(f"{table.path}, row {number}: has no {column}. Fill it in, or remove the row.")
    return numbers


def rows_by_case(table: Table) -> dict[str, int]:
    """Return the number of each case's row. Refuses a case with two rows."""
    rows: dict[str, int] = {}
    for number, name in (first_column(table, CASE_COLUMNS) or {}).items():
        if not name:
            raise InputError(f"{table.path}, row {number}: has no case. Fill it in, or remove the row.")
        if rows.setdefault(name, number) != number:
            raise InputError(f"{table.path}: rows {rows[name]} and {number} are both for {name}. Keep one.")
    return rows
