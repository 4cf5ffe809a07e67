"""Write the report of a run or a cross-validation from its folder, so that it can be rewritten after the run."""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from segwright.engine.devices import describe_device
from segwright.errors import TrainingError, format_list
from segwright.evaluation.evaluator import Evaluation, find_evaluator
from segwright.evaluation.output import add_scores
from segwright.inference.checkpoints import checkpoint_path
from segwright.metrics.scores import Scores
from segwright.planning.plan_file import plan_rows
from segwright.reports import training_sections as sections
from segwright.reports.curves import History
from segwright.reports.history import read_history
from segwright.reports.page import Page, Text, write_page
from segwright.runs.final_scores import ValidationCases, add_validation_facts, describe_missed_classes
from segwright.runs.job import Job
from segwright.runs.run_folder import Run, RunFolder, is_held_out
from segwright.storage.checkpoint import is_complete_file, read_record
from segwright.storage.formats import read_versioned, write_json
from segwright.storage.paths import strip_folders
from segwright.version import __version__

FORMAT = 1


def record_ending(run: Run, warnings: Sequence[str]) -> None:
    """Write `ending.json`: the time, warnings, versions and device of the command that finished the run."""
    write_json(run.folder.ending, {"format": FORMAT, **_describe_ending(run, warnings)})


def report_finished(run: Run, scores: Scores) -> None:
    """Write the report of a run that has its scores."""
    ending: dict[str, Any] = {"seconds": 0, "warnings": [], "facts": {"Versions": f"Segwright {run.record.release}"}}
    if run.folder.ending.exists():
        ending = read_versioned(run.folder.ending, FORMAT)
    scores = add_validation_facts(run, scores)  # an earlier release's scores lack them
    trained = len(run.record.train)
    if run.record.fold == "all" and not run.plan.dendrites.enabled:
        basis = f"All {trained} case(s) were trained on, and none was held out."
    elif scores.get("same_image") or not scores["held_out"]:
        basis = f"The split: {run.record.split}."
    else:
        how = run.record.split.replace("nnU-Net's", "a random share, nnU-Net's")
        basis = f"Trained on {trained} case(s), and scored on others that were held out: {how}."
    _report_images(run, scores, basis + _describe_scoring(scores), ending)


def report_unfinished(run: Run, warnings: Sequence[str], error: TrainingError | None = None) -> None:
    """Write the report of a run without scores: one that is in progress, was interrupted, or failed with `error`."""
    basis = "This run is not finished, so it has no scores yet. The same command resumes it."
    if error:
        basis = "This run failed. " + ("Its message names cases." if run.plan.report.private else str(error))
    _report_images(run, {}, basis, _describe_ending(run, warnings) | {"seconds": 0})


def report_cross_validation(job: Job, folder: RunFolder, runs: Sequence[Run], pooled: Scores) -> None:
    """Write the report of a cross-validation's pooled scores."""
    private = runs[0].plan.report.private
    folds = list(map(ValidationCases, runs))
    basis = (
        f"Each case was scored by the one of {len(runs)} models whose fold it is in. Each fold has a report of its "
        f"own, with its curves and its plan.{_describe_scoring(pooled)}"
    )
    page = Page(
        title="Segwright cross-validation",
        summary=[Text(basis)],
        warnings=[*_data_warnings(runs, private), *describe_missed_classes(pooled)],
        facts={"Command": job.command(private=private), "Versions": f"Segwright {__version__}"},
        private=private,
    )
    by_case = {name: fold for fold in folds for name in fold.cases}
    add_scores(page, Evaluation(pooled, folds[0].legend, lambda name: by_case[name].load_pair(name)))
    write_page(folder.report, page)


