"""A run on disk: the paths of its files, its lock, and the record of a run on images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

from segwright.config import Config
from segwright.data.case import NamedSplit
from segwright.data.reader import CaseReader
from segwright.data.splits.folds import Fold, Split
from segwright.errors import InputError, format_list
from segwright.inference.checkpoints import checkpoint_path
from segwright.metrics.scores import SCORES_FORMAT as SCORES_FORMAT
from segwright.metrics.scores import Scores
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.settings import Settings, apply_observer_settings, changed_settings, read_settings
from segwright.reports.page import is_private
from segwright.runs.job import Job
from segwright.storage.atomic import make_folder, remove_leftovers
from segwright.storage.formats import read_versioned, require_format
from segwright.storage.text import read_json

FORMAT = 2
START_AFRESH = "To start afresh, give another folder."
_OTHER_RUNS = {
    "run.json": "a run on images. Give another folder to -o.",
    "texts.json": "a run on texts. Give another folder to -o.",
    "pretraining.json": "a pre-training run. Give it to --init, and another folder to -o.",
    "fold_0": f"a cross-validation. To continue it, give --fold cv. {START_AFRESH}",
}
_SECONDS_TO_EXIT = 0.6  # for the interpreter to unload torch


class RunRecord(Config):
    """The contents of `run.json`, which describes a run on images. It is written once, before the first step."""

    format: int = FORMAT
    release: str
    task: str
    data_folder: str
    data_digest: str
    fold: Fold
    split: str
    train: tuple[str, ...]
    validation: tuple[str, ...]
    patients: dict[str, str] = Field(default_factory=dict)
    """The patient group of each case, if patients were identified."""
    named_split: NamedSplit | None = None
    """Set if the fold had to be changed to keep training data out of the validation set."""
    read_first: tuple[str, ...] | None = None
    """The cases that training started with, if a short budget deferred loading the others."""
    seed: int
    settings: dict[str, Any]
    plan: Plan
    data: DataProfile
    class_shares: tuple[float, ...]
    init: str | None = None
    reasons: dict[str, str] = Field(default_factory=dict)
    warnings: tuple[tuple[str, str], ...] = ()
    """Each warning from the data checks: its full text, and its text with the names removed."""

    @property
    def is_held_out(self) -> bool:
        """Whether no validation case was used for training."""
        return is_held_out(self.named_split or self)

    @property
    def reading(self) -> Settings:
        """The settings that decide how the run's data is read."""
        chunks = {f"chunks.{key}": value for key, value in self.plan.chunks}
        return {"overlap": self.data.labels.overlap, "task": self.task, **chunks}


def is_held_out(split: Split | NamedSplit | RunRecord) -> bool:
    """Return whether no validation case is a training case too."""
    return set(split.train).isdisjoint(split.validation)


class RunFolder:
    """The paths of a run's files. `record` is the file that describes the run: by default, `run.json`."""

    def __init__(self, root: Path, record: Path | None = None) -> None:
        self.root = root
        self.record = record or root / "run.json"
        self.plan = root / "plan.yaml"
        self.log = root / "log.jsonl"
        self.cache = root / "cache"
        self.checkpoints = root / "checkpoints"
        self.final = checkpoint_path(root, "final")
        self.masks = root / "validation"
        self.scores = root / "validation.json"
        self.picture = root / "validation.png"
        self.sheet = root / "validation.csv"
        self.report = root / "report.html"
        self.ending = root / "ending.json"
        self.architecture = root / "architecture.json"
        self.pictures = root / "pictures"
        self.tensorboard = root / "tensorboard"

    @property
    def has_begun(self) -> bool:
        """Whether the run has saved a checkpoint, after which its data, split and settings cannot change."""
        return self.record.exists() and any(self.checkpoints.glob("[!.]*"))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder against other commands. If it is created here and no run starts, it is removed again."""
        is_new = not self.root.exists()
        make_folder(self.root)
        lock = FileLock(self.root / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"{self.root}: another command is training here. Wait for it. {START_AFRESH}") from error
        except PermissionError as error:
            raise InputError(f"{self.root}: cannot be written to. Choose another place.") from error
        try:
            if self.record.exists():
                for folder in (self.root, self.cache, self.masks, self.checkpoints):
                    remove_leftovers(folder)
            yield
        finally:
            lock.release()
            if is_new and not self.record.exists():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    self.root.rmdir()

    def require_free(self, configs: Sequence[Path] = ()) -> None:
        """Refuse to start a run that would overwrite another kind of run, or files that belong to no run."""
        if self.record.exists():  # a run of this kind that died before its first checkpoint may be replaced
            return
        for name, description in _OTHER_RUNS.items():
            if (self.root / name).exists():
                raise InputError(f"{self.root}: holds {description}")
        outputs = [self.log, self.cache, self.masks, self.scores, self.picture, self.checkpoints]
        outputs += [self.sheet, self.report, self.ending]
        if not self.is_plan_among(configs):
            outputs.append(self.plan)
        existing = format_list(path.name for path in outputs if path.exists())
        if existing:
            raise InputError(f"{self.root}: is not a run, and training would overwrite {existing}. {START_AFRESH}")

    def is_plan_among(self, configs: Sequence[Path]) -> bool:
        """Return whether the folder's `plan.yaml` is one of the user's config files."""
        return self.plan.exists() and any(map(self.plan.samefile, configs))

    def read_record(self) -> RunRecord:
        """Return `run.json`."""
        stored = read_json(self.record)
        if not isinstance(stored, dict) or "data_digest" not in stored:
            raise InputError(f"{self.record}: is not the record of a Segwright run. {START_AFRESH}")
        require_format(self.record, stored.get("format"), FORMAT)
        try:
            return RunRecord.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{self.record}: was changed, or is from a later release. {START_AFRESH}") from error

    def read_scores(self) -> Scores:
        """Return `validation.json`."""
        return read_versioned(self.scores, SCORES_FORMAT)

    def read_fold_patients(self) -> dict[str, str] | None:
        """Return the patient groups that this folder's cross-validation started with, or None if it has not started."""
        first = RunFolder(self.root / "fold_0")
        return first.read_record().patients if first.has_begun else None


@dataclass(frozen=True)
class Run:
    """A run on images that has started, with its current job and a reader for its cases."""

    job: Job
    folder: RunFolder
    record: RunRecord
    split: Split
    reader: CaseReader

    @cached_property
    def plan(self) -> Plan:
        """The run's plan, with its monitoring settings updated from this job or from an edited `plan.yaml`."""
        written = read_settings(self.folder.plan) if self.folder.plan.exists() else {}
        settings = changed_settings(self.record.plan, written)
        if is_private(self.folder.report):  # a private report stays private until the user says otherwise
            settings["report.private"] = True
        return apply_observer_settings(self.record.plan, settings | self.job.settings)

    @property
    def deadline(self) -> float:
        """When all work must be done, by `time.monotonic`."""
        return self.job.deadline - _SECONDS_TO_EXIT
