"""Score predictions against the ground truth, and write the scores as a table and a report."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segwright.api.in_memory import store_masks
from segwright.arguments import check_arguments
from segwright.data.label_record import LabelRecord
from segwright.data.task_guess import check_task_name
from segwright.errors import InputError, format_list, format_shape
from segwright.evaluation.evaluator import Evaluation, Request, find_evaluator
from segwright.evaluation.output import add_caveats, add_scores, write_cases
from segwright.evaluation.paper.folder import require_safe_paper, write_paper
from segwright.evaluation.table_evaluator import find_table
from segwright.inference.model import Model
from segwright.logs import LogRecorder, record_log, show_log
from segwright.metrics.lesions import LESION_RULES
from segwright.metrics.scores import Scores
from segwright.planning.settings import validate_settings
from segwright.predictions.placement import require_safe_file
from segwright.reports.page import Page, Text, write_page
from segwright.runs.held_out_masks import describe_fold, find_runs, open_predictions
from segwright.storage.origins import Origin, write_with_origin
from segwright.storage.paths import PathLike, display_path, strip_folders
from segwright.version import __version__
from segwright.volumes.formats.names import exists


@check_arguments
def evaluate(
    predictions: Any,
    truth: Any,
    *,
    task: str | None = None,
    tolerance: float | Mapping[str | int, float] | None = None,
    spacing: float | Sequence[float] | None = None,
    threshold: float | None = None,
    background: bool = False,
    trust_grid: bool = False,
    compare: Any = None,
    csv: PathLike | None = None,
    report: PathLike | None = None,
    images: PathLike | None = None,
    private: bool = False,
    target: str | None = None,
    ignore: int | str | None = None,
    structures: Any = None,
    lesions: str | None = None,
    vessels: bool = False,
    paper: PathLike | None = None,
) -> Scores:
    """Return the overlap, the surface distances and more for each case and class, with statistics, as plain data.

    Tables of counts, boxes or classes get that task's metrics instead. Options that are not passed default to those of
    the model that wrote the predictions.

    Args:
        predictions: A mask, a table, a folder of predictions, or a run or its model, for its held-out cases. Or a list,
            or a dictionary by case name, of arrays, volumes, or SimpleITK or nibabel images.
        truth: The ground truth: a mask, a folder of masks paired by name, a data folder, or masks in memory.
        task: The task's name. With `instances`, or masks of object ids, objects are matched and scored too.
        tolerance: The surface Dice tolerance in mm, or one for each class by name. By default, the in-plane spacing.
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
        structures: The classes to score, as the setting of that name gives them.
        lesions: Score every class lesion by lesion, by BraTS's rules for `glioma`, `meningioma` or `metastases`.
        vessels: Give every class a clDice.
        paper: A folder to write a paper's tables, a Bland-Altman plot and a paragraph of methods to.
    """
    sizes = [spacing] if isinstance(spacing, int | float) else list(spacing or ())
    if not all(0 < size < math.inf for size in sizes):
        raise InputError(f"The spacing is {format_shape(sizes)}. Give sizes above 0, in mm.")
    by_class = {str(name): mm for name, mm in tolerance.items()} if isinstance(tolerance, Mapping) else {"": tolerance}
    if not all(0 <= mm < math.inf for mm in by_class.values() if mm is not None):
        raise InputError(f"The tolerance is {tolerance}. Give a distance of at least 0, in mm.")
    if lesions not in (None, *LESION_RULES):
        raise InputError(f"lesions cannot be '{lesions}'. Give one of {', '.join(LESION_RULES)}.")
    if paper:
        require_safe_paper(Path(paper))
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
    options: dict[str, Any] = {"task": task, "spacing": sizes or None, "threshold": threshold, "ignore": ignore}
    options |= {"background": background or None, "trust_grid": trust_grid or None}
    overrides = {key: None if value == "none" else value for key, value in options.items() if value is not None}
    if structures:
        overrides |= validate_settings({"structures": structures}, "")
    with show_log(quiet=True), record_log() as notes, TemporaryDirectory() as folder:
        predictions, compare = (_find_run(each) if isinstance(each, Model) else each for each in (predictions, compare))
        sides = {"predictions": (predictions, truth), "truth": (truth, predictions), "compare": (compare, truth)}
        paths = {name: store_masks(*pair, Path(folder, name)) for name, pair in sides.items() if pair[0] is not None}
        request = Request(
            predictions=paths["predictions"],
            truth=paths["truth"],
            given=LabelRecord.model_validate(overrides),
            known=LabelRecord(),
            fold=None,
            tolerance=by_class.get(""),
            target=target,
            images=Path(images) if images else None,
            class_tolerances={name: mm for name, mm in by_class.items() if name and mm is not None},
            lesions=lesions,
            vessels=vessels,
        )
        evaluation = _evaluate(request, paths.get("compare"), task)
        if report:
            options |= {"tolerance": tolerance, "target": target, "lesions": lesions, "vessels": vessels or None}
            options["structures"] = overrides.get("structures")
            _write_report(Path(report), evaluation, list(paths.values()), options, notes, private=private)
    if csv:
        with write_with_origin(Path(csv), Origin()) as temporary:
            write_cases(temporary, evaluation.scores)
    if paper:
        write_paper(Path(paper), evaluation.scores, list(map(describe_fold, find_runs(paths["predictions"]))))
    return evaluation.scores


def _find_run(model: Model) -> Path:
    if not (model.path and find_runs(model.path)):
        raise InputError("This model is not a run's final one, so it has no held-out masks. Predict, and score those.")
    return model.path


def _evaluate(request: Request, other: Path | None, task: str | None) -> Evaluation:
    first, facts = open_predictions(request)
    if other is None:
        evaluation = _score(first, task)
        return evaluation._replace(scores=add_caveats(evaluation.scores | facts))
    second, other_facts = open_predictions(request._replace(predictions=other))
    known = second.known.model_copy(update=first.known.model_dump(exclude_defaults=True))  # one truth serves both
    evaluation = _score(first._replace(known=known), task)
    scores = evaluation.scores | facts
    return evaluation._replace(scores=add_caveats(scores | _compare(scores, second._replace(known=known), other_facts)))


def _write_report(
    path: Path,
    evaluation: Evaluation,
    sides: Sequence[Path],
    options: Mapping[str, Any],
    notes: LogRecorder,
    *,
    private: bool,
) -> None:
    shown = ["PREDICTIONS", "TRUTH", "OTHER"][: len(sides)] if private else list(map(display_path, sides))
    basis = f"The predictions in {shown[0]} against the truth in {shown[1]}."
    if shown[2:]:
        basis += f" The other predictions are {shown[2]}."
    page = Page(
        title="Segwright evaluation",
        summary=[Text(strip_folders(basis))],
        warnings=list(dict.fromkeys(notes.blanked if private else notes.warnings)),
        facts={"Command": _format_command(shown, options), "Versions": f"Segwright {__version__}"},
        private=private,
    )
    add_scores(page, evaluation)
    with write_with_origin(path, Origin()) as temporary:
        write_page(temporary, page)


def _score(request: Request, task: str | None) -> Evaluation:
    found = find_table(request.predictions, task)
    if found and request.other_folds:
        raise InputError(f"{found[1]}: is one fold's table. The run's validation.json has the scores of all its folds.")
    evaluator, path = found or (find_evaluator(task or request.known.task), request.predictions)
    return evaluator.score_files(request._replace(predictions=path))


def _compare(scores: Scores, request: Request, facts: Scores) -> Scores:
    """Return the entries to add to `scores` for the comparison with the request's predictions."""
    evaluator = find_evaluator(scores.get("task"))
    other = _score(request, evaluator.task).scores | facts
    unpaired = sorted(scores["cases"].keys() ^ other["cases"].keys())
    if unpaired:
        cause = f"only one of the two has a prediction for {format_list(unpaired)}"
        raise InputError(f"{request.predictions}: {cause}. Predict the same cases with both.")
    keys: Scores = {"comparison": evaluator.compare(scores, other)}
    if other.get("edited") or other.get("edited_table"):
        keys["other_edited"] = other.get("edited") or list(other["cases"])
    if other.get("held_out") is False:
        keys["other_training_cases"] = other.get("training_cases") or list(other["cases"])
    return keys


def _format_command(paths: Sequence[str], options: Mapping[str, Any]) -> str:
    words = ["segwright", "evaluate", *paths[:2]]
    if paths[2:]:
        words += ["--compare", paths[2]]
    for name, value in options.items():
        flag = f"--set={name}" if name in ("target", "ignore", "structures") else f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            value = [f"{key}={mm}" if key else mm for key, mm in value.items()]
        if value is True:
            words.append(flag)
        elif value is not None:
            words.append(f"{flag}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return shlex.join(words)
