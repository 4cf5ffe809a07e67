"""Several models as one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from segwright.data.description import name_key
from segwright.errors import InputError, format_list
from segwright.inference.confidence import Confidence
from segwright.inference.decoding import decide
from segwright.inference.model import NO_LIMIT, Allowance, Model, Result
from segwright.inference.options import Options
from segwright.inference.plausibility import plausible_confidence
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.preprocessing.inverse import InverseTransform
from segwright.volumes.volume import Volume

_SAME_WORK = {
    "task",
    "spacing",
    "preprocessing",
    "crop",
    "target_spacing",
    "normalisation",
    "patch",
    "network",
    "transformer",
    "custom",
    "maps",
    "count",
}


def together(models: Sequence[Model], names: Sequence[object]) -> Model:
    """The mean of their probabilities. The first's postprocessing applies."""
    first = models[0]
    for model, name in zip(models, names, strict=True):
        if _outputs(model) != _outputs(first) or model.recipe.channels != first.recipe.channels:
            raise InputError(
                f"{name}: takes {model.recipe.channels} channel(s) and gives {model.labels.describe()}, but {names[0]} "
                f"takes {first.recipe.channels} and gives {first.labels.describe()}. An ensemble's models must agree."
            )
    if len(models) == 1:
        return first
    if _work(first) is None or any(_work(model) != _work(first) for model in models):
        if any(model.ensemble.maps or model.ensemble.head for model in models):
            raise InputError(f"{format_list(names)}: models of this task can be averaged only if they have one plan.")
        return Committee(models)
    return _as_one(models)


def _as_one(models: Sequence[Model]) -> Model:
    """The costliest goes first, since time and memory are planned for the first."""
    recipe, ordered = _own(models[0]), sorted(models, key=lambda model: -_own(model).plan.structure.cost)
    structures = [
        structure
        for model in ordered
        for structure in model.ensemble.structures or [_own(model).plan.structure] * len(model.ensemble.weights)
    ]
    ensemble = replace(
        ordered[0].ensemble,
        weights=[load for model in ordered for load in model.ensemble.weights],
        structures=structures if len(set(structures)) > 1 else (),
        _loaded={},
    )
    first, *others = (_own(model).data.provenance for model in ordered)
    data = recipe.data.model_copy(update={"provenance": first and first.with_members(others)})
    recipe = replace(recipe, plan=recipe.plan.restructured(structures[0].changes), data=data)
    return type(models[0])(recipe, ensemble, palette=models[0].palette)


def _own(model: Model) -> PlanPreprocessor:
    assert isinstance(model.recipe, PlanPreprocessor)
    return model.recipe


def _outputs(model: Model) -> object:
    labels = model.labels
    names = sorted(
        (row, name_key(s.name)) for s, row in zip(labels.structures, labels.structure_outputs(), strict=True)
    )
    return names, labels.paint, labels.overlap or labels.values


def _work(model: Model) -> object:
    """Models with the same can share their preprocessing and their windows."""
    if (
        isinstance(model, Committee)
        or model.ensemble.is_graph
        or not isinstance(recipe := model.recipe, PlanPreprocessor)
    ):
        return None
    plan, data = recipe.plan, recipe.data
    kind = "cells" if plan.cells.down else plan.search.enabled and plan.search
    grid = "mm" if data.unit == "mm" else data.assumed_spacing
    return plan.model_dump(include=_SAME_WORK), plan.augmentation.mirror_axes, kind, grid, data.reading


class Committee(Model):
    """Models on different grids. Each predicts in turn, and their probabilities meet on the image's own."""

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__(models[0].recipe, models[0].ensemble, models[0].first_stage, models[0].palette)
        self.models = models

    @property
    def parts(self) -> Sequence[Model]:
        return [part for model in self.models for part in model.parts]

    def twin(self) -> Model:
        return Committee([model.twin() for model in self.models])

    def require(self, options: Options) -> None:
        if options.uncertainty:
            raise InputError("Maps of uncertainty need models of one plan, as a cross-validation's are. These differ.")
        for model in self.models:
            model.require(options)

    def infer(
        self,
        image: Volume,
        name: object,
        options: Options,
        allowance: Allowance = NO_LIMIT,
        prepared: tuple[Tensor, InverseTransform] | None = None,
    ) -> Result:
        self.require(options)
        each = replace(options, probabilities=True, confidence=False)
        mean = np.zeros((self.labels.outputs, *image.shape), np.float32)
        for model in self.models:
            ordered = model.recipe.reading.in_channel_order(image, name)
            mean += model.infer(ordered, name, each, allowance, prepared).maps["probabilities"] / len(self.models)
            prepared = None
        confidence, classes = Confidence(self.labels), []
        for plane in torch.from_numpy(mean).unbind(1):
            confidence.add(plane)
            classes.append(decide(plane, self.labels).numpy())
        maps = {"probabilities": mean} if options.probabilities else {}
        decided = np.stack(classes)
        if not options.confidence:
            return Result(decided, maps)
        return Result(decided, maps, plausible_confidence(confidence.value, image, decided, self.labels, self.recipe))
