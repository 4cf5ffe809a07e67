"""The user's files and settings, in our keys or PyTorch Connectomics', as one. Later ones go over earlier ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segwright.data.task_names import task_named
from segwright.errors import InputError
from segwright.inference.options import Adjustments
from segwright.interop.pytc import prediction, training
from segwright.interop.pytc.files import Files
from segwright.interop.pytc.keys import Keys
from segwright.planning.settings import Settings, read_tree, setting_fields, validate_encoder, validate_settings
from segwright.storage.paths import PathLike, paths_of

Configs = PathLike | Sequence[PathLike] | None


@dataclass(frozen=True)
class Given:
    paths: tuple[Path, ...]
    settings: Settings
    steps: int | None = None
    """The budget, unless the command gives one."""
    files: Files | None = None


def for_training(config: Configs, settings: Mapping[str, Any] | None, task: str | None = None) -> Given:
    paths, keys, ours = _paths(config), Keys(), Settings()
    for tree, where in _trees(paths, settings):
        ours |= validate_settings(keys.sifted(tree, where), where)
    task = task_named(task or ours.get("task"))
    if task:
        ours["task"] = task
    ours = validate_encoder(ours)
    theirs, steps, files = training.translated(keys)
    return Given(paths, validate_settings(theirs, "From the keys of PyTorch Connectomics: ") | ours, steps, files)


def for_prediction(config: Configs, settings: Mapping[str, Any] | None) -> tuple[Settings, prediction.Asked]:
    keys, ours, known = Keys(), Settings(), dict(setting_fields(Adjustments))
    for tree, where in _trees(_paths(config), settings):
        ours |= validate_settings(keys.sifted(tree, where), where, known=known)
    theirs, asked = prediction.translated(keys)
    return validate_settings(theirs, "From the keys of PyTorch Connectomics: ", known=known) | ours, asked


def _paths(config: Configs) -> tuple[Path, ...]:
    if isinstance(config, Mapping):
        raise InputError("config is the path of a file. Give a dictionary to settings instead.")
    return paths_of(config) if config else ()


def _trees(paths: Sequence[Path], settings: Mapping[str, Any] | None) -> Iterator[tuple[Mapping[Any, Any], str]]:
    for path in paths:
        if path.is_dir():
            raise InputError(
                f"{path}: is a folder. Give a file of settings, such as a run's plan.yaml or architecture.json."
            )
        yield read_tree(path), f"{path}: "
    yield settings or {}, ""
