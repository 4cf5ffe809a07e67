"""Run an nnU-Net model folder as a `Model`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.config import Config
from segwright.data.images.loading import match_channel_count
from segwright.data.images.rules import VERSION_1_RULES
from segwright.data.labels.scheme import LabelScheme
from segwright.engine.hardware import fastest_precision
from segwright.errors import InputError, format_list, format_shape
from segwright.inference.building import drop_side_heads
from segwright.inference.components import keep_largest_component
from segwright.inference.ensemble import Ensemble, WeightLoader
from segwright.inference.model import Model
from segwright.inference.preprocessor import LoadedImage, Preprocessor, warn_of_odd_spacing
from segwright.inference.window_planning import WindowPlan
from segwright.interop.nnunet import plans
from segwright.interop.nnunet.checkpoints import NnUNetCheckpoint, read_nnunet_checkpoint, rename_weights
from segwright.interop.nnunet.folder import ModelFolder
from segwright.logs import log
from segwright.networks.architecture import Architecture, Head
from segwright.networks.unet import UNetConfig
from segwright.planning.distribution.checks import measure_value_ranges, warn_of_intensities
from segwright.plugins import load_plugin
from segwright.preprocessing.inverse import Grids, InverseTransform, require_dims
from segwright.preprocessing.nnunet import preprocess_as_nnunet
from segwright.storage.text import read_json
from segwright.volumes.box import Shape
from segwright.volumes.formats.names import stem
from segwright.volumes.formats.nifti import mm_per_unit
from segwright.volumes.orientation import Orientation, canonical_orientation
from segwright.volumes.volume import Volume

_MIN_HALF_PRECISION_FLOPS = 2e9  # a cheaper window is fast anyway, and fp32 matches nnU-Net best


class NnUNetRecord(Config):
    """The `nnunet` entry in Segwright's export of an nnU-Net model."""

    configuration: plans.Configuration
    mirror_axes: tuple[int, ...]
    postprocessing: Sequence[Sequence[int]]
    """For each step, the class indices whose union is reduced to its largest component."""


