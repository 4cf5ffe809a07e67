"""What is known of a folder of predictions: how their model read its labels, and the run that they validate."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segwright.data.label_record import LabelRecord
from segwright.metrics.scores import Scores
from segwright.predictions.model_labels import record_of
from segwright.runs.run_folder import RunFolder
from segwright.storage.origins import last_origin
from segwright.volumes.formats.names import container, is_collection

_OF_THE_SPLIT = ("same_image", "tuned")


@dataclass(frozen=True)
class PredictionOrigin:
    labels: LabelRecord
    fold: tuple[str, ...] | None = None
    """For a run's validation masks, the cases that there should be."""
    facts: Scores = field(default_factory=dict)
    """How far those cases were held out."""

    @staticmethod
    def of(predictions: Path) -> "PredictionOrigin":
        folder = (predictions if is_collection(predictions) else container(predictions).parent).resolve()
        run = RunFolder(folder.parent)
        if folder != run.masks or not run.record.exists():
            return PredictionOrigin(LabelRecord.read(folder))
        record = run.read_record()
        given: dict[str, Any] = {
            key: record.settings[key] for key in ("overlap", "partial_labels") if key in record.settings
        }
        labels = record_of(record.data.labels, record.plan).model_copy(update=given)
        scores = run.read_scores() if run.scores.exists() else {}
        facts = {key: scores[key] for key in _OF_THE_SPLIT if key in scores}
        facts["held_out"] = record.is_held_out
        return PredictionOrigin(labels, record.validation, facts)


def trained_on(path: Path) -> tuple[str, ...]:
    """Return the cases of a predicted mask or table whose images trained its model."""
    origin = last_origin(path)
    return origin.trained_on if origin else ()


def training_facts(cases: list[str]) -> Scores:
    """Return the scores' keys for those of their cases that trained the model."""
    return {"held_out": False, "training_cases": cases} if cases else {}
