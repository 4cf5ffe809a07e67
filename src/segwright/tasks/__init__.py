"""The tasks, one folder each. A `Task` bundles all that Segwright needs to know of one."""

from dataclasses import dataclass

from segwright.data.task_labels import TaskLabels
from segwright.evaluation.evaluator import Evaluator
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


def find_task(name: str) -> Task:
    """Return the built-in or installed task of that name."""
    return load_plugin("tasks", name)
