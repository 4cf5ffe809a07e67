"""`segwright.load`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segwright.arguments import check_arguments
from segwright.engine.devices import find_device
from segwright.errors import InputError
from segwright.inference.building import average_models
from segwright.inference.checkpoints import checkpoint_path
from segwright.inference.model import Model
from segwright.interop.loading import load_model
from segwright.networks.custom_architecture import Network
from segwright.storage.paths import PathLike, parse_paths

Models = PathLike | Model | Sequence[PathLike | Model]


@check_arguments
def load(
    model: Models,
    *,
    checkpoint: str | None = None,
    device: str = "auto",
    folds: int | str | Sequence[int | str] | None = None,
    postprocessing: bool = True,
    network: Network | None = None,
) -> Model:
    """Load a trained model. No code in its files is executed.

    Args:
        model: A run folder, a checkpoint, an export, an nnU-Net model folder or a loaded model. Several form an
            ensemble.
        checkpoint: `final`, `best` or `latest`. By default `final`, or `latest` for an unfinished run.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        folds: The fold or folds of a cross-validation or an nnU-Net model to average. By default, all.
        postprocessing: Apply the postprocessing that was chosen for the model, if any.
        network: The custom network, if the model was trained with one.
    """
    folds = [folds] if isinstance(folds, int | str) else folds
    parts = list_models(model)
    paths = [part for part in parts if not isinstance(part, Model)]
    if len(paths) == len(parts):
        resolved = parse_paths(paths)
        options = {"checkpoint": checkpoint, "folds": folds, "postprocessing": postprocessing, "network": network}
        loaded = load_model(resolved, find_device(device), **options)  # type: ignore[arg-type]
        path = checkpoint_path(resolved[0], checkpoint) if checkpoint else resolved[0]
        return replace(loaded, path=path.resolve() if len(resolved) == 1 and not folds else None)
    if checkpoint or folds or not postprocessing:
        raise InputError("A loaded model is used as it is. Give checkpoint, folds and postprocessing when you load it.")
    models = [part if isinstance(part, Model) else load(part, device=device, network=network) for part in parts]
    if device != "auto":
        models = [each.on(find_device(device)) for each in models]
    names = [f"Model {index}" for index in range(len(models))]
    return replace(average_models(models, names), path=None) if len(models) > 1 else models[0]


def list_models(model: Models) -> list[PathLike | Model]:
    """Return one model or several as a list."""
    return list(model) if isinstance(model, Sequence) and not isinstance(model, str) else [model]


def find_path(model: PathLike | Model, network: Network | None = None) -> Path:
    """Return the path of a model, for work that needs its files. They must still hold a loaded model's weights."""
    if not isinstance(model, Model):
        return Path(model)
    stored = load(model.path, device="cpu", network=network) if model.path and model.path.exists() else None
    if model.path and stored and stored.network_digests() == model.network_digests():
        return model.path
    raise InputError("This needs the model's files, but no one path holds it now. Export it, and give that file.")
