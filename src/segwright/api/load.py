"""`segwright.load`."""

from collections.abc import Sequence

from segwright.engine.devices import find_device
from segwright.inference.model import Model
from segwright.interop.loading import load_model
from segwright.networks.custom_architecture import Network
from segwright.storage.paths import PathLike, parse_paths


def load(
    model: PathLike | Sequence[PathLike],
    *,
    checkpoint: str | None = None,
    device: str = "auto",
    folds: Sequence[int | str] | None = None,
    postprocessing: bool = True,
    network: Network | None = None,
) -> Model:
    """Load a trained model. No code in its files is executed.

    Args:
        model: A run folder, a checkpoint, an export or an nnU-Net model folder. Several form an ensemble.
        checkpoint: `final`, `best` or `latest`. By default `final`, or `latest` for an unfinished run.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        folds: The folds of a cross-validation or an nnU-Net model to average. By default, all.
        postprocessing: Apply the postprocessing that was chosen for the model, if any.
        network: The custom network, if the model was trained with one.
    """
    paths = parse_paths(model)
    return load_model(
        paths, find_device(device), checkpoint=checkpoint, folds=folds, postprocessing=postprocessing, network=network
    )
