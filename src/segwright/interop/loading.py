"""Open a model of any kind: a run, a cross-validation, an export, or an nnU-Net model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import ValidationError

from segwright.errors import InputError, format_list
from segwright.inference.building import average_models
from segwright.inference.checkpoints import read_model
from segwright.inference.model import Model
from segwright.interop.exports.onnx_running import load_onnx
from segwright.interop.nnunet.folder import Folds, find_folder
from segwright.interop.nnunet.model import import_model
from segwright.interop.stored_models import unpack_model
from segwright.logs import log
from segwright.networks.custom_architecture import Network
from segwright.plugins import list_plugins

_PRETRAINED_MESSAGE = "is a pre-trained encoder, which predicts nothing yet. Give it to train --init."


def load_model(
    paths: Sequence[Path],
    device: torch.device,
    *,
    checkpoint: str | None = None,
    folds: Folds = None,
    postprocessing: bool = True,
    network: Network | None = None,
) -> Model:
    """Return the model at a path, or an ensemble if there are several paths. See `segwright.load` for the options."""
    models = []
    names = []
    for given in paths:
        fold_runs = _find_fold_runs(given, folds)
        for path in fold_runs or [given]:
            try:
                model = _load_one(path, device, checkpoint, None if fold_runs else folds, postprocessing, network)
            except (KeyError, TypeError, ValidationError) as error:
                raise InputError(f"{path}: its plan is damaged, or from a later release. Upgrade Segwright.") from error
            if model.preprocessor.takes_texts and len(paths) > 1:
                raise InputError(f"{path}: classifies texts, and cannot be part of an ensemble. Give it alone.")
            for part in () if model.preprocessor.takes_texts or model.ensemble.is_onnx else model.parts:
                part.ensemble.check_device(tuple(2 * step for step in part.ensemble.architecture.divisor))
            models.append(model if postprocessing else replace(model, postprocessing=()))
            names.append(path)
    if len(names) > 1:
        log.info("An ensemble of %s.", format_list(names))
    return average_models(models, names) if len(models) > 1 else models[0]


def _find_fold_runs(path: Path, folds: Folds) -> list[Path]:
    """Return the chosen runs of a cross-validation, or an empty list for any other model."""
    trained = [run for run in sorted(path.glob("fold_*")) if any(run.glob("checkpoints/[!.]*"))]
    runs = {run.name.removeprefix("fold_"): run for run in trained}
    if not runs:
        return []
    chosen = list(map(str, folds or runs))
    for fold in chosen:
        if fold not in runs:
            raise InputError(f"{path}: has no fold {fold}. Give some of {format_list(runs, 10)}.")
    if not folds and not (path / "validation.json").exists():
        log.warning("%s is not finished. Only its fold(s) %s are used.", path, format_list(runs, 10))
    return [run for name, run in runs.items() if name in chosen]


def _load_one(
    path: Path, device: torch.device, checkpoint: str | None, folds: Folds, postprocess: bool, network: Network | None
) -> Model:
    extension = path.suffix.lower() if path.is_file() else ""
    if (path / "pretraining.json").exists():
        raise InputError(f"{path}: {_PRETRAINED_MESSAGE}")
    if extension == ".zip":
        raise InputError(f"{path}: a .zip is for other programs. Give a run, a .safetensors or an .onnx file.")
    if extension == ".onnx":
        if checkpoint or folds:
            raise InputError(f"{path}: is one model, so no checkpoint or folds can be chosen. Leave them out.")
        return load_onnx(path, device)
    nnunet_folder = find_folder(path, folds, checkpoint)
    if nnunet_folder:
        return import_model(nnunet_folder, device, postprocessing=postprocess)
    stored = read_model(path, checkpoint)
    task = stored.record.get("task")
    if folds:
        raise InputError(f"{path}: is one model, so no folds can be chosen. Those are for cross-validations.")
    if task == "pretrain":
        raise InputError(f"{path}: {_PRETRAINED_MESSAGE}")
    if not isinstance(task, str) or task not in list_plugins("tasks"):
        raise InputError(
            f"{path}: is a model for the task {task}, which this release lacks. "
            "Upgrade Segwright, or install the package that offers the task."
        )
    return unpack_model(stored, device, network)
