"""A pre-training run on disk: `pretraining.json`, and a folder for each stage."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, ValidationError

from segwright.config import Config
from segwright.engine.budget import Budget
from segwright.errors import InputError
from segwright.inference.saved import checkpoint_path
from segwright.networks.transformer import Kind
from segwright.planning.settings import Settings
from segwright.pretraining.plan import Pretraining
from segwright.storage.atomic import write_text
from segwright.storage.checkpoint import Checkpoint, read_checkpoint
from segwright.storage.formats import require_format
from segwright.storage.text import read_json

FORMAT = 1


class Stage(Config):
    name: str = Field(pattern=r"^\w[\w .+-]{0,63}$")
    kind: Kind
    data: str
    field: str | None
    samples: int
    digest: str
    held_out: dict[str, str | None]
    """A mark of each one's content."""
    round: int
    """Stages that one command added share its budget."""
    budget: Budget


class Record(Config):
    release: str
    seed: int
    settings: Settings
    plan: Pretraining
    stages: tuple[Stage, ...]
    tokenizer: str | None = None

    @property
    def turns(self) -> list[range]:
        """The stages that train together."""
        return [range(len(self.stages))] if self.plan.joint else [range(n, n + 1) for n in range(len(self.stages))]

    def kinds(self, turn: range) -> list[Kind]:
        """That the model knows by then."""
        first: list[Kind] = ["2d"] if self.plan.init else []
        return list(dict.fromkeys([*first, *(stage.kind for stage in self.stages[: turn.stop])]))


@dataclass(frozen=True)
class Store:
    """A stage's `final` has its weights, `losses`, `buffer` and `seconds`, and all that fine-tuning needs."""

    root: Path

    @property
    def record(self) -> Path:
        return self.root / "pretraining.json"

    @property
    def losses(self) -> Path:
        return self.root / "stages.json"

    def folder(self, turn: range) -> Path:
        return self.root / "stages" / str(turn.stop)

    def final(self, turn: range) -> Path:
        return checkpoint_path(self.folder(turn), "final")

    def finished(self, record: Record) -> list[range]:
        return [turn for turn in record.turns if self.final(turn).exists()]

    def read(self) -> Record | None:
        if not self.record.exists():
            return None
        stored = read_json(self.record)
        try:
            require_format(self.record, stored.pop("format", None), FORMAT)
            return Record.model_validate(stored)
        except (ValidationError, AttributeError, TypeError) as error:
            raise InputError(f"{self.record}: was changed, or is from a later release. Give another folder.") from error

    def write(self, record: Record) -> None:
        write_text(self.record, json.dumps({"format": FORMAT, **record.model_dump(mode="json")}, indent=1) + "\n")


def pretrained_at(path: Path) -> Checkpoint | None:
    """A run's last finished stage, or the stage with that folder or file. None for any other kind of model."""
    if path.is_dir() and (record := Store(path).read()):
        if not (finished := Store(path).finished(record)):
            raise InputError(f"{path}: has no finished stage yet. Repeat its command.")
        path = Store(path).final(finished[-1])
    elif path.is_dir() and Store(path.resolve().parent.parent).record.exists():
        path = checkpoint_path(path, "final")
    if path.suffix != ".safetensors" or not path.is_file():
        return None
    return found if (found := read_checkpoint(path)).record.get("task") == "pretrain" else None
