"""Store any model as one checkpoint, with its folds, its first stage or its submodels, and restore it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from segwright.engine.devices import avoid_apple_gpu
from segwright.inference.building import build_model, member_groups
from segwright.inference.model import Model
from segwright.interop.nnunet.model import restore_nnunet_model
from segwright.networks.custom_architecture import Network
from segwright.storage.checkpoint import Checkpoint
from segwright.texts.model import build_text_model


def pack_model(model: Model) -> Checkpoint:
    """Return a checkpoint that contains the whole model."""
    if model.submodels:
        parts = {f"part-{index}": pack_model(submodel) for index, submodel in enumerate(model.submodels)}
        record: dict[str, Any] = {"task": model.task.name, "committee": [part.record for part in parts.values()]}
    else:
        weights = model.ensemble.weights
        parts = {name: Checkpoint({}, load()) for name, load in zip(member_groups(len(weights)), weights, strict=True)}
        record = describe_model(model) | {"members": len(weights)}
        if model.ensemble.structures:
            record["structures"] = [structure.changes for structure in model.ensemble.structures]
        if model.first_stage:
            parts["first-stage"] = pack_model(model.first_stage)
            record["first_stage"] = parts["first-stage"].record
    return Checkpoint(record, {f"{group}/{n}": x for group, part in parts.items() for n, x in part.tensors.items()})


def describe_model(model: Model) -> dict[str, Any]:
    """Return the plain data that rebuilds a single-stage model, except for its weights."""
    return {"task": model.task.name, **model.preprocessor.to_record(), **model.task.tuned}


def unpack_model(stored: Checkpoint, device: torch.device, network: Network | None) -> Model:
    """Return the model in a checkpoint from `pack_model` or from a run. `network` is its custom network, if any."""
    record = stored.record

    def unpack_part(part: Mapping[str, Any], group: str) -> Model:
        return unpack_model(Checkpoint(part, stored.group(group)), device, network)

    if "committee" in record:
        submodels = [unpack_part(part, f"part-{index}") for index, part in enumerate(record["committee"])]
        return replace(submodels[0], submodels=submodels)
    if "text" in record:
        return build_text_model(stored, avoid_apple_gpu(device, "texts"))
    if "nnunet" not in record:
        return build_model(stored, device, network)
    model = restore_nnunet_model(record, [stored.group(name).copy for name in member_groups(record["members"])], device)
    model.ensemble.check_weights()
    if "first_stage" in record:
        return replace(model, first_stage=unpack_part(record["first_stage"], "first-stage"))
    return model
