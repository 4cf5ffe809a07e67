"""A pre-training run on disk: `pretraining.json`, and a folder for each stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from segwright.config import Config
from segwright.engine.budget import Budget
from segwright.errors import InputError
from segwright.networks.transformer import Kind
from segwright.planning.settings import Settings
from segwright.pretraining.plan import Pretraining
from segwright.runs.run_folder import RunFolder
from segwright.storage.checkpoint import read_record
from segwright.storage.formats import read_versioned, write_json

FORMAT = 1
STAGE_NAME = r"\w[\w .+-]{0,63}"
_MIN_SECONDS = 0.001  # for a stage whose time the earlier stages have used up


class Stage(Config):
    """One stage's entry in `pretraining.json`."""

    name: str = Field(pattern=f"^{STAGE_NAME}$")
    kind: Kind
    data: str
    field: str | None
    samples: int
    digest: str
    held_out: dict[str, str | None]  # a checksum of each sample, by its id
    round: int  # stages that one command added have the same number, and share that command's time
    budget: Budget  # of the command that started the stage


class Record(Config):
    """The contents of `pretraining.json`, which describes a pre-training run."""

    format: int = FORMAT
    release: str
    seed: int
    settings: Settings
    plan: Pretraining
    stages: tuple[Stage, ...]
    tokenizer: str | None = None

    @property
    def groups(self) -> list[range]:
        """The indices of the stages that train together: each alone, or in joint training all."""
        return [range(len(self.stages))] if self.plan.joint else [range(n, n + 1) for n in range(len(self.stages))]

    def kinds(self, group: range) -> list[Kind]:
        """Return the kinds of data that the encoder supports once `group` has trained."""
        first: list[Kind] = ["2d"] if self.plan.init else []
        return list(dict.fromkeys([*first, *(stage.kind for stage in self.stages[: group.stop])]))


class Store:
    """A pre-training run's folder. A stage's final checkpoint also stores its `losses`, `buffer` and `seconds`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "pretraining.json"
        self.losses = root / "stages.json"
        self.run = RunFolder(root, self.record)

    def folder(self, group: range) -> RunFolder:
        """Return the folder of a group of stages."""
        return RunFolder(self.root / "stages" / str(group.stop), self.record)

    def final(self, group: range) -> Path:
        """Return the path of a group's final checkpoint."""
        return self.folder(group).final

    def finished(self, record: Record) -> list[range]:
        """Return the groups of stages that have a final checkpoint."""
        return [group for group in record.groups if self.final(group).exists()]

    def count_begun(self, record: Record) -> int:
        """Return the number of stages that have saved a checkpoint, and so can no longer be changed."""
        return max((group.stop for group in record.groups if self.folder(group).has_begun), default=0)

    def find_pending(self, record: Record, budget: Budget) -> list[range]:
        """Return the groups of stages that are not finished or, if all are, the last one if its budget has changed."""
        finished = self.finished(record)
        if finished != record.groups:
            return [group for group in record.groups if group not in finished]
        last = finished[-1]  # an earlier stage is never continued, since the later ones were built on it
        earlier = self.read_budget(record, last, read_record(self.final(last)))
        return [] if earlier == self.share_budget(record, last, budget) else [last]

    def share_budget(self, record: Record, group: range, budget: Budget) -> Budget:
        """Return a group's part of a command's budget: each stage's steps, or an equal part of the remaining time."""
        if budget.steps:
            return Budget(steps=budget.steps * len(group))
        same_round = [g for g in record.groups if record.stages[g.start].round == record.stages[group.start].round]
        done = same_round.index(group)
        spent = sum(read_record(self.final(earlier))["seconds"] for earlier in same_round[:done])
        return Budget(seconds=max((budget.amount - spent) / (len(same_round) - done), _MIN_SECONDS))

    def read_budget(self, record: Record, group: range, checkpoint: Mapping[str, Any]) -> Budget:
        """Return the budget that a group's checkpoint was trained under. Earlier releases did not record it."""
        if "budget" in checkpoint:
            return Budget.model_validate(checkpoint["budget"])
        return self.share_budget(record, group, record.stages[group.start].budget)

    def read(self) -> Record | None:
        """Return `pretraining.json`, or None if there is none."""
        if not self.record.exists():
            return None
        try:
            return Record.model_validate(read_versioned(self.record, FORMAT))
        except (ValidationError, AttributeError) as error:
            raise InputError(f"{self.record}: was changed, or is from a later release. Give another folder.") from error

    def write(self, record: Record) -> None:
        """Write `pretraining.json`."""
        write_json(self.record, record.model_dump(mode="json"))
