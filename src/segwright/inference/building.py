"""From one of our checkpoints to a model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from segwright.engine.hardware import fastest_precision
from segwright.errors import InputError
from segwright.inference.ensemble import Ensemble
from segwright.inference.findings import MODELS
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.methods.own_parts import Network, UserParts, built
from segwright.networks.dendrites import grow
from segwright.networks.structure import Structure
from segwright.planning.decoder import Decoder
from segwright.planning.plan import DataProfile, Plan
from segwright.storage.checkpoint import Checkpoint

_MOST_MEMBERS = 1000


def own_model(checkpoint: Checkpoint, device: torch.device, network: Network | None = None) -> Model:
    recipe, build = own_recipe(checkpoint.record, device), None
    members = [checkpoint.group(name) for name in member_groups(checkpoint.record.get("members", 1))]
    if (custom := recipe.plan.custom).network:
        own = UserParts(network=network).resolved(custom.model_copy(update={"loss": None, "metrics": ()})).network
        assert own is not None
        build = partial(_own_network, own, recipe.plan, recipe.data)
    else:
        members = [{n: value for n, value in each.items() if not n.startswith("side_head.")} for each in members]
    structures = [Structure.model_validate(each) for each in checkpoint.record.get("structures", ())]
    if len(structures) not in (0, len(members)):
        raise InputError("The model describes another number of networks than it holds. Copy it again.")
    ensemble = replace(own_ensemble(recipe), weights=[m.copy for m in members], build=build, structures=structures)
    ensemble.require_fit()
    return own_kind(recipe, ensemble)


def member_groups(count: int) -> list[str]:
    """Where a file keeps the weights of each of an ensemble's networks."""
    if not 1 <= count <= _MOST_MEMBERS:
        raise InputError(f"The model claims {count} networks, and the limit is {_MOST_MEMBERS}. Copy it again.")
    return ["model", *(f"model-{index}" for index in range(1, count))]


def own_recipe(record: Mapping[str, Any], device: torch.device) -> PlanPreprocessor:
    plan = Plan.model_validate(record["plan"]).restructured(record.get("structure", {}))
    decoder = Decoder.model_validate(record.get("decoder", plan.decoder)) if plan.task == "instances" else None
    data = DataProfile.model_validate(record["data"])
    return PlanPreprocessor(plan, data, device, tuple(record.get("largest_only", ())), decoder)


def own_ensemble(recipe: PlanPreprocessor) -> Ensemble:
    """Still without weights."""
    plan, data = recipe.plan, recipe.data
    return Ensemble(
        config=plan.network,
        channels=len(data.channels),
        labels=data.labels,
        weights=[],
        device=recipe.device,
        precision="fp32" if plan.precision == "fp32" else fastest_precision(recipe.device),
        make=plan.make_network,
        maps=plan.maps if plan.task == "instances" else None,
        head=MODELS[plan.task].head(plan, data) if plan.task in MODELS else None,
    )


def own_kind(recipe: PlanPreprocessor, ensemble: Ensemble) -> Model:
    if recipe.plan.task == "instances":
        return InstanceModel(recipe, ensemble)
    return MODELS.get(recipe.plan.task, Model)(recipe, ensemble, palette=recipe.plan.pictures.palette)


def _own_network(own: Network, plan: Plan, data: DataProfile) -> torch.nn.Module:
    return grow(built(own, len(data.channels), plan.outputs(data)), plan.grown)
