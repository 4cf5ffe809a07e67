"""The middle of a run: the loop with its plug-ins, from the start or from a checkpoint."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from segwright.engine.budget import Budget, Pace, by_clock, by_steps
from segwright.engine.interrupts import Interrupts
from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin
from segwright.errors import TrainingError
from segwright.inference.model import Model, own_model
from segwright.inference.saved import checkpoint_path
from segwright.planning.cache import cached
from segwright.reports.board import TensorBoard
from segwright.reports.history import History
from segwright.reports.progress import ProgressBar
from segwright.storage.checkpoint import Checkpoint, is_whole, read_checkpoint
from segwright.tasks.final_scores import Scoring, plan_scoring
from segwright.tasks.run import Run
from segwright.tasks.run_report import report_seconds, report_unfinished
from segwright.tasks.saving import Saver
from segwright.tasks.semantic import Semantic

_SECONDS_TO_SAVE = 0.3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    model: Model
    warnings: Sequence[str]
    """The diagnosis's that still hold."""
    scoring: Scoring


def fit(run: Run, latest: Checkpoint | None, *, quiet: bool) -> Fitted:
    job, folder, plan, data = run.job, run.folder, run.plan, run.record.data
    examples = cached(folder.cache, run.split.train, run.reader, plan, data)
    sample = run.split.validation[: plan.validation.batches * plan.batch]  # patch validation would reach no others
    held_out = cached(folder.cache, sample, run.reader, plan, data)
    run.reader.forget()

    task = Semantic(plan, data, job.seed, job.device)
    setup = task.setup(run.record.class_shares, math.ceil(len(examples) / (plan.batch * plan.accumulate)))
    about = run.record.model_dump(mode="json", include={"release", "task", "plan", "data"})
    history, diagnosis = History(folder.log, run.elapsed, setup.epoch), task.diagnosis(examples, held_out)
    saver, interrupts = Saver(folder.root, about | {"budget": job.budget.model_dump()}, run.elapsed), Interrupts()
    bar = ProgressBar(quiet=quiet, end=run.deadline if job.budget.seconds else None)
    boards = [TensorBoard(folder.tensorboard)] if plan.tensorboard.enabled else []
    plugins: list[Plugin] = [task.validation(setup, held_out), diagnosis, *setup.plugins]
    if boards or plan.pictures.enabled or plan.pictures.every or plan.pictures.notebook:
        plugins.append(task.pictures(setup, examples, held_out, folder.pictures))
    plugins += [history, *boards, saver, bar, interrupts]
    loop = Loop(setup.network, [task.phase(setup, examples)], plugins, seed=job.seed, precision=plan.precision)
    if latest:
        _resume(run, loop, latest)
    history.rewind(loop.step)

    scoring = plan_scoring(run, held_out, run.deadline - report_seconds(run, held_out))
    with interrupts:
        try:
            with ExitStack() as shown:
                shown.enter_context(bar)
                for board in boards:
                    shown.enter_context(board)
                loop.run(_pace(job.budget, loop, scoring))
        except TrainingError as error:
            report_unfinished(run, diagnosis.warnings, error)
            raise
        saver.save_state(loop)
        if loop.progress < 1:
            log.warning("Stopped at step %d. The model so far can be used, and the same command resumes.", loop.step)
            report_unfinished(run, diagnosis.warnings)
    if loop.progress < 1:  # the program's own handler let the signal pass
        raise TrainingError("Training was interrupted.")
    return Fitted(own_model(saver.save_model(loop, "final"), job.device), diagnosis.warnings, scoring)


def _pace(budget: Budget, loop: Loop, scoring: Scoring) -> Pace:
    if budget.steps:
        return by_steps(budget.steps)
    return by_clock(scoring.deadline - scoring.seconds - _SECONDS_TO_SAVE, progress=loop.progress)


def _resume(run: Run, loop: Loop, latest: Checkpoint) -> None:
    budget, folder = run.job.budget, run.folder
    loop.restore(latest)
    log.info("Resuming from step %d.", loop.step)
    is_extended = budget.model_dump() != latest.record["budget"]
    if is_extended and budget.seconds:
        loop.progress = latest.record["seconds"] / budget.seconds
    for outdated in (folder.scores, folder.sheet, folder.report, folder.ending):
        outdated.unlink(missing_ok=True)
    if is_extended and is_whole(final := checkpoint_path(folder.root, "final")):
        kept = final.replace(checkpoint_path(folder.root, f"final-{read_checkpoint(final).record['step']}"))
        log.info("The earlier model is kept as %s.", kept)
