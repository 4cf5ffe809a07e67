"""Every fold in turn, with their scores pooled. The folder then predicts as their ensemble."""

import copy
import json
import logging
import time
from dataclasses import replace
from pathlib import Path

from segwright.data.splits import fold_count
from segwright.engine.budget import Budget
from segwright.errors import InputError
from segwright.logs import silence_log
from segwright.metrics.scores import Scores
from segwright.planning.settings import Settings, flatten_plan
from segwright.reports.caveats import with_caveats
from segwright.reports.page import Contents, write_report
from segwright.reports.sheets import write_cases
from segwright.runs.filtering import choose_filters
from segwright.runs.final_scores import lost_classes, summary
from segwright.runs.images import ImageExperiment
from segwright.runs.job import Job
from segwright.runs.preparation import open_source
from segwright.runs.run import Run
from segwright.runs.run_findings import case_drawer
from segwright.runs.run_folder import RunFolder
from segwright.runs.run_report import case_reader, report_finished, scoring_notes
from segwright.runs.trainer import Trainer
from segwright.runs.validation_facts import pooled_facts, with_validation_facts
from segwright.storage.atomic import write_text
from segwright.version import __version__

_SHARED = (
    "task",
    "maps",
    "count",
    "decoder.name",
    "preprocessing",
    "crop",
    "target_spacing",
    "normalisation",
    "patch",
    "wide_windows",
    "network",
    "augmentation.mirror_axes",
)
"""What the planner might choose otherwise for another fold, and the members of one ensemble must have alike."""
_SHARE_FOR_POOLING = 0.02
log = logging.getLogger(__name__)


def cross_validate(job: Job, path: Path, *, quiet: bool) -> Scores:
    """Train each fold, and return their pooled scores. On ranks but the first, those are empty.

    A time is shared among the folds, and steps are each fold's. All folds take the first one's grid and network.
    """
    folder = RunFolder(path)
    if folder.record.exists():
        raise InputError(f"{path}: holds a single run. Give another folder for a cross-validation.")
    if job.ranks.writes and not (path / "fold_0").exists():
        folder.require_free(job.given.paths)
    with silence_log(True):
        count = fold_count(open_source(job, patients=folder.read_fold_patients()).dataset)
    budget = Budget(seconds=job.budget.seconds * (1 - _SHARE_FOR_POOLING) / count) if job.budget.seconds else job.budget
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
            own=replace(job.own, plugins=copy.deepcopy(job.own.plugins)),  # no state may carry over
            began=time.monotonic() if fold else job.began,
        )
        experiment = ImageExperiment(fold_job, path / f"fold_{fold}")
        scores.append(Trainer(experiment, quiet=quiet).train())
        if job.ranks.writes:
            runs.append(experiment.run)
        first_plan = RunFolder(path / "fold_0").read_record().plan
        shared = {key: value for key, value in flatten_plan(first_plan).items() if key.startswith(_SHARED)}
    return _pool(job, folder, runs, scores) if job.ranks.writes else {}


def _pool(job: Job, folder: RunFolder, runs: list[Run], each: list[Scores]) -> Scores:
    if runs[0].plan.postprocessing.enabled and any("largest_only" not in scores for scores in each):
        each = choose_filters(runs, each)
        for run, scores in zip(runs, each, strict=True):
            report_finished(run, scores)
    cases = {name: case for scores in each for name, case in scores["cases"].items()}
    pooled: Scores = summary(runs[0].record.task, cases) | {
        "split": f"cross-validation, {len(runs)} folds",
        "folds": [s["mean"][s.get("headline", "dice")] for s in each],
    }
    pooled |= {"largest_only": each[0]["largest_only"]} if "largest_only" in each[0] else {}
    pooled |= {"tuned_on": sum(scores["tuned_on"] for scores in each)} if "tuned_on" in each[0] else {}
    facts = pooled_facts([with_validation_facts(run, scores) for run, scores in zip(runs, each, strict=True)])
    pooled = with_caveats(pooled | facts)
    write_text(folder.scores, json.dumps(pooled, indent=1) + "\n")
    write_cases(folder.sheet, pooled)
    private, readers = (
        runs[0].plan.report.private,
        {name: case_reader(r) for r, s in zip(runs, each, strict=True) for name in s["cases"]},
    )
    contents = Contents(
        title="Segwright cross-validation",
        scores=pooled,
        basis=f"Each case was scored by the one of {len(runs)} models whose fold it is in. Each fold has a report of "
        f"its own, with its curves and its plan.{scoring_notes(pooled)}",
        legend=runs[0].legend,
        warnings=[
            *dict.fromkeys(forms[private] for run in runs for forms in run.record.warnings),
            *lost_classes(pooled),
        ],
        facts={
            "Command": job.command(private=private),
            "Versions": f"Segwright {__version__}",
        },
        private=private,
    )
    drawers = {name: case_drawer(run) for run, scores in zip(runs, each, strict=True) for name in scores["cases"]}
    write_report(folder.report, contents, lambda name: readers[name](name), lambda name: drawers[name](name))
    return pooled
