"""Opening a model of any kind."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from segwright.engine.hardware import find_device
from segwright.errors import InputError
from segwright.inference.model import Model, own_model
from segwright.inference.saved import read_model
from segwright.interop.nnunet.folder import find_folder
from segwright.interop.nnunet.model import import_model


def load(
    model: str | os.PathLike[str],
    *,
    checkpoint: str | None = None,
    device: str = "auto",
    folds: Sequence[int | str] | None = None,
    postprocessing: bool = True,
) -> Model:
    """Opens a run folder, one of the files in its `checkpoints`, or an nnU-Net model folder. Nothing is executed.

    `checkpoint` is `final`, `best` or `latest`. By default it is the final one, or the latest of an unfinished run.
    Of an nnU-Net model, the `folds` are averaged (by default, all), and its `postprocessing.json` is applied.
    """
    found, path = find_device(device), Path(model)
    if folder := find_folder(path, folds, checkpoint):
        return import_model(folder, found, postprocessing=postprocessing)
    stored = read_model(path, checkpoint)
    if folds:
        raise InputError(f"{model}: is one model, so no folds can be chosen. Those are for nnU-Net's model folders.")
    if (task := stored.record.get("task")) != "semantic":
        raise InputError(f"{model}: is a model for the task {task}, which this release lacks. Upgrade Segwright.")
    try:
        return own_model(stored, found)
    except (KeyError, ValidationError) as error:
        raise InputError(f"{model}: its plan is damaged, or is from a later release. Upgrade Segwright.") from error