class NnUNetPreprocessor(Preprocessor):
    """Reads and preprocesses images as nnU-Net does."""

    trust_grid = True  # nnU-Net pairs channels by index
    reading = VERSION_1_RULES  # nnU-Net takes values and rows as they are stored

    def __init__(self, record: NnUNetRecord, labels: LabelScheme) -> None:
        self.record = record
        self.labels = labels
        self.configuration = record.configuration
        self.spacing = self.configuration.spacing
        self.normalisation = self.configuration.normalisation
        self.channels = len(self.normalisation)
        self.takes_volumes = self.configuration.reader != "NaturalImage2DIO"
        self.finds_components = any(r.masked for r in self.normalisation) or bool(self.configuration.previous_stage)

    def grids(self, image: Volume, name: object) -> Grids:
        """Return the orientation and the voxel sizes with which nnU-Net would read and resample the image."""
        reader = self.configuration.reader
        target = self.spacing
        dims = len(image.shape)
        sidecar = _find_sidecar(name) if reader == "Tiff3DIO" else None
        if dims == 2 or reader == "NaturalImage2DIO":
            require_dims(image, len(target), name)
        if reader.endswith("WithReorient"):
            read = canonical_orientation(image, dims)
        else:  # NIfTI's axes run from the fastest, and nnU-Net's from the slowest
            axes = range(dims)
            read = Orientation(image.shape, tuple(reversed(axes) if image.order == "ijk" else axes), ())
        order = tuple(read.order[axis] for axis in self.configuration.transpose) if dims == 3 else read.order

        if reader == "NaturalImage2DIO":
            spacing = (1.0,) * dims
        elif sidecar:
            sizes = read_json(sidecar)
            with plans.report_parse_errors(sidecar):
                spacing = tuple(float(sizes["spacing"][axis]) for axis in self.configuration.transpose)
                if dims != 3 or not all(0 < size < np.inf for size in spacing):
                    raise InputError("its spacing must be three sizes above 0, for a volume.")
        elif self._has_spacing(image, name):
            spacing = tuple((self._header_spacing(image) or image.spacing)[axis] for axis in order)
        else:
            spacing = (1.0,) * dims if reader == "Tiff3DIO" else (max(target), *target)[-dims:]
        # A 2D model leaves the slices of a volume where they are.
        resampled = (*spacing[: dims - len(target)], *target)
        return Grids(Orientation(image.shape, order, read.flipped), spacing, resampled)

    def preprocess(self, image: LoadedImage, first_stage: Volume | None = None) -> tuple[Tensor, InverseTransform]:
        volume = match_channel_count(image.volume, self.channels, image.name)
        grids = self.grids(volume, image.name)
        self._warn_of_spacing(volume, image.name)
        warn_of_odd_spacing(min(grids.spacing), min(grids.target), image.name)
        for index, (found, rule) in enumerate(zip(measure_value_ranges(volume), self.normalisation, strict=True)):
            # Of the training images, the plans keep only the range inside the labels, and only for CT.
            if rule.clip and (min(found[1], rule.clip[1]) - max(found[0], rule.clip[0])) < np.ptp(rule.clip) / 20:
                warn_of_intensities(image.name, index if self.channels > 1 else None, found, rule.clip)
        return preprocess_as_nnunet(
            volume, grids, self.normalisation, image.name, resamplers=self.configuration.resamplers, earlier=first_stage
        )

    def plan_windows(self, shape: Shape, tta: str, device: torch.device) -> WindowPlan:
        extra = len(shape) - len(self.configuration.patch)  # a 2D model takes a volume slice by slice
        axes = () if tta == "none" else tuple(axis + extra for axis in self.record.mirror_axes)
        return WindowPlan((1,) * extra + self.configuration.patch, axes)

    def largest_window(self, shape: Shape) -> Shape:
        return self.configuration.patch

    def to_record(self) -> dict[str, Any]:
        return {"nnunet": self.record.model_dump(mode="json"), "labels": self.labels.model_dump(mode="json")}

    def _has_spacing(self, image: Volume, name: object) -> bool:
        """Return whether the reader finds a voxel size. The TIFF reader looks only beside a file, never in it."""
        if self.configuration.reader == "Tiff3DIO" and isinstance(name, Path):
            return _find_sidecar(name) is not None
        return image.unit == "mm" or not self.takes_volumes

    def _header_spacing(self, image: Volume) -> tuple[float, ...]:
        """Return a NIfTI header's voxel size, which readers prefer to the affine's. Nibabel readers ignore units."""
        if not hasattr(image.header, "get_zooms"):
            return ()
        scale = 1.0 if self.configuration.reader.startswith("Nibabel") else mm_per_unit(image.header)
        return tuple(float(size) * scale for size in image.header.get_zooms()[: len(image.shape)])

    def _warn_of_spacing(self, image: Volume, name: object) -> None:
        header_spacing = self._header_spacing(image)
        if self._has_spacing(image, name):
            if header_spacing and not np.allclose(header_spacing, image.spacing, rtol=0.01):
                message = "%s: its affine has voxels of %s mm, but nnU-Net reads %s from its header, and that is used."
                log.warning(message, name, format_shape(image.spacing), format_shape(header_spacing))
        elif self.configuration.reader == "Tiff3DIO":
            log.warning('%s has no CASE.json beside it, with {"spacing": [z, y, x]}. nnU-Net then assumes 1.', name)
        else:
            log.warning("%s states no voxel size. That of the model is assumed.", name)


def _find_sidecar(name: object) -> Path | None:
    if not isinstance(name, Path):
        return None
    path = name.with_name(re.sub(r"_\d{4}$", "", stem(name)) + ".json")
    return path if path.is_file() else None


