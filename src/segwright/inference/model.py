"""A trained model: from an image to a mask on the image's own grid."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from segwright.datasets.images import cleaned, read_image, with_channels
from segwright.engine.hardware import autocast, channels_last, fastest_precision, find_device, placed
from segwright.errors import InputError
from segwright.inference.decoding import activate, decide
from segwright.inference.effort import effort, require_tta
from segwright.inference.predictor import predict_scores
from segwright.inference.saved import read_model
from segwright.networks.unet import UNet
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.preprocessing import preprocess
from segwright.storage.checkpoint import Checkpoint
from segwright.volumes.volume import Volume

PathLike = str | os.PathLike[str]
_ODD_SPACING = 8
log = logging.getLogger(__name__)


class Model:
    """Made by `segwright.load` and `segwright.train`. Only `predict` is public."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.plan = Plan.model_validate(checkpoint.record["plan"])
        self.data = DataProfile.model_validate(checkpoint.record["data"])
        self.device = device
        self._precision = "fp32" if self.plan.precision == "fp32" else fastest_precision(device)
        with torch.random.fork_rng([]):
            network = UNet(self.plan.network, len(self.data.channels), self.data.labels.outputs)
        network.load_state_dict(checkpoint.group("model"))
        network.fold_norms()
        self._network = placed(network, device)

    def predict(self, image: PathLike | Sequence[PathLike] | Volume, *, tta: str = "auto") -> Volume:
        """The mask for a file, for the channel files of one case, or for a volume.

        It has the image's grid and the training labels' values. `tta` is `none`, `mirror` (over the axes mirrored in
        training) or `auto`, which mirrors where that is quick.
        """
        if isinstance(image, str | os.PathLike):
            image = [image]
        name: object
        if isinstance(image, Volume):
            name, volume = "The volume", cleaned(image, "The volume")
        elif isinstance(image, list | tuple) and image and all(isinstance(p, str | os.PathLike) for p in image):
            name, volume = image[0], read_image([Path(path) for path in image], trust_grid=self.plan.trust_grid)
        else:
            raise InputError(
                f"A bare {type(image).__name__} has no axis order or voxel size. Give a path, or add the geometry: "
                "segwright.Volume(array[None], affine), or segwright.Volume.from_spacing(array[None], (z, y, x))."
            )
        return volume.holding(self.data.labels.to_stored(self.label_values(volume, name, tta).array[0]))

    def label_values(self, image: Volume, name: object, tta: str) -> Volume:
        """As `predict`, for an image that is already clean. Colours stay packed in one channel."""
        require_tta(tta)
        if image.unit != "mm" and self.data.unit == "mm" and not self.plan.spacing:
            log.warning("%s states no voxel size. That of the training images is assumed.", name)
        if image.unit == self.data.unit == "mm":
            sizes = min(image.spacing), min(self.data.assumed_spacing)
            if max(sizes) > _ODD_SPACING * min(sizes):
                log.warning(
                    "%s has voxels of %.3g mm, and the training images had %.3g. Check its header.", name, *sizes
                )
        values, frame = preprocess(with_channels(image, len(self.data.channels), name), self.plan, self.data, name)
        work = effort(frame.resize.new, self.plan, self.data, tta, self.device)
        scores = predict_scores(self._score, values, work.window, mirror_axes=work.mirror_axes, device=self.device)
        classes = frame.restore(scores, partial(decide, scheme=self.data.labels))
        return image.holding(self.data.labels.to_values(classes)[None])

    def _score(self, windows: Tensor) -> Tensor:
        with autocast(self.device, self._precision):
            logits = self._network(channels_last(windows))
        return activate(logits, self.data.labels)


def load(model: PathLike, *, checkpoint: str | None = None, device: str = "auto") -> Model:
    """Opens a run folder, or one of the files in its `checkpoints`. Nothing in them is executed.

    `checkpoint` is `final`, `best` or `latest`. By default it is the final one, or the latest of an unfinished run.
    """
    found, stored = find_device(device), read_model(Path(model), checkpoint)
    if (task := stored.record.get("task")) != "semantic":
        raise InputError(f"{model}: is a model for the task {task}, which this release lacks. Upgrade Segwright.")
    try:
        return Model(stored, found)
    except (KeyError, ValidationError) as error:
        raise InputError(f"{model}: its plan is damaged, or is from a later release. Upgrade Segwright.") from error
