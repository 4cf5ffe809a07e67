"""An nnU-Net model folder as a model that our predictor runs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels import LabelScheme
from segwright.data.reading import FIRST_VERSION
from segwright.engine.hardware import fastest_precision
from segwright.errors import InputError, format_list, format_shape
from segwright.inference.components import keep_largest_of
from segwright.inference.ensemble import Ensemble
from segwright.inference.model import Model
from segwright.inference.preprocessor import warn_of_odd_spacing
from segwright.interop.nnunet.checkpoints import Stored, read_stored, renamed
from segwright.interop.nnunet.folder import Folder
from segwright.interop.nnunet.plans import Configuration, read_configuration, read_labels
from segwright.interop.nnunet.postprocessing import read_postprocessing
from segwright.interop.nnunet.readers import grids_for, header_sizes, states_spacing
from segwright.networks.cost import cost_of
from segwright.networks.frozen import outline
from segwright.networks.unet import UNetConfig
from segwright.planning.likeness import value_ranges, warn_of_intensities
from segwright.preprocessing.inverse import Grids, InverseTransform
from segwright.preprocessing.nnunet import preprocess_as_nnunet
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.box import Array, Shape
from segwright.volumes.volume import Volume

_FLOPS_WORTH_16_BITS = 2e9  # a smaller window takes no time either way, and fp32 agrees best
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NnUNetRecipe:
    configuration: Configuration
    mirror_axes: tuple[int, ...]
    postprocessing: Sequence[Sequence[int]]
    trust_grid = True  # nnU-Net pairs channels by index
    own_network = None
    reading = FIRST_VERSION  # nnU-Net takes values and rows as they are stored

    @property
    def channels(self) -> int:
        return len(self.configuration.normalisation)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(self.configuration.spacing)

    @property
    def normalisation(self) -> Sequence[Normalisation]:
        return self.configuration.normalisation

    @property
    def takes_volumes(self) -> bool:
        return self.configuration.reader != "NaturalImage2DIO"

    @property
    def labels_parts(self) -> bool:
        masked = any(how.masked for how in self.configuration.normalisation)
        return bool(masked or self.postprocessing or self.configuration.previous_stage)

    def grids(self, image: Volume, name: object) -> Grids:
        return grids_for(image, name, self.configuration)

    def preprocess(self, image: Volume, name: object, earlier: Volume | None) -> tuple[Tensor, InverseTransform]:
        own, grids = self.configuration, self.grids(image, name)
        if own.reader == "Tiff3DIO" and not states_spacing(image, name, own.reader):
            log.warning(
                '%s has no CASE.json beside it, with {"spacing": [z, y, x]}. As in nnU-Net, 1 is assumed.', name
            )
        elif not states_spacing(image, name, own.reader):
            log.warning("%s states no voxel size. That of the model is assumed.", name)
        elif (sizes := header_sizes(image, own.reader)) and not np.allclose(sizes, image.spacing, rtol=0.01):
            log.warning(
                "%s: its affine has voxels of %s mm, but nnU-Net reads %s from its header, and that is used.",
                *(name, format_shape(image.spacing), format_shape(sizes)),
            )
        warn_of_odd_spacing(min(grids.spacing), min(grids.target), name)
        for index, (found, how) in enumerate(zip(value_ranges(image), own.normalisation, strict=True)):
            # Of the training images, the plans keep only the range inside the labels, and only for CT.
            if how.clip and (min(found[1], how.clip[1]) - max(found[0], how.clip[0])) < np.ptp(how.clip) / 20:
                warn_of_intensities(name, index if self.channels > 1 else None, found, how.clip)
        return preprocess_as_nnunet(image, grids, own.normalisation, name, resamplers=own.resamplers, earlier=earlier)

    def windows(self, shape: Shape, tta: str) -> tuple[Shape, tuple[int, ...]]:
        extra = len(shape) - len(self.configuration.patch)  # a 2D model takes a volume slice by slice
        axes = () if tta == "none" else tuple(axis + extra for axis in self.mirror_axes)
        return (1,) * extra + self.configuration.patch, axes

    def widest_window(self, shape: Shape) -> Shape:
        return self.configuration.patch

    def tidy(self, classes: Array) -> Array:
        for members in self.postprocessing:
            keep_largest_of(classes, members)
        return classes


def import_model(folder: Folder, device: torch.device, *, postprocessing: bool, later: Sequence[str] = ()) -> Model:
    """`later` names the stages of a cascade that lead here."""
    path, first = folder.root / "plans.json", read_stored(folder.checkpoints[0])
    configuration, labels = read_configuration(path, first.configuration), read_labels(folder.root / "dataset.json")
    network, stage = configuration.network, configuration.previous_stage
    if any(name.endswith("running_mean") for name in first.weights):  # nnUNetTrainerBN overrides its plans
        network = network.model_copy(update={"norm": "batch"})
    channels = len(configuration.normalisation) + (len(labels.values) - 1 if stage else 0)
    shapes = {name: value.shape for name, value in outline(network, channels, labels.outputs).state_dict().items()}
    for checkpoint in folder.checkpoints:
        _require_fit(
            checkpoint, first if checkpoint == folder.checkpoints[0] else read_stored(checkpoint), network, shapes
        )
    if not set(first.mirror_axes) <= set(range(len(network.divisor))):
        raise InputError(f"{folder.checkpoints[0]}: asks to mirror the axes {first.mirror_axes}, which it lacks.")
    if stage in (*later, first.configuration):
        raise InputError(f"{path}: its stages lead back to {stage}. Copy the model's own plans.")

    log.info("nnU-Net model: %s, %s, fold(s) %s.", first.configuration, first.trainer, format_list(folder.folds, 10))
    steps = []
    if postprocessing and (found := folder.postprocessing()) and (steps := read_postprocessing(found, labels)):
        log.info("Applying %s, which nnUNetv2_predict does not. --no-postprocessing leaves it out.", found)
    weights = [partial(_weights, checkpoint, network) for checkpoint in folder.checkpoints]
    earlier = None
    if stage:
        earlier = import_model(
            folder.first_stage(stage), device, postprocessing=False, later=[*later, first.configuration]
        )
        if earlier.labels.values != labels.values:
            raise InputError(f"{folder.root}: its first stage, {stage}, has other labels. Give it its own first stage.")
    recipe = NnUNetRecipe(replace(configuration, network=network), tuple(sorted(set(first.mirror_axes))), steps)
    return Model(recipe, nnunet_ensemble(recipe, labels, weights, device), earlier)


def nnunet_ensemble(
    recipe: NnUNetRecipe,
    labels: LabelScheme,
    weights: Sequence[Callable[[], Mapping[str, Tensor]]],
    device: torch.device,
) -> Ensemble:
    own = recipe.configuration
    channels = recipe.channels + (len(labels.values) - 1 if own.previous_stage else 0)
    fastest = "fp16" if device.type == "cuda" else fastest_precision(device)  # on a GPU, as it was trained
    flops = cost_of(own.network, channels, labels.outputs, own.patch).flops
    return Ensemble(
        config=own.network,
        channels=channels,
        labels=labels,
        weights=weights,
        device=device,
        precision=fastest if flops > _FLOPS_WORTH_16_BITS else "fp32",
        logits=True,
        earlier_classes=bool(own.previous_stage),
    )


def _weights(path: Path, network: UNetConfig) -> dict[str, Tensor]:
    """Copies, so that the file's map can go."""
    return {name: tensor.clone() for name, tensor in _used(read_stored(path), network).items()}


def _used(stored: Stored, network: UNetConfig) -> dict[str, Tensor]:
    return {
        name: value for name, value in renamed(stored.weights, network).items() if not name.startswith("side_head.")
    }


def _require_fit(path: Path, stored: Stored, network: UNetConfig, shapes: dict[str, torch.Size]) -> None:
    found = {name: getattr(value, "shape", ()) for name, value in _used(stored, network).items()}
    faults = [f"it also holds {name}" for name in found if name not in shapes]
    faults += [f"it lacks {name}" for name in shapes if name not in found]
    faults += [
        f"{n} is {format_shape(found[n])}, not {format_shape(shapes[n])}"
        for n in found
        if n in shapes and found[n] != shapes[n]
    ]
    if faults:
        raise InputError(
            f"{path}: is not the network that plans.json and dataset.json describe ({faults[0]}). "
            f"If its trainer, {stored.trainer}, builds a network of its own, run it with nnU-Net."
        )
