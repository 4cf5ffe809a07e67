"""Merge the user's config files and settings, in Segwright's or PyTorch Connectomics' keys. Later values override."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segwright.data.task_guess import check_task_name
from segwright.errors import InputError
from segwright.inference.options import list_prediction_settings
from segwright.interop.pytc.files import DatasetFiles
from segwright.interop.pytc.keys import Keys
from segwright.interop.pytc.translation import PredictArguments, translate_prediction, translate_training
from segwright.planning.settings import Fields, Settings, read_tree, validate_encoder, validate_settings
from segwright.storage.paths import PathLike, parse_paths

Configs = PathLike | Sequence[PathLike] | None
_FROM_PYTC = "From the keys of PyTorch Connectomics: "


@dataclass(frozen=True)
class Configuration:
    """The configuration of a training run, merged from the files at `paths` and the user's settings."""

    paths: tuple[Path, ...]
    settings: Settings
    steps: int | None = None
    """The step budget, unless the command specifies a budget."""
    files: DatasetFiles | None = None
    file_keys: frozenset[str] = frozenset()  # the settings whose values come from the files at `paths`


def read_training_config(config: Configs, settings: Mapping[str, Any] | None, task: str | None = None) -> Configuration:
    """Read and validate the configuration of `train`, `plan` or `check`."""
    settings = {**(settings or {}), "task": task} if task else settings
    paths, from_files, direct, keys = _read_sources(config, settings, None)
    native = from_files | direct
    task = check_task_name(native.get("task"))
    if task:
        native["task"] = task
    translated, steps, files = translate_training(keys)
    merged = validate_settings(translated, _FROM_PYTC) | validate_encoder(native)
    return Configuration(paths, merged, steps, files, frozenset(from_files.keys() - direct.keys()))


def read_prediction_config(config: Configs, settings: Mapping[str, Any] | None) -> tuple[Settings, PredictArguments]:
    """Read and validate the configuration of `predict`. Return its settings, and the arguments in PyTC's keys."""
    known = list_prediction_settings()
    _, from_files, direct, keys = _read_sources(config, settings, known)
    translated, arguments = translate_prediction(keys)
    return validate_settings(translated, _FROM_PYTC, known=known) | from_files | direct, arguments


def _read_sources(
    config: Configs, settings: Mapping[str, Any] | None, known: Fields | None
) -> tuple[tuple[Path, ...], Settings, Settings, Keys]:
    """Return the files' paths, Segwright's validated settings from the files and from `settings`, and PyTC's keys."""
    paths = parse_paths(config) if config else ()
    native: Settings = {}
    keys = Keys()
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Give a file, such as a run's plan.yaml or architecture.json.")
        native |= validate_settings(keys.extract(read_tree(path), f"{path}: "), f"{path}: ", known=known)
    return paths, native, validate_settings(keys.extract(settings or {}, ""), "", known=known), keys
