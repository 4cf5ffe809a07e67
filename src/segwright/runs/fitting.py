"""The middle of a run: the loop with its plug-ins, from the start or from a checkpoint."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from segwright.engine.budget import Budget, Pace, by_clock, by_steps
from segwright.engine.hardware import can_compile, move_network
from segwright.engine.loop import Loop
from segwright.engine.protocols import Phase
from segwright.errors import InputError, TrainingError
from segwright.inference.building import own_model
from segwright.inference.model import Model
from segwright.inference.saved import checkpoint_path
from segwright.methods.protocols import Setup
from segwright.planning.cache import Cache
from segwright.planning.misplacement import doubts_labels
from segwright.reports.previews import Previews
from segwright.runs.final_scores import Scoring, plan_scoring
from segwright.runs.loader import Loader
from segwright.runs.preparation import in_reading_order
from segwright.runs.run import Run
from segwright.runs.run_report import report_seconds, report_unfinished
from segwright.runs.starting import start_of
from segwright.runs.trainer import Trainer
from segwright.sampling.patches import Example
from segwright.storage.atomic import write_text
from segwright.storage.checkpoint import Checkpoint, is_whole, read_checkpoint
from segwright.tasks import find_task
from segwright.training.monitors import Monitors
from segwright.training.setup import apply_methods, seed_weights

GO, DONE = 1, 2
"""What the first rank tells the others, who wait while it prepares."""

_SECONDS_TO_SAVE = 0.3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    model: Model
    warnings: Sequence[str]
    """Of cases that were left out, and the diagnosis's that still hold."""
    scoring: Scoring


def _examples_of(run: Run) -> tuple[list[Example], list[Example], Loader]:
    """The first training examples, those for validation on patches, and the plug-in that adds the other cases."""
    plan = run.plan
    ranks = run.job.ranks
    cache = Cache(run.folder.cache, run.reader, plan, run.record.data)
    read_first = set(run.record.read_first or (case.name for case in run.split.cases))
    ready = [case for case in run.split.train if case.name in read_first or run.job.budget.steps or cache.holds(case)]
    validation = [case for case in run.split.validation if case.name in read_first]
    validation = validation[: plan.validation.batches * plan.batch]  # patch validation would reach no others
    examples = cache.examples(ready)
    held_out = cache.examples(validation)
    run.reader.forget()

    not_ready = set(run.split.train) - set(ready)
    waiting = [case for case in in_reading_order(run.split) if case in not_ready]
    waiting = list(dict.fromkeys(waiting[ranks.rank :: ranks.world] + waiting))  # each rank fills the cache for all
    return examples, held_out, Loader(examples, waiting, cache.example, run.deadline)