def import_model(
    folder: ModelFolder, device: torch.device, *, postprocessing: bool, later_stages: Sequence[str] = ()
) -> Model:
    """Return the model in an nnU-Net folder. `later_stages` names the cascade stages that depend on it."""
    plans_file = folder.root / "plans.json"
    first = read_nnunet_checkpoint(folder.checkpoints[0])
    configuration = plans.read_configuration(plans_file, first.configuration)
    labels = plans.read_labels(folder.root / "dataset.json")
    if any(name.endswith("running_mean") for name in first.weights):  # nnUNetTrainerBN overrides its plans
        configuration = replace(configuration, network=configuration.network.model_copy(update={"norm": "batch"}))
    if not set(first.mirror_axes) <= set(range(len(configuration.patch))):
        raise InputError(f"{folder.checkpoints[0]}: asks to mirror the axes {first.mirror_axes}, which it lacks.")
    stage = configuration.previous_stage
    later_stages = [*later_stages, first.configuration]
    if stage in later_stages:
        raise InputError(f"{plans_file}: its stages lead back to {stage}. Copy the model's own plans.")

    log.info("nnU-Net model: %s, %s, fold(s) %s.", first.configuration, first.trainer, format_list(folder.folds, 10))
    steps_file = folder.find_postprocessing() if postprocessing else None
    steps = plans.read_postprocessing(steps_file, labels) if steps_file else []
    if steps:
        log.info("Applying %s, which nnUNetv2_predict does not. --no-postprocessing leaves it out.", steps_file)
    record = {"configuration": configuration, "mirror_axes": sorted(set(first.mirror_axes)), "postprocessing": steps}
    weights = [partial(_load_weights, path, configuration.network) for path in folder.checkpoints]
    model = restore_nnunet_model({"nnunet": record, "labels": labels}, weights, device)
    for index, path in enumerate(folder.checkpoints):
        _check_weights(path, read_nnunet_checkpoint(path) if index else first, model.ensemble.architecture)
    if not stage:
        return model
    first_stage = import_model(folder.find_first_stage(stage), device, postprocessing=False, later_stages=later_stages)
    if first_stage.labels.values != labels.values:
        raise InputError(f"{folder.root}: its first stage, {stage}, has other labels. Give it its own first stage.")
    return replace(model, first_stage=first_stage)


def restore_nnunet_model(stored: Mapping[str, Any], weights: Sequence[WeightLoader], device: torch.device) -> Model:
    """Return the nnU-Net model that a record from `to_record` describes, without any first stage."""
    record = NnUNetRecord.model_validate(stored["nnunet"])
    labels = LabelScheme.model_validate(stored["labels"])
    configuration = record.configuration
    channels = len(configuration.normalisation) + (len(labels.values) - 1 if configuration.previous_stage else 0)
    architecture = Architecture(network=configuration.network, channels=channels, head=Head(labels.outputs))
    task = load_plugin("tasks", "semantic").prediction("semantic", labels)
    fastest = fastest_precision(device, suits_kernels=architecture.suits_kernels)
    if device.type == "cuda":
        fastest = "fp16"  # as it was trained
    ensemble = Ensemble(
        architecture=architecture,
        weights=weights,
        outputs=task.outputs,
        device=device,
        precision=fastest if architecture.cost(configuration.patch).flops > _MIN_HALF_PRECISION_FLOPS else "fp32",
        averages_logits=True,
        is_second_stage=bool(configuration.previous_stage),
    )
    values = [np.take(labels.values, step).tolist() for step in record.postprocessing]
    steps = [partial(keep_largest_component, values=each) for each in values]
    return Model(NnUNetPreprocessor(record, labels), ensemble, task, steps)


def _load_weights(path: Path, network: UNetConfig) -> dict[str, Tensor]:
    weights = drop_side_heads(rename_weights(read_nnunet_checkpoint(path).weights, network))
    return {name: tensor.clone() for name, tensor in weights.items()}  # so that the file's memory map can be closed


def _check_weights(path: Path, stored: NnUNetCheckpoint, architecture: Architecture) -> None:
    shapes = {name: tensor.shape for name, tensor in architecture.build_empty().state_dict().items()}
    weights = drop_side_heads(rename_weights(stored.weights, architecture.network))
    found = {name: getattr(value, "shape", ()) for name, value in weights.items()}
    mismatches = [f"it also holds {name}" for name in found if name not in shapes]
    mismatches += [f"it lacks {name}" for name in shapes if name not in found]
    for name, shape in found.items():
        if shape != shapes.get(name, shape):
            mismatches.append(f"{name} is {format_shape(shape)}, not {format_shape(shapes[name])}")
    if mismatches:
        raise InputError(
            f"{path}: is not the network that plans.json and dataset.json describe ({mismatches[0]}). "
            f"If its trainer, {stored.trainer}, builds a network of its own, run it with nnU-Net."
        )
