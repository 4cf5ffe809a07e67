"""A training run from start to end: begin or resume, train, save, score."""

import errno
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from segwright import __version__
from segwright.datasets.splits import Split
from segwright.engine.budget import Budget, Pace, by_clock, by_steps
from segwright.engine.hardware import keep_freed_memory
from segwright.engine.interrupts import Interrupts
from segwright.engine.loop import Loop
from segwright.engine.probe import convolution_rate
from segwright.errors import InputError, TrainingError
from segwright.inference.model import Model, own_model
from segwright.inference.saved import checkpoint_path, read_latest
from segwright.metrics.scores import Scores
from segwright.planning.cache import cached
from segwright.planning.speed import Speed
from segwright.reports.history import History
from segwright.reports.notes import showing_notes
from segwright.reports.progress import ProgressBar
from segwright.reports.tables import class_table
from segwright.storage.checkpoint import Checkpoint, DamagedError, is_whole, read_checkpoint
from segwright.storage.text import read_json
from segwright.tasks.final_scores import score_run, seconds_to_keep
from segwright.tasks.job import Duration, Job, PathLike
from segwright.tasks.loading import load
from segwright.tasks.preparation import Source, announce, open_source, prepare, require_room
from segwright.tasks.run_folder import RunFolder, RunRecord, digest
from segwright.tasks.saving import Saver
from segwright.tasks.semantic import Semantic

_SECONDS_TO_LEAVE = 0.6  # for the interpreter to unload torch
_SECONDS_TO_SAVE = 0.3
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    model: Model
    scores: Scores


def train(
    data: PathLike,
    run: PathLike,
    *,
    time: Duration | None = None,
    steps: int | None = None,
    fold: int | str = 0,
    task: str | None = None,
    seed: int = 0,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> Model:
    """Trains on a data folder, writes the run folder, and returns the final model. Repeating the call resumes it.

    The budget is `time` (`"10m"`, seconds or a timedelta; ten minutes by default), which covers the whole call, or
    `steps`, which is repeatable bit for bit on one CPU. `settings` are parts of the plan, by dotted key, and go over
    those in the `config` file.
    """
    with showing_notes(quiet=quiet):
        job = Job.of(
            data,
            duration=time,
            steps=steps,
            fold=fold,
            task=task,
            seed=seed,
            config=config,
            settings=settings,
            device=device,
        )
        outcome = run_job(job, Path(run), quiet=quiet)
        log.info("%s", class_table(outcome.scores))
    return outcome.model


def run_job(job: Job, run: Path, *, quiet: bool) -> Outcome:
    keep_freed_memory()
    if job.device.type == "cuda":  # every batch has one shape, so timing the kernels once pays
        torch.backends.cudnn.benchmark = True
    source, folder = open_source(job), RunFolder(run)
    with folder.held():
        latest = _latest(folder)
        if latest is None:
            record = _begin(job, source, folder)
        else:
            record = folder.read_record()
            folder.require_same(job, record, source.dataset, source.split)
            if _is_done(job, folder, latest):
                log.info("%s is finished already. A larger budget would continue it.", run)
                return Outcome(load(run, device=str(job.device)), read_json(folder.scores))
        split = source.split.only({*record.train, *record.validation})
        announce(job, split, record.plan, record.data)
        deadline = job.deadline - _SECONDS_TO_LEAVE - (latest.record["seconds"] if latest else 0)
        try:
            model = _fit(job, source, split, folder, record, latest, deadline, quiet=quiet)
            return Outcome(model, score_run(folder, model, record.plan, split, source.reader, deadline))
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"{job.device} ran out of memory. Free it of other programs, or set a smaller patch or batch "
                f"than in {folder.plan}."
            ) from error
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise OSError(
                f"{run}: cannot be written to ({error.strerror}). Free some space on its disk, or move the folder. "
                "The last checkpoint is intact, and the same command resumes."
            ) from error


def _latest(folder: RunFolder) -> Checkpoint | None:
    try:
        return read_latest(folder.root) if folder.record.exists() else None
    except DamagedError as error:
        if any((folder.root / "checkpoints").glob("final*")):
            raise InputError(f"{error} Its finished model can still predict. To train, give another folder.") from error
        log.warning("%s No checkpoint before it is whole, so the run begins again.", error)
        return None