def add_training(
    page: Page, history: History, evaluation: Evaluation, task: str, *, held_out: bool, has_ignore: bool = False
) -> None:
    """Add a run's scores (if any), the outlook for a larger budget, and the training curves to the page."""
    evaluator = find_evaluator(task)
    note = f"{evaluator.curve_name} is {evaluator.pseudo_dice}." + (" Only drawn voxels count." if has_ignore else "")
    outlook = sections.outlook_section(history, evaluator.curve_name, note, held_out=held_out)
    title = evaluator.curve_name + (" (drawn voxels)" if has_ignore else "")
    dice = sections.dice_charts(history, title, evaluation.legend.colours)
    charts = [*dice, *evaluator.training_charts(history), *sections.training_charts(history)]
    page.sections.append(sections.curve_section(charts))
    if evaluation.scores:
        page.warnings += describe_missed_classes(evaluation.scores)
        add_scores(page, evaluation, [outlook])
    else:
        page.sections.insert(0, outlook)
    if not page.warnings:
        page.summary.append(Text("There are no warnings."))


def _report_images(run: Run, scores: Scores, basis: str, ending: Mapping[str, Any]) -> None:
    private = run.plan.report.private
    facts = {"Command": run.job.command(private=private)}
    if "decoder" in scores:
        facts["Decoder"] = "; ".join(f"{key} {value}" for key, value in scores["decoder"].items())
    suffixes = (path.stem.removeprefix("final-") for path in run.folder.root.glob("checkpoints/final-*"))
    steps = sorted(map(int, filter(str.isdecimal, suffixes)))
    if steps:
        ends = format_list(steps)
        facts["Continued"] = f"It ended at step {ends}, and was given more. To repeat it, give those budgets in turn."
    history = read_history(run.folder.log)
    checkpoints = filter(is_complete_file, (run.folder.final, checkpoint_path(run.folder.root, "latest")))
    stored: Mapping[str, Any] = next(map(read_record, checkpoints), {})
    page = Page(
        title="Segwright report" if private else f"Segwright report: {run.folder.root.resolve().name}",
        summary=[Text(strip_folders(basis))],
        warnings=[*_data_warnings([run], private), *ending["warnings"]],
        sections=[sections.structure_section(history, run.plan.restructure(stored.get("structure", {})).cells)],
        facts={**facts, "Seed": str(run.record.seed), **ending["facts"]},
        private=private,
    )
    validation = ValidationCases(run)
    evaluation = Evaluation(scores, validation.legend, validation.load_pair)
    has_ignore = run.record.data.labels.ignore is not None
    add_training(page, history, evaluation, run.record.task, held_out=is_held_out(run.record), has_ignore=has_ignore)
    page.sections.append(sections.plan_section(plan_rows(run.record.plan, run.record.reasons)))
    page.sections.append(sections.time_section(history, ending["seconds"]))
    write_page(run.folder.report, page)


def _data_warnings(runs: Sequence[Run], private: bool) -> list[str]:
    return list(dict.fromkeys(forms[private] for run in runs for forms in run.record.warnings))


def _describe_scoring(scores: Scores) -> str:
    notes = ""
    if scores.get("tta") == "none":
        notes += " To save time, some were not mirrored, so predictions may be a little better."
    if scores.get("largest_only"):
        notes += f" Only the largest part of {format_list(scores['largest_only'], 8)} is kept."
    correlation = scores.get("confidence_correlation")
    if correlation is not None:
        notes += f" The model's confidence has a rank correlation of {correlation:.2f} with Dice here."
    return notes


def _describe_ending(run: Run, warnings: Sequence[str]) -> dict[str, Any]:
    versions = f"Segwright {__version__}, PyTorch {torch.__version__}, Python {platform.python_version()}"
    device = f"{describe_device(run.job.device)}, {platform.system()} on {platform.machine()}"
    if run.job.ranks.world > 1:
        device = f"{run.job.ranks.world} ranks, each on {device}"
    return {"seconds": run.job.elapsed(), "warnings": list(warnings), "facts": {"Versions": versions, "Device": device}}
