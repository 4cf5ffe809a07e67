"""Score predictions against the ground truth, and write the scores as a table and a report."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from segwright.data.label_record import LabelRecord
from segwright.data.task_guess import check_task_name
from segwright.errors import InputError, format_list, format_shape
from segwright.evaluation.evaluator import Evaluation, Request, find_evaluator
from segwright.evaluation.output import add_caveats, add_scores, write_cases
from segwright.evaluation.table_evaluator import find_table
from segwright.inference.task import build_task
from segwright.logs import record_log, show_log
from segwright.metrics.scores import Scores
from segwright.predictions.placement import require_safe_file
from segwright.reports.page import Page, Text, write_page
from segwright.runs.run_folder import RunFolder
from segwright.storage.origins import Origin, write_with_origin
from segwright.storage.paths import PathLike, display_path, strip_folders
from segwright.version import __version__
from segwright.volumes.formats.names import container, exists, is_collection


def evaluate(
    predictions: PathLike,
    truth: PathLike,
    *,
    task: str | None = None,
    tolerance: float | None = None,
    spacing: float | Sequence[float] | None = None,
    threshold: float | None = None,
    background: bool = False,
    trust_grid: bool = False,
    compare: PathLike | None = None,
    csv: PathLike | None = None,
    report: PathLike | None = None,
    images: PathLike | None = None,
    private: bool = False,
    target: str | None = None,
    ignore: int | Literal["none"] | None = None,
) -> Scores:
    """Return Dice, IoU, surface Dice and HD95 for each case and class, and their means, as plain data.

    Tables of counts, boxes or classes get that task's metrics instead. Options that are not passed default to those of
    the model that wrote the predictions.

    Args:
        predictions: A mask, a table, or a folder of predictions.
        truth: The ground truth: a mask, a folder of masks paired by name, or a data folder.
        task: The task's name. With `instances`, or masks of object ids, objects are matched and scored too.
        tolerance: The surface Dice tolerance in mm. By default, the in-plane spacing.
        spacing: The voxel size in mm, (z, y, x), for files that specify none.
        threshold: Treat all values above it as one class.
        background: Score the value 0 as a class too.
        trust_grid: Pair voxels by index, even if the headers disagree.
        compare: Other predictions of the same cases, to compare with.
        csv: A file to write each case's scores to.
        report: An HTML file to write the report to.
        images: The folder of images for the report's figures. By default, they are found beside `truth`.
        private: Leave figures and case names out of the report.
        target: The column of the true classes.
        ignore: The ground truth value of voxels that are not scored. `"none"` disables the model's ignore value.
    """
    if not all(isinstance(path, str | os.PathLike) for path in (predictions, truth, compare or "")):
        raise InputError("evaluate takes the paths of masks or folders. Save a volume first, with its `save`.")
    sizes = [spacing] if isinstance(spacing, int | float) else list(spacing or ())
    if not all(0 < size < math.inf for size in sizes):
        raise InputError(f"The spacing is {format_shape(sizes)}. Give sizes above 0, in mm.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance is {tolerance}. Give a distance of at least 0, in mm.")
    if images and not exists(Path(images)):
        raise InputError(f"{images}: does not exist. Give the folder of the images.")
    if not report and (images or private):
        raise InputError("--images and --private are for the report. Give --report FILE too.")
    for path, extension in ((csv, ".csv"), (report, ".html")):
        if path and (Path(path).suffix.lower() != extension or Path(path).is_dir()):
            raise InputError(f"{path}: give the name of a file that ends in {extension}.")
        if path:
            require_safe_file(Path(path))
    if not isinstance(ignore, int | None) and ignore != "none":
        raise InputError(f"ignore is {ignore!r}. Give a label value, or none.")

    task = check_task_name(task)
    options = {"task": task, "spacing": sizes or None, "threshold": threshold, "ignore": ignore}
    options |= {"background": background or None, "trust_grid": trust_grid or None}
    overrides = {key: None if value == "none" else value for key, value in options.items() if value is not None}
    known, fold, facts = _read_origin(Path(predictions))
    if compare:  # both are scored against the same ground truth
        known = _read_origin(Path(compare))[0].model_copy(update=known.model_dump(exclude_defaults=True))
    rules = LabelRecord.model_validate(overrides)
    image_folder = Path(images) if images else None
    request = Request(Path(predictions), Path(truth), rules, known, fold, tolerance, target, image_folder)
    with show_log(quiet=True), record_log() as notes:
        evaluation = _score(request, task)
        scores = evaluation.scores | facts
        if compare:
            scores |= _compare(scores, request._replace(predictions=Path(compare)))
        scores = add_caveats(scores)
    if csv:
        with write_with_origin(Path(csv), Origin()) as temporary:
            write_cases(temporary, scores)
    if report:
        paths = {"PREDICTIONS": predictions, "TRUTH": truth, "OTHER": compare}
        shown = [name if private else display_path(path) for name, path in paths.items() if path]
        basis = f"The predictions in {shown[0]} against the truth in {shown[1]}."
        if compare:
            basis += f" The other predictions are {shown[2]}."
        command = _format_command(shown, options | {"tolerance": tolerance, "target": target})
        page = Page(
            title="Segwright evaluation",
            summary=[Text(strip_folders(basis))],
            warnings=list(dict.fromkeys(notes.blanked if private else notes.warnings)),
            facts={"Command": command, "Versions": f"Segwright {__version__}"},
            private=private,
        )
        add_scores(page, evaluation._replace(scores=scores))
        with write_with_origin(Path(report), Origin()) as temporary:
            write_page(temporary, page)
    return scores


def _read_origin(predictions: Path) -> tuple[LabelRecord, tuple[str, ...] | None, Scores]:
    """Return the label rules of the model that predicted, and for a run's validation folder its cases and metadata."""
    folder = (predictions if is_collection(predictions) else container(predictions).parent).resolve()
    run = RunFolder(folder.parent)
    if folder != run.masks or not run.record.exists():
        return LabelRecord.read(folder), None, {}
    record = run.read_record()
    overrides = {key: value for key, value in record.settings.items() if key in ("overlap", "partial_labels")}
    labels = build_task(record.plan, record.data).label_record().model_copy(update=overrides)
    scores = run.read_scores() if run.scores.exists() else {}
    facts = {key: scores[key] for key in ("same_image", "tuned") if key in scores}
    return labels, record.validation, facts | {"held_out": record.is_held_out}


