"""The part of a task that scores its predictions. `evaluate`, runs and cross-validations all go through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from segwright.data.label_record import LabelRecord
from segwright.data.labels.scheme import LabelScheme, Structure
from segwright.inference.prediction import Prediction
from segwright.metrics.intervals import Interval
from segwright.metrics.scores import Scores, ScoringRules
from segwright.planning.plan import Plan
from segwright.plugins import load_plugin
from segwright.reports.curves import Chart, History
from segwright.reports.drawing import Legend, data_url
from segwright.reports.overlays import View
from segwright.reports.page import Figure, Section
from segwright.reports.tables import format_table
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

DEFAULT_TASK = "semantic"  # assumed for scores that name no task


class Pair(NamedTuple):
    """A case's prediction and ground truth, in the forms that `Evaluator.score_case` takes."""

    predicted: Any
    truth: Any
    image: Volume | None = None


class Request(NamedTuple):
    """What `evaluate` is asked to score, with its options."""

    predictions: Path
    truth: Path
    given: LabelRecord  # the user's options for reading the labels
    known: LabelRecord  # the options with which the model's training read its labels
    fold: Collection[str] | None  # for a run's validation folder, the cases that it should contain
    tolerance: float | None
    target: str | None
    images: Path | None
    class_tolerances: Mapping[str, float] = {}
    lesions: str | None = None  # the rules by which every class is scored lesion by lesion
    vessels: bool = False  # whether every class gets clDice
    other_folds: Sequence[Path] = ()  # for a cross-validation, the folders of predictions after the first
    patients: Mapping[str, str] = {}  # each case's patient, if a run found them


class Evaluation(NamedTuple):
    """The scores of an evaluation, with the legend and the case loader that the report's figures need."""

    scores: Scores
    legend: Legend
    load_pair: Callable[[str], Pair | None]  # takes a case's name. Returns None if there is nothing to show


class Evaluator(ABC):
    """Reads a task's predictions and ground truth, scores them, and formats the scores.

    A new task subclasses `TableEvaluator` if it predicts a table, and uses `MaskEvaluator` if it predicts masks.
    """

    curve_name = "Pseudo-Dice"
    pseudo_dice = "Dice on a few fixed patches. It follows the training, but is not the Dice of whole cases"
    """Explains the validation curve in the report, by completing the sentence "<curve_name> is ..."."""
    summary_seconds = 0.0  # the time that a run reserves for `summarise`

    def __init__(self, task: str) -> None:
        self.task = task

    @abstractmethod
    def score_files(self, request: Request) -> Evaluation:
        """Read and pair the predictions and the ground truth, and score them with `score_case` and `summarise`."""

    @abstractmethod
    def open_predictions(self, folder: Path, labels: LabelScheme) -> Callable[[str, Volume], Any]:
        """Return a function from a case's name and image to its saved prediction, or to None if that is missing."""

    @abstractmethod
    def convert_prediction(self, prediction: Prediction) -> Any:
        """Return a model's prediction in the form that `score_case` takes."""

    def convert_label(self, label: Any, image: Volume) -> Any:
        """Return a label, as the task's `labels` part reads it, in the form that `score_case` takes."""
        return label

    @abstractmethod
    def score_case(self, predicted: Any, truth: Any, rules: ScoringRules) -> Scores:
        """Return the scores of one case, as plain data."""

    @abstractmethod
    def summarise(self, cases: dict[str, Scores]) -> Scores:
        """Return the means and intervals over the cases, with the cases themselves under `cases`."""

    @abstractmethod
    def compare(self, first: Scores, other: Scores) -> Scores:
        """Return the paired differences (first - other) between two sets of scores on the same cases."""

    @abstractmethod
    def headline(self, scores: Scores) -> tuple[str, float | None, Interval]:
        """Return the title, the value and the interval of the metric that a report begins with."""

    @abstractmethod
    def quality(self, scores: Scores, name: str) -> float | None:
        """Return a number by which to rank a case, where higher is better, or None if it had nothing to score."""

    @abstractmethod
    def missed_classes(self, scores: Scores) -> list[str]:
        """Return the true classes that were never predicted."""

    def filters_components(self, plan: Plan) -> bool:
        """Return whether a run with this plan tries keeping only each class's largest connected component."""
        return False

    @abstractmethod
    def format_summary(self, scores: Scores) -> str:
        """Return the means, and any comparison, as text for the terminal."""

    def format_cases(self, scores: Scores) -> str:
        """Return each case's scores as text for the terminal."""
        return format_table(self.case_rows(scores, scores["cases"]), 1)

    @abstractmethod
    def csv_rows(self, scores: Scores) -> list[dict[str, Any]]:
        """Return the rows of the CSV file, each as a mapping from column to value."""

    @abstractmethod
    def summary_sections(self, scores: Scores, legend: Legend) -> list[Section]:
        """Return the report's tables of means, and any comparison."""

    @abstractmethod
    def case_cells(self, scores: Scores, name: str) -> list[tuple[str, str]]:
        """Return the title and text of each cell in a case's row. Omit the case's name, which `--private` hides."""

    @abstractmethod
    def draw(self, pair: Pair, legend: Legend) -> Array:
        """Return a figure of a case as uint8, shaped (height, width, 3). `pair.image` is set; `truth` may be None."""

    def show_case(self, evaluation: Evaluation, name: str, caption: str, pair: Pair) -> Figure | tuple[str, list[View]]:
        """Return the report's picture of a case: a figure, or a title and views for the viewer of masks."""
        return Figure(caption, data_url(self.draw(pair, evaluation.legend)))

    def rank_cases(self, scores: Scores) -> list[str]:
        """Return the names of the cases that have a score, the worst first."""
        qualities = {name: self.quality(scores, name) for name in scores["cases"]}
        scored = {name: quality for name, quality in qualities.items() if quality is not None}
        return sorted(scored, key=scored.__getitem__)

    def choose_pictures(self, scores: Scores) -> dict[str, str]:
        """Return a caption for each case that the report shows, by its name: the worst, the median and the best."""
        ranked = self.rank_cases(scores) or list(scores["cases"])[:1]
        last = len(ranked) - 1
        roles = {last // 2: "Median", last: "Best", 0: "Worst" if last else "The one"}
        return {ranked[index]: f"{role} case: {ranked[index]}" for index, role in sorted(roles.items())}

    def case_rows(self, scores: Scores, names: Iterable[str]) -> list[list[str]]:
        """Return a header, and for each named case a row of its name and its `case_cells`."""
        rows = [[("Case", name), *self.case_cells(scores, name)] for name in names]
        return [[title for title, _ in rows[0]], *([text for _, text in row] for row in rows)]

    def make_legend(self, classes: Sequence[Structure], palette: Sequence[str], ignore: int | None) -> Legend:
        """Return the colours in which to draw these classes."""
        return Legend(classes, palette, ignore)

    def training_charts(self, history: History) -> list[Chart | None]:
        """Return charts of what the task's training adds to the log."""
        return []


def find_evaluator(task: str | None) -> Evaluator:
    """Return the evaluator of a task, such as `scores.get("task")`."""
    task = task or DEFAULT_TASK
    return load_plugin("tasks", task).evaluation(task)


def draw_prediction(
    task: str, labels: LabelScheme, palette: Sequence[str], image: Volume, prediction: Prediction
) -> Array:
    """Return the picture of a prediction over its image, as `predict --overlays` saves it."""
    evaluator = find_evaluator(task)
    pair = Pair(evaluator.convert_prediction(prediction), None, image)
    return evaluator.draw(pair, evaluator.make_legend(labels.structures, palette, None))
