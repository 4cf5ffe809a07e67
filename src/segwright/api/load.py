"""`segwright.load`."""

from collections.abc import Sequence

from segwright.engine.hardware import find_device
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
    """Open a run folder, one of its checkpoints, an export, or an nnU-Net model folder. Nothing in it is executed.

    Several of them, and the `folds` of a cross-validation or of an nnU-Net model (by default, all), are averaged.
    `checkpoint` is `final`, `best` or `latest`. By default it is the final one, or the latest of an unfinished run.
    `postprocessing` is that which was chosen for the model, if any. `network` is your own, if it was trained with one.
    """
    paths = parse_paths(model)
    return load_model(
        paths, find_device(device), checkpoint=checkpoint, folds=folds, postprocessing=postprocessing, network=network
    )
