"""Join several models into one ensemble."""

from collections.abc import Sequence
from dataclasses import replace

from segwright.data.description import name_key
from segwright.errors import InputError, format_list
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor

_SHARED_SETTINGS = {"task", "spacing", "preprocessing", "crop", "target_spacing", "normalisation", "patch"}


def average_models(models: Sequence[Model], names: Sequence[object]) -> Model:
    """Return the model whose probabilities are the mean of theirs. It has the first one's postprocessing."""
    first = models[0]
    for model, name in zip(models, names, strict=True):
        if _describe_interface(model) != _describe_interface(first):
            raise InputError(
                f"{name}: takes {model.preprocessor.channels} channel(s) and gives {model.labels.describe()}, but "
                f"{names[0]} takes {first.preprocessor.channels} and gives {first.labels.describe()}. "
                "An ensemble's models must agree."
            )
    if len(models) == 1:
        return first
    windows = _describe_windows(first)
    if windows and all(_describe_windows(model) == windows for model in models):
        return _pool_networks(models)
    if not all(model.task.outputs.classes for model in models):
        raise InputError(f"{format_list(names)}: models of this task can be averaged only if they have one plan.")
    return replace(first, submodels=models)


def _pool_networks(models: Sequence[Model]) -> Model:
    # The costliest network goes first, since time and memory are planned for the first.
    ordered = sorted(models, key=lambda model: -model.ensemble.architecture.structure.cost)
    ensembles = [model.ensemble for model in ordered]
    structures = [
        structure
        for ensemble in ensembles
        for structure in ensemble.structures or [ensemble.architecture.structure] * len(ensemble.weights)
    ]
    pooled = replace(
        ensembles[0],
        weights=[load for ensemble in ensembles for load in ensemble.weights],
        structures=structures if len(set(structures)) > 1 else (),
    )
    first = models[0].preprocessor
    assert isinstance(first, PlanPreprocessor)
    provenance, *others = (model.task.data.provenance for model in ordered if model.task.data)
    data = first.data.model_copy(update={"provenance": provenance and provenance.add_members(others)})
    preprocessor = PlanPreprocessor(first.plan.restructure(structures[0].changes), data)
    return replace(models[0], preprocessor=preprocessor, ensemble=pooled)


def _describe_interface(model: Model) -> object:
    labels = model.labels
    classes = sorted(zip(labels.structure_outputs(), map(name_key, model.task.class_names), strict=True))
    return model.preprocessor.channels, classes, labels.paint, labels.overlap or labels.values


def _describe_windows(model: Model) -> object:
    """Return a value that is equal for models that can share their preprocessing and their windows, or None."""
    if model.submodels or model.ensemble.is_onnx or not isinstance(model.preprocessor, PlanPreprocessor):
        return None
    plan = model.preprocessor.plan
    data = model.preprocessor.data
    return (
        plan.model_dump(include={*_SHARED_SETTINGS, *model.task.output_settings}),
        plan.network_settings(),
        plan.augmentation.mirror_axes,
        "mm" if data.unit == "mm" else data.assumed_spacing,
        data.reading,
    )