def fit(run: Run, latest: Checkpoint | None, *, quiet: bool) -> Fitted:
    """Every rank calls it, the first once it holds the folder, and the others once that says so."""
    job, folder, plan, data, ranks = run.job, run.folder, run.plan, run.record.data, run.job.ranks
    if plan.batch < ranks.world:
        raise InputError(
            f"A batch of {plan.batch} cannot be shared among {ranks.world} ranks. Start fewer, or set a larger one."
        )
    examples, held_out, loader = _examples_of(run)
    task = find_task(plan.task).training(plan, data, job.seed, job.device, job.own.resolved(plan.custom))
    with seed_weights(job.seed):
        setup = Setup(
            task.build_network(run.record.class_shares),
            task.compute_loss,
            epoch=math.ceil(len(run.split.train) / (plan.batch * plan.accumulate)),
            seed=job.seed,
            metrics=tuple(task.own.metrics),
            validations=plan.validation.times,
            is_timed=bool(job.budget.seconds),
            grown=plan.grown,
        )
        setup = apply_methods(setup, plan.methods, has_classes=bool(task.classes))
    move_network(setup.network, job.device)
    if plan.compile and can_compile(job.device):
        setup.network.compile(dynamic=False)
    elif plan.compile:
        log.warning("The plan asks to compile the network, but PyTorch finds no compiler here. It runs uncompiled.")
    if job.init and not latest:
        _start_from_model(run, setup)
    about = run.record.model_dump(mode="json", include={"release", "task", "plan", "data"})
    monitors = Monitors(task, setup, tuple(examples), held_out)
    diagnosis = monitors.make_diagnosis(labels_misplaced=doubts_labels(text for text, _ in run.record.warnings))
    plugins = [loader, *monitors.make_validation(), diagnosis, *setup.plugins, *job.own.plugins]
    if ranks.writes:
        plugins += [Previews(setup.previews, setup.epoch, examples, folder.pictures)]
        plugins += monitors.make_pictures(folder.pictures)
    stream = task.sample_patches(examples, "training", augment=True)
    phases: Sequence[Phase] = task.make_phases(setup, stream)
    for change in setup.phases:
        phases = change(setup, phases, stream)
    sitting = Trainer(
        setup.network,
        phases,
        plugins,
        folder=folder,
        about=about | {"budget": job.budget.model_dump()},
        latest=latest,
        elapsed=run.elapsed,
        ranks=ranks,
        seed=job.seed,
        precision=plan.precision,
        epoch=setup.epoch,
        tensorboard=plan.tensorboard.enabled,
        quiet=quiet,
        end=run.deadline if job.budget.seconds else None,
        on_drawn_voxels=data.labels.ignore is not None,
    )
    loop, saver = sitting.loop, sitting.saver
    if latest:
        _reopen(run, loop, latest)
    if ranks.writes:
        if latest:  # the page must not speak of an earlier end, should this command be killed
            report_unfinished(run, diagnosis.warnings)
        ranks.highest(GO)

    def cut_short(error: TrainingError | None) -> None:
        if not error:
            log.warning("The model so far can be used.")
        if ranks.writes:
            report_unfinished(run, diagnosis.warnings, error)

    scoring = plan_scoring(run, held_out, run.deadline - report_seconds(run, held_out))
    sitting.run(_pace(job.budget, loop, scoring, setup.closing_steps), cut_short)
    loop.finish()
    for warning in loader.warnings:
        log.warning("%s", warning)
    final = saver.save_model(loop, "final") if ranks.writes else saver.model(loop)
    if ranks.writes and (cells := plan.restructured(loop.structure).cells).down:
        write_text(folder.architecture, json.dumps({"format": 1, "cells": cells.model_dump()}) + "\n")
        if plan.search.enabled:
            log.info("%s", f"To train these cells on other data, give --config {folder.architecture}")
    return Fitted(own_model(final, job.device, task.own.network), [*loader.warnings, *diagnosis.warnings], scoring)


def _start_from_model(run: Run, setup: Setup) -> None:
    found = start_of(run.job).load(setup.network, run.record.data, run.plan)
    if run.job.ranks.writes:
        write_text(run.folder.root / "init.json", json.dumps({"format": 1, **found}, indent=1) + "\n")


def _pace(budget: Budget, loop: Loop, scoring: Scoring, closing_steps: float) -> Pace:
    if budget.steps:
        return by_steps(budget.steps)
    deadline = scoring.deadline - scoring.seconds - _SECONDS_TO_SAVE
    return by_clock(deadline, progress=loop.progress, spare_steps=closing_steps)


def _reopen(run: Run, loop: Loop, latest: Checkpoint) -> None:
    """Takes up a larger budget, and sets aside what an earlier end left."""
    budget, folder = run.job.budget, run.folder
    is_extended = budget.model_dump() != latest.record["budget"]
    if is_extended and budget.seconds:
        loop.progress = latest.record["seconds"] / budget.seconds
    if not run.job.ranks.writes:
        return
    for outdated in (folder.scores, folder.sheet, folder.picture, folder.ending):
        outdated.unlink(missing_ok=True)
    if is_extended and is_whole(final := checkpoint_path(folder.root, "final")):
        kept = final.replace(checkpoint_path(folder.root, f"final-{read_checkpoint(final).record['step']}"))
        log.info("The earlier model is kept as %s.", kept)
