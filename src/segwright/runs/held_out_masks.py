"""Open a run's masks of its validation cases for `evaluate`. A cross-validation has one of every case."""

from pathlib import Path

from segwright.data.label_record import LabelRecord
from segwright.errors import InputError
from segwright.evaluation.evaluator import Request
from segwright.evaluation.paper.methods import TrainedFold
from segwright.inference.task import build_task
from segwright.metrics.scores import Scores
from segwright.runs.run_folder import RunFolder
from segwright.storage.checkpoint import read_record
from segwright.storage.origins import last_origin
from segwright.volumes.formats.names import container, is_collection


def find_runs(path: Path) -> list[RunFolder]:
    """Return the run at a path, the folds of a cross-validation, or the run whose validation masks are there."""
    folder = (path if is_collection(path) else container(path).parent).resolve()
    if folder == RunFolder(folder.parent).masks:
        roots = [folder.parent]
    else:
        roots = [path, *sorted(path.glob("fold_*"))] if is_collection(path) else []
    return [run for run in map(RunFolder, roots) if run.record.exists()]


def open_predictions(request: Request) -> tuple[Request, Scores]:
    """Return the request with what is known of the model that predicted, and any facts for the scores."""
    path = request.predictions
    runs = find_runs(path)
    if not runs:
        folder = path if is_collection(path) and not last_origin(path) else container(path).parent
        return request._replace(known=LabelRecord.read(folder.resolve())), {}
    records = [run.read_record() for run in runs]
    overrides = {key: value for key, value in records[0].settings.items() if key in ("overlap", "partial_labels")}
    known = build_task(records[0].plan, records[0].data).label_record().model_copy(update=overrides)
    is_whole = path in (runs[0].root, runs[0].root.parent)
    if is_whole:
        if not all(each.scores.exists() for each in (*runs, RunFolder(path))):
            raise InputError(f"{path}: is not finished, so it lacks held-out masks. Repeat its command first.")
        request = request._replace(predictions=runs[0].masks, other_folds=[run.masks for run in runs[1:]])
    scored = RunFolder(path) if is_whole else runs[0]
    scores = scored.read_scores() if scored.scores.exists() else {}
    facts = {key: scores[key] for key in ("same_image", "tuned") if key in scores}
    fold = [name for record in records for name in record.validation]
    request = request._replace(known=known, fold=fold, patients=records[0].patients)
    return request, facts | {"held_out": all(record.is_held_out for record in records)}


def describe_fold(run: RunFolder) -> TrainedFold:
    """Return what a paragraph of methods says of a finished run."""
    record = run.read_record()
    steps = read_record(run.final)["step"]
    trained, held_out = ({record.patients.get(name) for name in side} for side in (record.train, record.validation))
    return TrainedFold(record.release, record.plan, record.data, len(record.train), steps, trained.isdisjoint(held_out))
