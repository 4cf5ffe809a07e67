"""Any model as one checkpoint, and back: ours or nnU-Net's, with its folds, its first stage or its fellow models."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from segwright.data.labels import LabelScheme
from segwright.inference.building import member_groups, own_model
from segwright.inference.committee import Committee
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.nnunet.model import NnUNetRecipe, nnunet_ensemble
from segwright.methods.own_parts import Network
from segwright.networks.structure import Structure
from segwright.storage.checkpoint import Checkpoint


def packed(model: Model) -> Checkpoint:
    if isinstance(model, Committee):
        parts = {f"part-{index}": packed(each) for index, each in enumerate(model.models)}
        record: dict[str, Any] = {"task": "semantic", "committee": [part.record for part in parts.values()]}
    else:
        count = len(model.ensemble.weights)
        loads = zip(member_groups(count), model.ensemble.weights, strict=True)
        parts, record = {group: Checkpoint({}, load()) for group, load in loads}, described(model) | {"members": count}
        if structures := model.ensemble.structures:
            record["structures"] = [structure.changes for structure in structures]
        if model.first_stage:
            parts["first-stage"] = packed(model.first_stage)
            record["first_stage"] = parts["first-stage"].record
    tensors: dict[str, Tensor] = {f"{group}/{n}": x for group, part in parts.items() for n, x in part.tensors.items()}
    return Checkpoint(record, tensors)


def described(model: Model) -> dict[str, Any]:
    """All but the weights."""
    if not isinstance(recipe := model.recipe, PlanPreprocessor):
        assert isinstance(recipe, NnUNetRecipe)
        own = TypeAdapter(NnUNetRecipe).dump_python(recipe, mode="json")
        return {"task": "semantic", "nnunet": own, "labels": model.labels.model_dump(mode="json")}
    return {
        "task": recipe.plan.task,
        "plan": recipe.plan.model_copy(update=dict(Structure())).model_dump(mode="json"),
        "structure": recipe.plan.structure.model_dump(mode="json"),
        "data": recipe.data.model_dump(mode="json"),
        "largest_only": recipe.largest_only,
        **({"decoder": recipe.decoder.model_dump(mode="json")} if recipe.decoder else {}),
    }


def unpacked(stored: Checkpoint, device: torch.device, network: Network | None, *, postprocessing: bool) -> Model:
    record = stored.record

    def part(own: Mapping[str, Any], group: str) -> Model:
        return unpacked(Checkpoint(own, stored.group(group)), device, network, postprocessing=postprocessing)

    if "committee" in record:
        return Committee([part(own, f"part-{index}") for index, own in enumerate(record["committee"])])
    if "nnunet" not in record:
        return own_model(Checkpoint(tidied(record, postprocessing), stored.tensors), device, network)
    recipe, labels = nnunet_parts(tidied(record, postprocessing))
    ensemble = nnunet_ensemble(recipe, labels, [stored.group(g).copy for g in member_groups(record["members"])], device)
    ensemble.require_fit()
    return Model(recipe, ensemble, part(record["first_stage"], "first-stage") if "first_stage" in record else None)


def nnunet_parts(record: Mapping[str, Any]) -> tuple[NnUNetRecipe, LabelScheme]:
    return TypeAdapter(NnUNetRecipe).validate_python(record["nnunet"]), LabelScheme.model_validate(record["labels"])


def tidied(record: Mapping[str, Any], postprocessing: bool) -> Mapping[str, Any]:
    """With its postprocessing, or without."""
    if postprocessing:
        return record
    without = {"nnunet": {**record["nnunet"], "postprocessing": ()}} if "nnunet" in record else {"largest_only": ()}
    return {**record, **without}
