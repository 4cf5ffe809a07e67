"""Build a model from one of Segwright's checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from segwright.engine.hardware import fastest_precision
from segwright.errors import InputError
from segwright.inference.ensemble import Ensemble, WeightLoader
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.inference.task import build_task
from segwright.networks.custom_architecture import Network
from segwright.networks.structure import Structure
from segwright.planning.plan import DataProfile, Plan
from segwright.storage.checkpoint import Checkpoint

_MAX_MEMBERS = 1000


def build_model(checkpoint: Checkpoint, device: torch.device, network: Network | None = None) -> Model:
    """Return the checkpoint's model. `network` is the user's own, if the model was trained with one."""
    members = [checkpoint.group(name) for name in member_groups(checkpoint.record.get("members", 1))]
    structures = [Structure.model_validate(structure) for structure in checkpoint.record.get("structures", ())]
    if len(structures) not in (0, len(members)):
        raise InputError("The model describes another number of networks than it holds. Copy it again.")
    model = assemble_model(checkpoint.record, device, network)
    if not model.ensemble.architecture.is_custom:
        members = list(map(drop_side_heads, members))
    weights: Sequence[WeightLoader] = [member.copy for member in members]
    ensemble = replace(model.ensemble, weights=weights, structures=structures)
    ensemble.check_weights()
    return replace(model, ensemble=ensemble)


def assemble_model(record: Mapping[str, Any], device: torch.device, network: Network | None = None) -> Model:
    """Return the model that a checkpoint's record describes, still without weights."""
    plan = Plan.model_validate(record["plan"]).restructure(record.get("structure", {}))
    data = DataProfile.model_validate(record["data"])
    task = build_task(plan, data, record)
    ensemble = Ensemble(
        architecture=plan.architecture(data, network),
        weights=[],
        outputs=task.outputs,
        device=device,
        precision="fp32" if plan.precision == "fp32" else fastest_precision(device),
    )
    return Model(PlanPreprocessor(plan, data), ensemble, task, task.postprocessing())


def member_groups(count: int) -> list[str]:
    """Return the names under which a file keeps the weights of an ensemble's networks."""
    if not 1 <= count <= _MAX_MEMBERS:
        raise InputError(f"The model claims {count} networks, and the limit is {_MAX_MEMBERS}. Copy it again.")
    return ["model", *(f"model-{index}" for index in range(1, count))]


def drop_side_heads(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the weights without those of deep supervision, which prediction does not use."""
    return {name: tensor for name, tensor in weights.items() if not name.startswith("side_head.")}
