"""Tune a trained model's decoding on validation cases, and save the result with the model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from segwright.errors import InputError
from segwright.inference.inputs import LoadedImage
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.prediction import BlendedScores, Prediction
from segwright.inference.task import TuningTime, build_task
from segwright.storage.checkpoint import Checkpoint, read_checkpoint


def tune_model(
    model: Model,
    checkpoint: Path,
    cases: Iterable[tuple[str, LoadedImage, Any]],
    total: int,
    deadline: float,
    time: TuningTime,
) -> tuple[Model, dict[str, Prediction]]:
    """Return the tuned model and the predictions that tuning has made, and update the model's checkpoint.

    `cases` yields names, images and labels. A task with nothing to tune reads none. See `TaskPrediction.tune`.
    """
    settings, predictions = model.task.tune(_predict_scores(model, cases), total, deadline, time)
    if not settings:
        return model, predictions
    stored = read_checkpoint(checkpoint)
    record = {**stored.record, **settings}
    Checkpoint(record, stored.tensors).write(checkpoint)
    assert model.task.plan
    assert model.task.data
    task = build_task(model.task.plan, model.task.data, record)
    return replace(model, task=task, postprocessing=task.postprocessing()), predictions


def _predict_scores(
    model: Model, cases: Iterable[tuple[str, LoadedImage, Any]]
) -> Iterator[tuple[str, BlendedScores, Any]]:
    options = Options()
    for name, image, label in cases:
        try:
            values, inverse = model.preprocessor.preprocess(image)
        except InputError:  # it is reported when the case is scored
            continue
        slabs = model.predict_slabs(values, inverse.resize.new, options)
        yield name, BlendedScores(slabs, inverse, image.volume, options), label
