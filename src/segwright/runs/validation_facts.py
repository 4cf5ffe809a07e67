"""Record how far a run's scores are from those of all its cases, held out. The caveats are worded from these facts."""

from collections.abc import Sequence
from pathlib import Path

from segwright.data.label_record import LabelRecord
from segwright.inference.task import build_task
from segwright.metrics.scores import Scores
from segwright.runs.run_folder import Run, RunFolder
from segwright.volumes.formats.names import container, is_collection


def read_origin(predictions: Path) -> tuple[LabelRecord, tuple[str, ...] | None, Scores]:
    """Return how the predictions' model read its labels, and for a run's validation folder its fold and its facts."""
    folder = (predictions if is_collection(predictions) else container(predictions).parent).resolve()
    run = RunFolder(folder.parent)
    if folder != run.masks or not run.record.exists():
        return LabelRecord.read(folder), None, {}
    record = run.read_record()
    given: dict[str, object] = {
        key: record.settings[key] for key in ("overlap", "partial_labels") if key in record.settings
    }
    labels = build_task(record.plan, record.data).label_record().model_copy(update=given)
    scores = run.read_scores() if run.scores.exists() else {}
    facts = {key: scores[key] for key in ("same_image", "tuned") if key in scores}
    return labels, record.validation, facts | {"held_out": record.is_held_out}


def validation_facts(run: Run, scores: Scores) -> Scores:
    """Return the scores' keys for the cases that they leave out, and for all that training learnt from the others."""
    facts: Scores = {"held_out": run.record.is_held_out}
    missing = [name for name in run.record.validation if name not in scores["cases"]]
    if missing:
        facts |= {"missing": missing, "sampled": len(missing) > len(scores.get("unreadable", ()))}
    if not {case.images for case in run.split.train if case.box}.isdisjoint(c.images for c in run.split.validation):
        facts["same_image"] = True
    choices = {
        "the decoder's thresholds": scores.get("tuned_on"),
        "the classes of which only the largest part is kept": scores.get("largest_only"),
        "the network's growth": run.plan.dendrites.enabled,
        "when training stopped": run.plan.early_stopping.enabled,
    }
    if any(choices.values()):
        facts["tuned"] = [choice for choice, is_made in choices.items() if is_made]
    return facts


def pooled_facts(folds: Sequence[Scores]) -> Scores:
    """Return those keys for the folds of a cross-validation together."""
    facts: Scores = {"held_out": all(fold["held_out"] for fold in folds)}
    for key in ("missing", "unreadable", "tuned"):
        items = dict.fromkeys(item for fold in folds for item in fold.get(key, ()))
        if items:
            facts[key] = list(items)
    for key in ("sampled", "same_image"):
        if any(key in fold for fold in folds):
            facts[key] = any(fold.get(key) for fold in folds)
    if "largest_only" in folds[0]:
        facts["largest_only"] = folds[0]["largest_only"]
    if "tuned_on" in folds[0]:
        facts["tuned_on"] = sum(fold["tuned_on"] for fold in folds)
    return facts
