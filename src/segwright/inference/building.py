"""Build a model from one of Segwright's checkpoints, or as the ensemble of several models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from segwright.data.description import name_key
from segwright.engine.hardware import fastest_precision
from segwright.errors import InputError, format_list
from segwright.inference.ensemble import Ensemble, WeightLoader
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.inference.task import build_task
from segwright.networks.custom_architecture import Network
from segwright.networks.selection import architecture_key
from segwright.networks.structure import NetworkStructure
from segwright.planning.plan import GRID_SETTINGS, DataProfile, Plan
from segwright.storage.checkpoint import Checkpoint

_MAX_MEMBERS = 1000
_SHARED_SETTINGS = {"task", "spacing", *GRID_SETTINGS}


def build_model(checkpoint: Checkpoint, device: torch.device, network: Network | None = None) -> Model:
    """Return the checkpoint's model. `network` is the custom network that it was trained with, if any."""
    members = [checkpoint.group(name) for name in member_groups(checkpoint.record.get("members", 1))]
    structures = [NetworkStructure.model_validate(structure) for structure in checkpoint.record.get("structures", ())]
    if len(structures) not in (0, len(members)):
        raise InputError("The model's metadata does not match its number of networks. Copy it again.")
    model = assemble_model(checkpoint.record, device, network)
    if not model.ensemble.architecture.is_custom:
        members = list(map(drop_side_heads, members))
    ensemble = replace(model.ensemble, weights=[member.copy for member in members], structures=structures)
    ensemble.check_weights()
    return replace(model, ensemble=ensemble)


def assemble_model(record: Mapping[str, Any], device: torch.device, network: Network | None = None) -> Model:
    """Return the model that a checkpoint's record describes, still without weights."""
    plan = Plan.model_validate(record["plan"]).restructure(record.get("structure", {}))
    data = DataProfile.model_validate(record["data"])
    task = build_task(plan, data, record)
    architecture = plan.architecture(data, network)
    fastest = fastest_precision(device, suits_kernels=architecture.suits_kernels)
    precision = "fp32" if plan.precision == "fp32" else fastest
    ensemble = Ensemble(architecture=architecture, weights=[], outputs=task.outputs, device=device, precision=precision)
    return Model(PlanPreprocessor(plan, data), ensemble, task, task.postprocessing())


def member_groups(count: int) -> list[str]:
    """Return the tensor group names under which a file stores an ensemble's networks."""
    if not 1 <= count <= _MAX_MEMBERS:
        raise InputError(f"The model claims {count} networks, and the limit is {_MAX_MEMBERS}. Copy it again.")
    return ["model", *(f"model-{index}" for index in range(1, count))]


def drop_side_heads(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the weights without the deep supervision heads, which prediction does not use."""
    return {name: tensor for name, tensor in weights.items() if not name.startswith("side_head.")}


def average_models(models: Sequence[Model], names: Sequence[object]) -> Model:
    """Return an ensemble that averages the models' probabilities, and uses the first model's postprocessing."""
    first = models[0]
    for model, name in zip(models, names, strict=True):
        if _interface_signature(model) != _interface_signature(first):
            raise InputError(
                f"{name}: takes {model.preprocessor.channels} channel(s) and gives {model.labels.describe()}, but "
                f"{names[0]} takes {first.preprocessor.channels} and gives {first.labels.describe()}. "
                "An ensemble's models must agree."
            )
    windows = _window_signature(first)
    if windows and all(_window_signature(model) == windows for model in models):
        return _pool_networks(models)
    if not all(model.task.outputs.classes for model in models):
        raise InputError(f"{format_list(names)}: models of this task can be averaged only if they have one plan.")
    return replace(first, submodels=models)


def _pool_networks(models: Sequence[Model]) -> Model:
    # The costliest network goes first, since time and memory are planned for the first.
    ordered = sorted(models, key=lambda model: -model.ensemble.architecture.structure.cost)
    weights: list[WeightLoader] = []
    structures: list[NetworkStructure] = []
    for ensemble in (model.ensemble for model in ordered):
        weights += ensemble.weights
        structures += ensemble.structures or [ensemble.architecture.structure] * len(ensemble.weights)
    pooled = replace(ordered[0].ensemble, weights=weights, structures=structures if len(set(structures)) > 1 else ())
    first = models[0].preprocessor
    assert isinstance(first, PlanPreprocessor)
    provenance, *others = (model.task.data.provenance for model in ordered if model.task.data)
    data = first.data.model_copy(update={"provenance": provenance and provenance.add_members(others)})
    preprocessor = PlanPreprocessor(first.plan.restructure(structures[0].changes), data)
    return replace(models[0], preprocessor=preprocessor, ensemble=pooled)


def _interface_signature(model: Model) -> object:
    labels = model.labels
    classes = sorted(zip(labels.structure_outputs(), map(name_key, model.task.class_names), strict=True))
    return model.preprocessor.channels, classes, labels.paint, labels.overlap or labels.values


def _window_signature(model: Model) -> object:
    """Return a value that is equal for models that can share their preprocessing and their windows, or None."""
    if model.submodels or model.ensemble.is_onnx or not isinstance(model.preprocessor, PlanPreprocessor):
        return None
    plan = model.preprocessor.plan
    data = model.preprocessor.data
    settings = plan.model_dump(include={*_SHARED_SETTINGS, *model.task.output_settings})
    unit = "mm" if data.unit == "mm" else data.assumed_spacing
    return settings, architecture_key(plan), plan.augmentation.mirror_axes, unit, data.reading