def _begin(job: Job, source: Source, folder: RunFolder) -> RunRecord:
    folder.require_free(job)
    prepared = prepare(job, source)
    require_room(job, prepared.planned)
    train, validation = (
        tuple(case.name for case in side) for side in (prepared.split.train, prepared.split.validation)
    )
    record = RunRecord(
        release=__version__,
        task="semantic",
        data_folder=str(job.data.resolve()),
        data_digest=digest(source.dataset, source.split, {*train, *validation}),
        fold=job.fold,
        split=prepared.split.how,
        train=train,
        validation=validation,
        seed=job.seed,
        settings=job.settings,
        plan=prepared.planned.plan,
        data=prepared.fingerprint.data,
        class_shares=prepared.fingerprint.shares.tolist(),
    )
    folder.begin(job, record, prepared.planned.reasons)
    return record


def _is_done(job: Job, folder: RunFolder, latest: Checkpoint) -> bool:
    """Also refuses a new budget that the run has already passed."""
    state = latest.record
    before = Budget.model_validate(state["budget"])
    if job.budget == before:
        return state["progress"] >= 1 and folder.scores.exists() and is_whole(checkpoint_path(folder.root, "final"))
    seconds = max(state["seconds"], (before.seconds or 0) * (state["progress"] >= 1))
    if job.budget.amount <= (state["step"] if job.budget.steps else seconds):
        raise InputError(
            f"{folder.root}: has had {state['step']} steps in {seconds:.0f} s, so nothing is left of {job.budget}. "
            "To continue it, give a larger budget. To start afresh, give another folder."
        )
    return False


def _fit(
    job: Job,
    source: Source,
    split: Split,
    folder: RunFolder,
    record: RunRecord,
    latest: Checkpoint | None,
    deadline: float,
    *,
    quiet: bool,
) -> Model:
    plan, data, earlier = record.plan, record.data, latest.record["seconds"] if latest else 0

    def elapsed() -> float:
        return earlier + time.monotonic() - job.began

    examples = cached(folder.cache, split.train, source.reader, plan, data)
    sample = split.validation[: plan.validation.batches * plan.batch]  # patch validation would reach no others
    held_out = cached(folder.cache, sample, source.reader, plan, data)
    source.reader.forget()

    task = Semantic(plan, data, job.seed, job.device)
    about = record.model_dump(mode="json", include={"release", "task", "plan", "data"})
    about["budget"] = job.budget.model_dump()
    history, saver, interrupts = History(folder.log, elapsed), Saver(folder.root, about, elapsed), Interrupts()
    bar = ProgressBar(quiet=quiet, end=deadline if job.budget.seconds else None)
    setup = task.setup(record.class_shares)
    plugins = [task.validation(setup, held_out), task.diagnosis(examples, held_out), history, saver, bar, interrupts]
    loop = Loop(setup.network, [task.phase(setup, examples)], plugins, seed=job.seed, precision=plan.precision)
    if latest:
        _resume(loop, latest, job.budget, folder)
    history.rewind(loop.step)

    pace: Pace = by_steps(job.budget.steps or 1)
    if seconds := job.budget.seconds:
        speed = Speed(convolution_rate(job.device, plan.precision))
        kept = seconds_to_keep(held_out, len(split.validation), plan, data, speed, job.device, seconds)
        pace = by_clock(deadline - kept - _SECONDS_TO_SAVE, progress=loop.progress)
    with interrupts:
        with bar:
            loop.run(pace)
        saver.save_state(loop)
        if loop.progress < 1:
            log.warning("Stopped at step %d. The model so far can be used, and the same command resumes.", loop.step)
    if loop.progress < 1:  # the program's own handler let the signal pass
        raise TrainingError("Training was interrupted.")
    return own_model(saver.save_model(loop, "final"), job.device)


def _resume(loop: Loop, latest: Checkpoint, budget: Budget, folder: RunFolder) -> None:
    loop.restore(latest)
    log.info("Resuming from step %d.", loop.step)
    if budget.model_dump() != latest.record["budget"] and budget.seconds:
        loop.progress = latest.record["seconds"] / budget.seconds
    folder.scores.unlink(missing_ok=True)
    if budget.model_dump() != latest.record["budget"] and is_whole(final := checkpoint_path(folder.root, "final")):
        kept = final.replace(checkpoint_path(folder.root, f"final-{read_checkpoint(final).record['step']}"))
        log.info("The earlier model is kept as %s.", kept)
