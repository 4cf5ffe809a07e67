"""From one of our checkpoints to a model."""

from functools import partial

import torch

from segwright.engine.hardware import fastest_precision
from segwright.errors import InputError
from segwright.inference.ensemble import Ensemble
from segwright.inference.findings import MODELS
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Model
from segwright.inference.recipe import OwnRecipe
from segwright.methods.own_parts import Network, OwnParts, built
from segwright.networks.dendrites import grow
from segwright.planning.decoder import Decoder
from segwright.planning.plan import DataProfile, Plan
from segwright.storage.checkpoint import Checkpoint


def own_model(checkpoint: Checkpoint, device: torch.device, network: Network | None = None) -> Model:
    plan, data = Plan.model_validate(checkpoint.record["plan"]), DataProfile.model_validate(checkpoint.record["data"])
    plan, weights, build = plan.restructured(checkpoint.record.get("structure", {})), checkpoint.group("model"), None
    if plan.custom.network:
        own = OwnParts(network=network).resolved(plan.custom.model_copy(update={"loss": None, "metrics": ()})).network
        assert own is not None
        build = partial(_own_network, own, plan, data)
    else:
        weights = {name: value for name, value in weights.items() if not name.startswith("side_head.")}
    ensemble = Ensemble(
        config=plan.network,
        channels=len(data.channels),
        labels=data.labels,
        weights=[lambda: weights],
        device=device,
        precision="fp32" if plan.precision == "fp32" else fastest_precision(device),
        build=build,
        make=plan.make_network,
        maps=plan.maps if plan.task == "instances" else None,
        head=MODELS[plan.task].head(plan, data) if plan.task in MODELS else None,
    )
    try:
        ensemble.network(0)  # so that damage shows now
    except RuntimeError as error:
        raise InputError(f"The model's weights do not fit its network: {' '.join(str(error).split())[:300]}") from error
    if plan.task == "instances":
        decoder = Decoder.model_validate(checkpoint.record.get("decoder", plan.decoder))
        return InstanceModel(OwnRecipe(plan, data, device, decoder=decoder), ensemble)
    recipe = OwnRecipe(plan, data, device, tuple(checkpoint.record.get("largest_only", ())))
    return MODELS.get(plan.task, Model)(recipe, ensemble, palette=plan.pictures.palette)


def _own_network(own: Network, plan: Plan, data: DataProfile) -> torch.nn.Module:
    return grow(built(own, len(data.channels), plan.outputs(data)), plan.grown)
