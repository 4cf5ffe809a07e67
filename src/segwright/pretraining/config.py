"""The user's config: its stages and settings, and whether they continue a run."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segwright.errors import Faults, InputError, format_list
from segwright.planning.settings import Settings, read_tree, validate_settings
from segwright.pretraining.plan import FIELDS, flat
from segwright.pretraining.sources import Source, open_source
from segwright.pretraining.store import Record, Store
from segwright.storage.checkpoint import read_record

_MOST_STAGES = 100
_ANOTHER = "To start afresh, give another folder."


@dataclass(frozen=True)
class Entry:
    name: str
    data: Path
    field: str | None
    dims: int | None = None


def read_config(path: Path, given: Mapping[str, Any]) -> tuple[list[Entry], Settings]:
    """Paths are taken from the config's folder, or failing that from the current one."""
    tree = {str(key).strip().lower(): value for key, value in read_tree(path).items()}
    if not isinstance(listed := tree.pop("stages", None), list) or not 0 < len(listed) <= _MOST_STAGES:
        raise InputError(
            f"{path}: needs a list of 1 to {_MOST_STAGES} stages: `stages: [{{name: xray, data: FOLDER}}]`."
        )
    entries = [_entry(path, number, stage) for number, stage in enumerate(listed, 1)]
    names = [entry.name.casefold() for entry in entries]
    if twice := [name for name in names if names.count(name) > 1 or name == "distillation"]:
        raise InputError(f"{path}: the name {twice[0]} is taken. Give each stage its own.")
    own = validate_settings(tree, f"{path}: ", known=FIELDS)
    own |= {
        key: str(path.parent / own[key])
        for key in ("init", "tokenizer")
        if own.get(key) and (path.parent / own[key]).exists()
    }
    settings = own | validate_settings(given, "", known=FIELDS)
    return entries, settings | {
        k: str(Path(settings[k]).resolve())
        for k in ("init", "tokenizer")
        if settings.get(k) and Path(settings[k]).exists()
    }


def opened(entries: Sequence[Entry]) -> list[Source]:
    faults, sources = Faults(), []
    for entry in entries:
        try:
            sources.append(open_source(entry.name, entry.data, entry.field, entry.dims))
        except InputError as error:
            faults.append(f"The stage {entry.name}: {error}")
    faults.refuse()
    return sources


def require_continued(store: Store, record: Record, entries: Sequence[Entry], settings: Settings, seed: int) -> None:
    """The stages that have begun must come first, with the same settings."""
    own, begun = flat(record.plan), begun_stages(store, record)
    differ = {key for key, value in settings.items() if value not in (own[key], record.settings.get(key, own[key]))}
    differ = (differ | record.settings.keys() - settings.keys()) - {"tensorboard.enabled"}
    if differ or seed != record.seed:
        listed = format_list(f"{key}={own[key]}" for key in sorted(differ)) or f"the seed {record.seed}"
        raise InputError(f"{store.root}: holds a run with {listed}. To continue it, give the same. {_ANOTHER}")
    names = [stage.name for stage in record.stages[:begun]]
    if [entry.name for entry in entries[: len(entries) if record.plan.joint else begun]] != names:
        rule = "A joint run takes no others" if record.plan.joint else "They must come first, in that order"
        raise InputError(f"{store.root}: holds the stages {format_list(names, 12)}. {rule}. {_ANOTHER}")


def begun_stages(store: Store, record: Record) -> int:
    return max((turn.stop for turn in record.turns if any(store.folder(turn).glob("checkpoints/[!.]*"))), default=0)


def require_same_data(store: Store, record: Record, sources: Sequence[Source]) -> None:
    """A finished stage needs its buffer and its held-out samples, and one that has begun all its samples."""
    faults, finished = Faults(), {n: turn for turn in store.finished(record) for n in turn}
    for n, (stage, source) in enumerate(zip(record.stages[: begun_stages(store, record)], sources, strict=False)):
        where = f"The stage {stage.name}: {source.place}:"
        if n in finished:
            needed = stage.held_out | read_record(store.final(finished[n]))["buffer"]
            if lost := [key for key, mark in source.marks(list(needed)).items() if mark != needed[key]]:
                what = f"{len(lost)} text(s)" if source.kind == "text" else format_list(lost)
                faults.append(
                    f"{where} has lost or changed {what}, of its buffer and held-out samples. "
                    "Put them back, or give their new place."
                )
        elif source.digest() != stage.digest:
            faults.append(
                f"{where} holds other samples than when the stage began. Put them back. "
                f"To begin only this stage again, delete {store.folder(next(t for t in record.turns if n in t))}."
            )
    faults.refuse()


def _entry(path: Path, number: int, stage: object) -> Entry:
    keys = {str(key).strip().lower(): value for key, value in stage.items()} if isinstance(stage, dict) else {}
    where = f"{path}: stage {number}" + f" ({keys.get('name')})" * ("name" in keys)
    if unknown := keys.keys() - {"name", "data", "field", "dims"}:
        raise InputError(f"{where}: has the key {min(unknown)}. A stage takes name, data, field and dims.")
    if keys.get("dims") not in (None, 2, 3):
        raise InputError(f"{where}: dims is 2 or 3. Correct it, or leave it out.")
    if not isinstance(keys.get("data"), str) or not keys["data"].strip():
        raise InputError(f"{where}: needs data: the path of a folder of images, or of a text file.")
    data = Path(keys["data"]).expanduser()
    name = unicodedata.normalize("NFC", str(keys.get("name", data.stem)).strip())
    if not re.fullmatch(r"\w[\w .+-]{0,63}", name):
        raise InputError(f"{where}: needs a name of up to 64 letters, digits, spaces and hyphens.")
    place = data if data.exists() and not (path.parent / data).exists() else path.parent / data
    return Entry(name, place, None if keys.get("field") is None else str(keys["field"]), keys.get("dims"))
