"""The tasks, one folder each. A `Task` bundles all that Segwright needs to know of one."""

from dataclasses import dataclass

from segwright.data.task_labels import TaskLabels
from segwright.evaluation.evaluator import Evaluator
from segwright.evaluation.table_evaluator import TableEvaluator
from segwright.inference.task import TaskPrediction
from segwright.planning.task import TaskPlanning
from segwright.plugins import load_plugin
from segwright.training.base import Training


@dataclass(frozen=True, kw_only=True)
class Task:
    """What is learnt from an image, as one part for each stage of the pipeline.

    A package offers one under the entry point `segwright.tasks`, whose name is the one that `--task` takes.
    """

    labels: TaskLabels
    """Finds, reads, checks, measures and encodes the labels."""
    planning: TaskPlanning
    """Has the task's settings, its outputs and its rules for the planner."""
    training: type[Training]
    """Makes the targets and the loss."""
    prediction: type[TaskPrediction]
    """Decodes the network's outputs, and says which files they go to."""
    evaluation: type[Evaluator]
    """Scores the predictions, and lays the scores out."""

    def check_parts(self) -> None:
        """Raise a `TypeError` if a part lacks a required method or attribute."""
        parts: list[type] = [self.training, self.prediction, self.evaluation]
        missing = [(part, name) for part in parts for name in sorted(getattr(part, "__abstractmethods__", ()))]
        if issubclass(self.evaluation, TableEvaluator):
            required = [(self.prediction, "table"), (self.prediction, "columns"), (self.evaluation, "measures")]
            missing += [(part, name) for part, name in required if not getattr(part, name, None)]
        if missing:
            raise TypeError(", and ".join(f"{part.__name__} lacks {name}" for part, name in missing))


def find_task(name: str) -> Task:
    """Return the built-in or installed task of that name."""
    return load_plugin("tasks", name)