def _score(request: Request, task: str | None) -> Evaluation:
    found = find_table(request.predictions, task)
    evaluator, path = found or (find_evaluator(task or request.known.task), request.predictions)
    return evaluator.score_files(request._replace(predictions=path))


def _compare(scores: Scores, request: Request) -> Scores:
    """Return the entries to add to `scores` for the comparison with the request's predictions."""
    evaluator = find_evaluator(scores.get("task"))
    other = _score(request, evaluator.task).scores
    unpaired = sorted(scores["cases"].keys() ^ other["cases"].keys())
    if unpaired:
        cause = f"only one of the two has a prediction for {format_list(unpaired)}"
        raise InputError(f"{request.predictions}: {cause}. Predict the same cases with both.")
    keys: Scores = {"comparison": evaluator.compare(scores, other)}
    if other.get("edited") or other.get("edited_table"):
        keys["other_edited"] = other.get("edited") or list(other["cases"])
    return keys


def _format_command(paths: Sequence[str], options: Mapping[str, Any]) -> str:
    words = ["segwright", "evaluate", *paths[:2]]
    if paths[2:]:
        words += ["--compare", paths[2]]
    for name, value in options.items():
        flag = f"--set={name}" if name in ("target", "ignore") else f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None:
            words.append(f"{flag}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return shlex.join(words)
