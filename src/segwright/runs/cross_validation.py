"""Train every fold in turn, and pool their scores. The folder then predicts as their ensemble."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segwright.data.splits.folds import count_folds
from segwright.engine.budget import Budget
from segwright.errors import InputError
from segwright.evaluation.evaluator import find_evaluator
from segwright.logs import log, silence_log
from segwright.metrics.scores import Scores
from segwright.planning.plan import GRID_SETTINGS
from segwright.planning.settings import Settings, flatten_plan
from segwright.runs.filtering import choose_filters, needs_filters
from segwright.runs.final_scores import add_validation_facts, save_scores
from segwright.runs.images import ImageExperiment
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.run_folder import RunFolder
from segwright.runs.run_report import report_cross_validation, report_finished
from segwright.runs.trainer import Trainer

_ENSEMBLE_SETTINGS = ("task", *GRID_SETTINGS, "wide_windows", "network", "encoder", "augmentation.mirror_axes")
"""Settings that the planner might choose differently for each fold, but that the members of an ensemble must share."""
_POOLING_FRACTION = 0.02


def cross_validate(job: Job, path: Path, *, quiet: bool) -> Scores:
    """Train each fold, and return the pooled scores. Ranks other than 0 return an empty dict.

    A time budget is divided among the folds, and a step budget applies to each. All use fold 0's grid and network.
    """
    folder = RunFolder(path)
    if folder.record.exists():
        raise InputError(f"{path}: holds a single run. Give another folder for a cross-validation.")
    if job.ranks.is_main and not (path / "fold_0").exists():
        folder.require_free(job.config.paths)
    with silence_log(True):
        count = count_folds(open_source(job, patients=folder.read_fold_patients()).dataset)
    budget = Budget(seconds=job.budget.seconds * (1 - _POOLING_FRACTION) / count) if job.budget.seconds else job.budget
    shared: Settings = {}
    runs = []
    scores = []
    for fold in range(count):
        log.info("%s", f"Fold {fold} ({fold + 1} of {count}):")
        fold_job = replace(
            job,
            fold=fold,
            budget=budget,
            settings=shared | job.settings,
            user_parts=replace(
                job.user_parts, plugins=copy.deepcopy(job.user_parts.plugins)
            ),  # no state may carry over
            began=time.monotonic() if fold else job.began,
        )
        experiment = ImageExperiment(fold_job, path / f"fold_{fold}")
        scores.append(Trainer(experiment, quiet=quiet).train())
        if job.ranks.is_main:
            runs.append(experiment.run)
        first_plan = RunFolder(path / "fold_0").read_record().plan
        prefixes = _ENSEMBLE_SETTINGS + first_plan.planning.ensemble_settings
        shared = {key: value for key, value in flatten_plan(first_plan).items() if key.startswith(prefixes)}
    if not job.ranks.is_main:
        return {}
    if any(map(needs_filters, runs, scores)):
        scores = choose_filters(runs, scores)
        for run, filtered in zip(runs, scores, strict=True):
            report_finished(run, filtered)
    pooled = save_scores(folder, _pool_scores(runs[0].record.task, list(map(add_validation_facts, runs, scores))))
    report_cross_validation(job, folder, runs, pooled)
    return pooled


def _pool_scores(task: str, folds: Sequence[Scores]) -> Scores:
    pooled = find_evaluator(task).summarise({name: case for fold in folds for name, case in fold["cases"].items()})
    pooled["split"] = f"cross-validation, {len(folds)} folds"
    pooled["folds"] = [next(iter(fold["mean"].values())) for fold in folds]  # the first metric, such as Dice
    pooled["held_out"] = all(fold["held_out"] for fold in folds)
    for key in ("missing", "unreadable", "tuned"):
        items = dict.fromkeys(item for fold in folds for item in fold.get(key, ()))
        if items:
            pooled[key] = list(items)
    for key in ("sampled", "same_image"):
        if any(key in fold for fold in folds):
            pooled[key] = any(fold.get(key) for fold in folds)
    if "largest_only" in folds[0]:
        pooled["largest_only"] = folds[0]["largest_only"]
    if "tuned_on" in folds[0]:
        pooled["tuned_on"] = sum(fold["tuned_on"] for fold in folds)
    return pooled
