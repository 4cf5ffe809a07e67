"""Opening a model of any kind."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import ValidationError

from segwright.data.task_names import TASKS
from segwright.engine.hardware import find_device
from segwright.errors import InputError, format_list
from segwright.inference.committee import together
from segwright.inference.model import Model
from segwright.inference.saved import read_model
from segwright.inference.texts import TextModel
from segwright.interop.exports.onnx_running import onnx_model
from segwright.interop.nnunet.folder import find_folder
from segwright.interop.nnunet.model import import_model
from segwright.interop.stored_models import unpacked
from segwright.methods.own_parts import Network
from segwright.storage.checkpoint import Checkpoint
from segwright.storage.paths import PathLike, paths_of

log = logging.getLogger(__name__)


def load(
    model: PathLike | Sequence[PathLike],
    *,
    checkpoint: str | None = None,
    device: str = "auto",
    folds: Sequence[int | str] | None = None,
    postprocessing: bool = True,
    network: Network | None = None,
) -> Model | TextModel:
    """Opens a run folder, one of its checkpoints, an export, or an nnU-Net model folder. Nothing in it is executed.

    Several of them, and the `folds` of a cross-validation or of an nnU-Net model (by default, all), are averaged.
    `checkpoint` is `final`, `best` or `latest`. By default it is the final one, or the latest of an unfinished run.
    `postprocessing` is that which was chosen for the model, if any. `network` is your own, if it was trained with one.
    """
    found, models, names = find_device(device), [], []
    for given in paths_of(model):
        if (given / "pretraining.json").exists():
            raise InputError(f"{given}: is a pre-trained encoder, which predicts nothing yet. Give it to train --init.")
        own_folds = _own_folds(given, folds)
        for path in own_folds or [given]:
            if path.suffix.lower() == ".zip" and path.is_file():
                raise InputError(f"{path}: a .zip is for other programs. Give a run, a .safetensors or an .onnx file.")
            if path.suffix.lower() == ".onnx" and path.is_file():
                if checkpoint or folds:
                    raise InputError(f"{path}: is one model, so no checkpoint or folds can be chosen. Leave them out.")
                with _readable(path):
                    models.append(onnx_model(path, found, postprocessing=postprocessing))
            elif not own_folds and (folder := find_folder(path, folds, checkpoint)):
                models.append(import_model(folder, found, postprocessing=postprocessing))
            else:
                stored = read_model(path, checkpoint)
                if folds and not own_folds:
                    raise InputError(
                        f"{path}: is one model, so no folds can be chosen. Those are for cross-validations."
                    )
                if "text" in stored.record:
                    if len(paths_of(model)) > 1:
                        raise InputError(f"{path}: classifies texts, and cannot be part of an ensemble. Give it alone.")
                    return TextModel(stored, found)
                models.append(_own(path, stored, found, network, postprocessing=postprocessing))
            names.append(path)
    if len(names) > 1:
        log.info("An ensemble of %s.", format_list(names))
    return together(models, names)


def for_images(model: Model | TextModel) -> Model:
    if isinstance(model, TextModel):
        raise InputError("That model classifies texts, and this needs one of images.")
    return model


def _own_folds(path: Path, folds: Sequence[int | str] | None) -> list[Path]:
    """The runs of a cross-validation. Empty for anything else."""
    runs = {
        run.name.removeprefix("fold_"): run for run in sorted(path.glob("fold_*")) if any(run.glob("checkpoints/[!.]*"))
    }
    if runs and (absent := [fold for fold in map(str, folds or ()) if fold not in runs]):
        raise InputError(f"{path}: has no fold {absent[0]}. Give some of {format_list(runs, 10)}.")
    if runs and not folds and not (path / "validation.json").exists():
        log.warning("%s is not finished. Only its fold(s) %s are used.", path, format_list(runs, 10))
    return [run for name, run in runs.items() if not folds or name in map(str, folds)]


def _own(
    path: Path, stored: Checkpoint, device: torch.device, network: Network | None, *, postprocessing: bool
) -> Model:
    if stored.record.get("task") == "pretrain":
        raise InputError(f"{path}: is a pre-trained encoder, which predicts nothing yet. Give it to train --init.")
    if (task := stored.record.get("task")) not in TASKS:
        raise InputError(f"{path}: is a model for the task {task}, which this release lacks. Upgrade Segwright.")
    with _readable(path):
        return unpacked(stored, device, network, postprocessing=postprocessing)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{path}: its plan is damaged, or is from a later release. Upgrade Segwright.") from error
