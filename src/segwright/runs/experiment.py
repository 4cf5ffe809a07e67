"""What a kind of run gives the `Trainer`. Images, texts and a pre-training stage each have a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from segwright.engine.budget import Budget
from segwright.engine.loop import Plugin
from segwright.engine.protocols import Phase
from segwright.errors import TrainingError
from segwright.methods.base import Setup
from segwright.metrics.scores import Scores
from segwright.runs.job import Job
from segwright.runs.run_folder import RunFolder
from segwright.storage.checkpoint import Checkpoint
from segwright.training.setup import Hyperparameters


@dataclass(frozen=True, kw_only=True)
class Components:
    """The network, data and loss of a run, ready for the loop."""

    setup: Setup
    """The network and the loss, with the methods applied."""
    stream: Any
    """The training batches, before the methods change them."""
    phases: Sequence[Phase]
    plugins: Sequence[Plugin]
    """Validation and the like, which run before the methods' plug-ins."""
    record: Mapping[str, Any]
    """What each checkpoint holds besides tensors, so that it is a model on its own."""
    deadline: float
    """When training must end, by `time.monotonic`, to leave time for scoring. Infinite under a budget of steps."""
    has_ignore_label: bool = False


class Experiment(ABC):
    """The parts of a run that depend on its kind of data. Only the first rank calls the methods that write."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job = job
        self.folder = folder

    @property
    @abstractmethod
    def plan(self) -> Hyperparameters:
        """The settings to train with. They are read only once the run has begun."""

    @abstractmethod
    def begin(self) -> None:
        """Plan a new run, and write its record."""

    @abstractmethod
    def check_resumable(self, *, is_finished: bool) -> None:
        """Refuse the job unless it has the data and the settings that the run began with."""

    @abstractmethod
    def build(self, *, is_resumed: bool) -> Components:
        """Return the network, data and loss. A resumed run's weights are loaded afterwards."""

    @abstractmethod
    def score(self) -> Scores:
        """Score the saved final model on the validation data, and save and return the scores."""

    @abstractmethod
    def write_report(self, scores: Scores) -> None:
        """Write the report of the finished run."""

    def write_unfinished_report(self, error: TrainingError | None = None) -> None:
        """Replace the report of a run that is resumed, is interrupted or has failed. By default, remove it."""
        self.folder.report.unlink(missing_ok=True)

    def describe_final(self, network: nn.Module) -> Mapping[str, Any]:
        """Return what the final checkpoint's record holds besides that of every checkpoint."""
        return {}

    def read_scores(self) -> Scores:
        """Return the scores of a run that an earlier command finished."""
        return self.folder.read_scores()

    def read_budget(self, checkpoint: Checkpoint) -> Budget:
        """Return the budget that a checkpoint was trained under."""
        return Budget.model_validate(checkpoint.record["budget"])
