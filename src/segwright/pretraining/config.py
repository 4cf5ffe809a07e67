"""Read the user's pre-training config: its stages and its settings."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segwright.errors import Faults, InputError
from segwright.planning.settings import Settings, all_setting_fields, read_tree, validate_settings
from segwright.plugins import list_plugins
from segwright.pretraining.plan import FIELDS, Pretraining
from segwright.pretraining.sources import Source, open_source
from segwright.pretraining.store import STAGE_NAME

_MAX_STAGES = 100
_PATH_SETTINGS = ("init", "tokenizer")


@dataclass(frozen=True)
class StageConfig:
    """One entry of the config's `stages`."""

    name: str
    data: Path
    field: str | None
    dims: int | None


def read_config(path: Path, overrides: Mapping[str, Any]) -> tuple[list[StageConfig], Settings]:
    """Return the stages and the settings. Paths are relative to the config's folder, or else to the current folder."""
    tree = _lower_keys(read_tree(path))
    entries = tree.pop("stages", None)
    if not isinstance(entries, list) or not 0 < len(entries) <= _MAX_STAGES:
        raise InputError(f"{path}: needs a list of 1 to {_MAX_STAGES} stages: `stages: [{{name: ct, data: FOLDER}}]`.")
    stages = [_read_stage(path, number, entry) for number, entry in enumerate(entries, 1)]
    names = [stage.name.casefold() for stage in stages]
    for name in names:
        if names.count(name) > 1 or name == "distillation":
            raise InputError(f"{path}: the name {name} is taken. Give each stage its own.")
    settings = _validate(tree, f"{path}: ")
    for key in _PATH_SETTINGS:
        if settings.get(key) and (path.parent / settings[key]).exists():
            settings[key] = str(path.parent / settings[key])
    settings |= _validate(overrides, "")
    for key in _PATH_SETTINGS:
        if settings.get(key) and Path(settings[key]).exists():
            settings[key] = str(Path(settings[key]).resolve())
    return stages, settings


def open_sources(stages: Sequence[StageConfig]) -> list[Source]:
    """Return each stage's samples, or raise with the errors of all stages at once."""
    faults = Faults()
    sources = []
    for stage in stages:
        try:
            sources.append(open_source(stage.name, stage.data, stage.field, stage.dims))
        except InputError as error:
            faults.append(f"The stage {stage.name}: {error}")
    faults.refuse()
    return sources


def _validate(tree: Mapping[Any, Any], where: str) -> Settings:
    """Validate the settings of methods and validation as `train` does, and the rest as pre-training settings."""
    sections = {key.removesuffix(".enabled") for key in all_setting_fields() if key.endswith(".enabled")}
    sections = {*sections, *list_plugins("methods"), "validation"} - Pretraining.model_fields.keys()
    shared = {key: tree[key] for key in tree if str(key).lower().replace("-", "_").partition(".")[0] in sections}
    specific = {key: tree[key] for key in tree if key not in shared}
    return validate_settings(specific, where, known=FIELDS) | validate_settings(shared, where)


def _read_stage(path: Path, number: int, entry: object) -> StageConfig:
    keys = _lower_keys(entry) if isinstance(entry, dict) else {}
    where = f"{path}: stage {number} ({keys['name']})" if "name" in keys else f"{path}: stage {number}"
    unknown = keys.keys() - {"name", "data", "field", "dims"}
    if unknown:
        raise InputError(f"{where}: has the key {min(unknown)}. A stage takes name, data, field and dims.")
    if keys.get("dims") not in (None, 2, 3):
        raise InputError(f"{where}: dims is 2 or 3. Correct it, or leave it out.")
    if not isinstance(keys.get("data"), str) or not keys["data"].strip():
        raise InputError(f"{where}: needs data: the path of a folder of images, or of a text file.")
    data = Path(keys["data"]).expanduser()
    name = unicodedata.normalize("NFC", str(keys.get("name", data.stem)).strip())
    if not re.fullmatch(STAGE_NAME, name):
        raise InputError(f"{where}: needs a name of up to 64 letters, digits, spaces and hyphens.")
    if (path.parent / data).exists() or not data.exists():
        data = path.parent / data
    return StageConfig(name, data, None if keys.get("field") is None else str(keys["field"]), keys.get("dims"))


def _lower_keys(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in tree.items()}
