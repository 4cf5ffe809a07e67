"""Starting a run from a trained model: ours, or nnU-Net's."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from segwright.data.description import name_key
from segwright.data.labels import LabelScheme
from segwright.errors import InputError, format_list
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.loading import load_model
from segwright.networks.adapting import Change, load_adapted
from segwright.networks.dendrites import Site
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import is_ct
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult, Resources, make_plan
from segwright.planning.settings import Settings
from segwright.pretraining.fine_tuning import PretrainedStart
from segwright.pretraining.store import pretrained_at
from segwright.runs.job import Job

_GENTLER = 0.3
_NEAR_SPACING = 2
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    path: Path
    model: Model

    def plan(self, measured: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
        """It keeps the model's architecture, and its voxel size and CT window where they suit the data."""
        config, recipe, data = vars(self.model.ensemble.architecture)["network"], self.model.preprocessor, measured.data
        if len(config.divisor) != data.dims:
            raise InputError(
                f"{self.path}: is a {len(config.divisor)}D model, but the data is {data.dims}D. Give another."
            )
        if isinstance(recipe, PlanPreprocessor) and recipe.plan.task == measured.task == "count":
            settings = {"count.attention": recipe.plan.count.attention} | settings
        kept: Settings = {f"network.{key}": value for key, value in config.model_dump(mode="json").items()}
        if isinstance(recipe, PlanPreprocessor) and recipe.plan.transformer.enabled:
            kept |= {
                f"transformer.{key}": value for key, value in recipe.plan.transformer.model_dump(mode="json").items()
            }
        if isinstance(recipe, PlanPreprocessor):
            kept |= _structure_of(recipe.plan)
        kept |= (
            {"custom.network": recipe.plan.custom.network}
            if isinstance(recipe, PlanPreprocessor) and self.model.ensemble.architecture.is_custom
            else {}
        )
        if clash := [key for key in kept if settings.get(key, kept[key]) != kept[key] and key != "network.dropout"]:
            raise InputError(f"--init keeps the model's architecture, so {clash[0]} cannot be set. Leave it out.")
        first = make_plan(measured, resources, kept | settings).plan
        if (
            isinstance(recipe, PlanPreprocessor)
            and recipe.plan.grown
            and _gives(recipe.plan, recipe.data) != _gives(first, data)
        ):
            kept["grown"] = [site.model_dump() for site in _without_heads(recipe)]
        is_near = (np.abs(np.log(np.divide(recipe.spacing, first.target_spacing))) < np.log(_NEAR_SPACING)).all()
        if is_near and measured.task != "classify":
            kept["target_spacing"] = list(recipe.spacing)
        windows = recipe.normalisation
        if len(windows) == len(data.channels) and all(w.clip and is_ct(measured, c) for c, w in enumerate(windows)):
            pairs = zip(windows, first.normalisation, strict=True)
            kept["normalisation"] = [window.model_dump(mode="json") | {"air": own.air} for window, own in pairs]
        kept["optimizer.lr"] = float(f"{first.optimizer.lr * _GENTLER:.2g}")
        planned = make_plan(measured, resources, kept | settings)
        for key in kept.keys() - settings.keys():
            planned.reasons[key] = "" if key.startswith("network.") else "As in the model that it starts from."
        planned.reasons["network"] = "That of the model that it starts from."
        if "optimizer.lr" not in settings:
            planned.reasons["optimizer.lr"] = "Lower than from scratch, so that what was learnt is kept."
        return planned

    def load(self, network: nn.Module, data: DataProfile, plan: Plan) -> dict[str, list[str]]:
        """Of an ensemble, the first member's weights."""
        ensemble, recipe = self.model.ensemble, self.model.preprocessor
        rows = _continued(self.model.labels, data.labels)
        outputs = dict(zip((s.name for s in data.labels.structures), data.labels.structure_outputs(), strict=True))
        before, names = (
            _named_rows(recipe.plan, recipe.data) if isinstance(recipe, PlanPreprocessor) else [],
            _named_rows(plan, data),
        )
        if before or names:
            rows = [before.index(name) if name in before else None for name in names or [""] * len(rows)]
            outputs = {name: row for row, name in enumerate(names)} or outputs
        change = Change(
            ensemble.architecture.channels, len(before) or self.model.labels.outputs, len(data.channels), rows
        )
        found = load_adapted(network, ensemble.weights[0](), change)
        lists = (f"{kind}: {format_list(names, 6) or 'none'}" for kind, names in found.items() if kind != "loaded")
        fresh = [name for name, row in outputs.items() if rows[row] is None]
        log.info(
            "Starting from %s. Tensors loaded: %d; %s. New classes: %s.",
            *(self.path, len(found["loaded"]), "; ".join(lists), format_list(fresh, 8) or "none"),
        )
        return found


def start_of(job: Job) -> Start | PretrainedStart:
    assert job.init
    if job.settings.get("search.enabled"):
        raise InputError("search and --init cannot go together: the network that it finds trains from scratch.")
    if stored := pretrained_at(job.init):
        return PretrainedStart(job.init, stored)
    model = load_model([job.init], torch.device("cpu"), network=job.own.network)
    if model.preprocessor.takes_texts:
        raise InputError("That model classifies texts, and this needs one of images.")
    if model.ensemble.is_onnx:
        raise InputError(f"{job.init}: an ONNX model cannot be trained. Give the run, or its .safetensors export.")
    return Start(job.init, model)


def _structure_of(plan: Plan) -> Settings:
    """Its cells and dendrites."""
    if plan.search.enabled and not plan.cells.down:
        raise InputError("--init: that model is still being searched. Finish its run first.")
    cells = {f"cells.{name}": nodes for name, nodes in plan.cells.model_dump(mode="json").items() if nodes}
    return cells | ({"grown": [site.model_dump() for site in plan.grown]} if plan.grown else {})


def _gives(plan: Plan, data: DataProfile) -> object:
    return plan.task, data.labels, plan.maps.names


def _without_heads(recipe: PlanPreprocessor) -> list[Site]:
    """The dendrites that other outputs can keep. In the user's own network, any module of that width may be a head."""
    plan = recipe.plan
    if not plan.custom.network:
        return [site for site in plan.grown if site.name.partition(".")[0] not in ("head", "side_head")]
    return [site for site in plan.grown if site.channels != plan.outputs(recipe.data)]


def _named_rows(plan: Plan, data: DataProfile) -> list[str]:
    """The head's outputs, unless they are a mask's classes. They continue only those of the same name."""
    names = [f"{name_key(structure.name)} ({plan.task})" for structure in data.labels.structures]
    if plan.task == "detect":
        return names + [f"{what} along {axis}" for what in ("size", "offset") for axis in "zyx"[-data.dims :]]
    return names if plan.task == "classify" else list(plan.maps.names)


def _continued(old: LabelScheme, new: LabelScheme) -> list[int | None]:
    """Classes are matched by name, and one without a name by its value."""
    rows: list[int | None] = [None] * new.outputs
    if old.regions == new.regions:
        rows[0] = None if new.regions else 0
        for structure, row in zip(new.structures, new.structure_outputs(), strict=True):
            for before, source in zip(old.structures, old.structure_outputs(), strict=True):
                is_unnamed = structure.name.isdecimal() or before.name.isdecimal()
                if (
                    before.values == structure.values
                    if is_unnamed
                    else name_key(before.name) == name_key(structure.name)
                ):
                    rows[row] = source
    return rows
