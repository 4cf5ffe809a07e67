"""A run on disk: where its parts lie, who may write to it, and whether a command continues it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

from segwright.config import Config
from segwright.data.case import NamedSplit
from segwright.data.splits import Fold
from segwright.data.task_names import TaskName
from segwright.errors import InputError, format_list
from segwright.metrics.scores import FORMAT as SCORES_FORMAT
from segwright.metrics.scores import Scores
from segwright.planning.choices import per_axis
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.plan_file import write_plan
from segwright.planning.settings import OBSERVING, Settings, flatten_plan, read_settings
from segwright.runs.job import Job
from segwright.storage.atomic import make_folder, remove_leftovers, write_text
from segwright.storage.formats import require_format
from segwright.storage.text import read_json

FORMAT = 2
_ANOTHER = "To start afresh, give another folder."


class RunRecord(Config):
    """`run.json`: what the run is. It is written once, before the first step."""

    format: int = FORMAT
    release: str
    task: TaskName
    data_folder: str
    data_digest: str
    fold: Fold
    split: str
    train: tuple[str, ...]
    validation: tuple[str, ...]
    patients: dict[str, str] = Field(default_factory=dict)
    """The group of each case, where patients were found."""
    named_split: NamedSplit | None = None
    """Set where the fold had to be changed, so that nothing held out has trained."""
    read_first: tuple[str, ...] | None = None
    """The cases that training began with, if a short budget left the others to join later."""
    seed: int
    settings: dict[str, Any]
    plan: Plan
    data: DataProfile
    class_shares: tuple[float, ...]
    init: str | None = None
    reasons: dict[str, str] = Field(default_factory=dict)
    warnings: tuple[tuple[str, str], ...] = ()
    """From the checks on the data: each in full, and without any name."""

    @property
    def is_held_out(self) -> bool:
        """Whether no scored case has trained."""
        sides = self.named_split or self
        return set(sides.train).isdisjoint(sides.validation)

    @property
    def reading(self) -> Settings:
        """The settings that decide how its data is read."""
        chunks = {f"chunks.{key}": value for key, value in self.plan.chunks}
        labels = self.data.labels
        learnt = {"learnt_values": labels.values, "learnt_names": [structure.name for structure in labels.structures]}
        orders_files = self.data.reading.version > 1
        return {"overlap": labels.overlap, "task": self.task, "orders_files": orders_files, **learnt, **chunks}


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def record(self) -> Path:
        return self.root / "run.json"

    @property
    def plan(self) -> Path:
        return self.root / "plan.yaml"

    @property
    def log(self) -> Path:
        return self.root / "log.jsonl"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def masks(self) -> Path:
        return self.root / "validation"

    @property
    def scores(self) -> Path:
        return self.root / "validation.json"

    @property
    def picture(self) -> Path:
        return self.root / "validation.png"

    @property
    def sheet(self) -> Path:
        return self.root / "validation.csv"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def ending(self) -> Path:
        return self.root / "ending.json"

    @property
    def architecture(self) -> Path:
        return self.root / "architecture.json"

    @property
    def pictures(self) -> Path:
        return self.root / "pictures"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @contextmanager
    def held(self, keep: Path | None = None) -> Iterator[None]:
        """Keeps other commands out. A folder that this made, and that stayed empty, is removed again."""
        is_new = not self.root.exists()
        make_folder(self.root)
        lock = FileLock(self.root / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"{self.root}: another command is training here. Wait for it. {_ANOTHER}") from error
        except PermissionError as error:
            raise InputError(f"{self.root}: cannot be written to. Choose another place.") from error
        try:
            for folder in (
                (self.root, self.cache, self.masks, self.root / "checkpoints") if self.record.exists() else ()
            ):
                remove_leftovers(folder)
            yield
        finally:
            lock.release()
            if is_new and not (keep or self.record).exists():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    self.root.rmdir()

    def read_record(self) -> RunRecord:
        stored = read_json(self.record)
        if not isinstance(stored, dict) or "data_digest" not in stored:
            raise InputError(f"{self.record}: is not the record of a Segwright run. {_ANOTHER}")
        require_format(self.record, stored.get("format"), FORMAT)
        try:
            return RunRecord.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{self.record}: was changed, or is from a later release. {_ANOTHER}") from error

    def read_scores(self) -> Scores:
        stored = read_json(self.scores)
        require_format(self.scores, stored.get("format"), SCORES_FORMAT)
        return stored

    def begun(self) -> RunRecord | None:
        """The record of a run that has saved something, and so is bound to its data and its split."""
        return self.read_record() if self.record.exists() and any(self.root.glob("checkpoints/*")) else None

    def patients(self) -> dict[str, str] | None:
        """The groups that a run, or a cross-validation, began with."""
        record = self.begun() or RunFolder(self.root / "fold_0").begun()
        return record.patients if record else None

    def write_record(self, record: RunRecord) -> None:
        write_text(self.record, json.dumps(record.model_dump(mode="json"), indent=1) + "\n")

    def require_free(self, job: Job) -> None:
        """For a new run. One that died before its first checkpoint may be replaced; other people's files may not."""
        if self.record.exists():
            if any((self.root / "checkpoints").glob("final*")):
                raise InputError(
                    f"{self.root}: holds a finished model, but no latest checkpoint to go on from. {_ANOTHER}"
                )
            if not self._is_config(job):
                self._require_unedited_plan(self.read_record())
            return
        if (self.root / "pretraining.json").exists():
            raise InputError(f"{self.root}: holds a pre-training run. Give it to --init, and another folder to -o.")
        if (self.root / "fold_0").exists():
            raise InputError(f"{self.root}: holds a cross-validation. To continue it, give --fold cv. {_ANOTHER}")
        ours = [self.log, self.cache, self.masks, self.scores, self.picture, self.root / "checkpoints"]
        ours += [self.sheet, self.report, self.ending]
        if taken := [path.name for path in ours + [self.plan] * (not self._is_config(job)) if path.exists()]:
            raise InputError(
                f"{self.root}: is not a run, and training would overwrite {format_list(taken)}. {_ANOTHER}"
            )

    def begin(self, job: Job, record: RunRecord) -> None:
        if self.cache.exists():
            shutil.rmtree(self.cache)
        self.write_record(record)
        if not self._is_config(job):
            write_plan(self.plan, record.plan, record.reasons)

    def require_same(self, job: Job, record: RunRecord, data_digest: str) -> None:
        """Refuses to go on with anything but what the run began with."""
        self._require_unedited_plan(record)
        for name, then, now in (("fold", record.fold, job.fold), ("seed", record.seed, job.seed)):
            if then != now:
                raise InputError(f"{self.root}: holds a run with {name} {then}, not {now}. {_ANOTHER}")
        if (
            job.init
            and record.init not in (str(job.init.resolve()),)
            and (not record.init or Path(record.init).exists())
        ):
            raise InputError(f"{self.root}: holds a run that started from {record.init or 'no model'}. {_ANOTHER}")
        dropped = {
            key: value for key, value in record.settings.items() if key not in {*job.settings, *OBSERVING, "task"}
        }
        if theirs := dropped | _differences(job.settings, record):
            listed = format_list(f"{key}={json.dumps(value)}" for key, value in theirs.items())
            raise InputError(
                f"{self.root}: holds a run with other settings: {listed}. "
                f"To continue it, give the same ones. {_ANOTHER}"
            )
        if record.data_digest != data_digest:
            raise InputError(
                f"{self.root}: holds a run on other data: the cases, their split or their files differ from those in "
                f"{record.data_folder} when it began. {_ANOTHER}"
            )

    def _is_config(self, job: Job) -> bool:
        return self.plan.exists() and any(map(self.plan.samefile, job.given.paths))

    def _require_unedited_plan(self, record: RunRecord) -> None:
        if self.plan.exists() and (changed := _differences(read_settings(self.plan), record)):
            raise InputError(
                f"{self.plan}: was edited ({format_list(sorted(changed))}), but a run keeps the plan that it began with. "
                f"To train with it, give it to --config, with another folder."
            )


def _differences(settings: Settings, record: RunRecord) -> Settings:
    """The run's own values, where the settings ask for others. Those that only observe may differ."""
    own = flatten_plan(record.plan)
    given = per_axis(settings, record.data.dims)
    return {key: own.get(key) for key, value in given.items() if own.get(key) != value and key not in OBSERVING}
