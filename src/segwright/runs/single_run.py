"""A training run from start to end: begin or resume, train, save, score."""

import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from segwright.data.case import Case
from segwright.data.patients import found_patients
from segwright.engine.budget import Budget
from segwright.engine.hardware import keep_freed_memory
from segwright.engine.joining import all_cores
from segwright.errors import InputError, TrainingError
from segwright.inference.model import Model
from segwright.inference.saved import checkpoint_path, read_latest
from segwright.inference.texts import TextModel
from segwright.interop.loading import load
from segwright.logs import Recorded, record_log
from segwright.metrics.scores import Scores
from segwright.predictions.placement import require_outside_data
from segwright.runs.filtering import choose_filters
from segwright.runs.final_scores import score_run
from segwright.runs.fitting import DONE, fit
from segwright.runs.job import Job
from segwright.runs.preparation import Source, announce, open_source, prepare, require_room, with_named_split
from segwright.runs.run import Run
from segwright.runs.run_folder import FORMAT, RunFolder, RunRecord
from segwright.runs.run_report import record_ending, report_finished
from segwright.runs.thresholds import with_tuned_decoder
from segwright.storage.atomic import NO_ROOM
from segwright.storage.checkpoint import Checkpoint, DamagedError, is_whole
from segwright.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    model: Model | TextModel
    scores: Scores
    """Empty on ranks but the first."""
    run: Run | None = None


def run_once(job: Job, path: Path, *, quiet: bool) -> Outcome:
    """On several ranks, the first prepares, writes and scores, and the others only train."""
    if not job.ranks.writes:
        return _help(job, RunFolder(path))
    return _lead(job, path, quiet=quiet)


def _help(job: Job, folder: RunFolder) -> Outcome:
    if job.ranks.highest(0) == DONE:
        return Outcome(load(folder.root, device=str(job.device), network=job.own.network), {})
    record, latest = folder.read_record(), _latest(folder)
    run = _run_of(job, folder, record, _source_of(job, folder, record), latest)
    return Outcome(fit(run, latest, quiet=True).model, {})


def _source_of(job: Job, folder: RunFolder, record: RunRecord | None) -> Source:
    """The data, split as it was when the run began, if it has. All folds of a cross-validation share their groups."""
    if record is None:
        return open_source(job, patients=RunFolder(folder.root.parent).patients() if job.each_fold else None)
    return with_named_split(job, open_source(job, record.reading, record.patients), record.named_split)


def _run_of(job: Job, folder: RunFolder, record: RunRecord, source: Source, latest: Checkpoint | None) -> Run:
    split = replace(source.split, how=record.split)
    source.reader.read_as(record.data.reading)
    return Run(job, folder, record, split, source.reader, latest.record["seconds"] if latest else 0)


def _lead(job: Job, path: Path, *, quiet: bool) -> Outcome:
    keep_freed_memory()
    if job.device.type == "cuda":  # every batch has one shape, so timing the kernels once pays
        torch.backends.cudnn.benchmark = True
    with record_log() as notes:
        folder = RunFolder(path)
        source = _source_of(job, folder, folder.begun())
    if not folder.record.exists():
        _require_apart_from_data(job, path, source)
    with folder.held():
        if (latest := _latest(folder)) is None:
            source, record = _begin(job, source, folder, notes)
        else:
            record = _continued(job, source, folder, latest)
        run = _run_of(job, folder, record, source, latest)
        try:
            if latest and _is_done(job, folder, latest):
                log.info("%s is finished already. A larger budget would continue it.", path)
                job.ranks.highest(DONE)
                outcome = Outcome(load(path, device=str(job.device), network=job.own.network), folder.read_scores())
            else:
                announce(job, run.split, record.plan, record.data)
                fitted = fit(run, latest, quiet=quiet)
                with all_cores(job.ranks):
                    model, found = with_tuned_decoder(run, fitted.model, fitted.scoring)
                    outcome = Outcome(model, score_run(run, model, fitted.scoring, found))
                record_ending(run, fitted.warnings)
            if run.plan.postprocessing.enabled and not job.each_fold and "largest_only" not in outcome.scores:
                (scores,) = choose_filters([run], [outcome.scores])
                outcome = Outcome(load(path, device=str(job.device), network=job.own.network), scores)
            report_finished(run, outcome.scores)
            return replace(outcome, run=run)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"{job.device} ran out of memory. Free it of other programs, or set a smaller patch or batch "
                f"than in {folder.plan}."
            ) from error
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise OSError(
                f"{path}: cannot be written to ({error.strerror}). Free some space on its disk, or move the folder. "
                "The last checkpoint is intact, and the same command resumes."
            ) from error


def _require_apart_from_data(job: Job, path: Path, source: Source) -> None:
    """Refuses a place where the run's pictures and masks would later be taken for cases or classes."""
    root = path.parent if job.each_fold else path
    classes = source.dataset.description.classes if source.reader.task == "classify" else ()
    require_outside_data(root, classes)
    require_outside_data(path if job.each_fold else RunFolder(path).masks, classes)
    folders = {file.parent for case in source.dataset.cases.values() for file in (*case.images, *case.masks)}
    if root.resolve() in {folder.resolve() for folder in folders}:
        raise InputError(
            f"-o {root}: holds the data's files, among which the run's would be taken for cases. "
            "Give another folder to -o."
        )


def _latest(folder: RunFolder) -> Checkpoint | None:
    try:
        return read_latest(folder.root) if folder.record.exists() else None
    except DamagedError as error:
        if any((folder.root / "checkpoints").glob("final*")):
            raise InputError(f"{error} Its finished model can still predict. To train, give another folder.") from error
        log.warning("%s No checkpoint before it is whole, so the run begins again.", error)
        return None


def _begin(job: Job, source: Source, folder: RunFolder, notes: Recorded) -> tuple[Source, RunRecord]:
    folder.require_free(job)
    with record_log(into=notes):
        prepared = prepare(job, source)
    source = prepared.source
    require_room(job, prepared.planned)
    measured = prepared.fingerprint
    root = f"{source.dataset.root}{os.sep}"
    warnings = [text.replace(root, "") if len(root) > 2 else text for text in notes.warnings]
    record = RunRecord(
        release=__version__,
        task=prepared.planned.plan.task,
        data_folder=str(job.data[0].resolve()),
        data_digest=source.checksums.of_data(source.dataset, source.split, prepared.planned.plan),
        fold=job.fold,
        split=source.split.how,
        train=_names(source.split.train),
        validation=_names(source.split.validation),
        patients=found_patients(source.dataset),
        named_split=source.dataset.named_split,
        read_first=_names(facts.case for facts in measured.cases) if measured.unread else None,
        seed=job.seed,
        settings=job.settings,
        plan=prepared.planned.plan,
        data=prepared.fingerprint.data,
        class_shares=prepared.fingerprint.shares.tolist(),
        init=str(job.init.resolve()) if job.init else None,
        reasons=prepared.planned.reasons,
        warnings=tuple(zip(warnings, notes.blanked, strict=True)),
    )
    folder.begin(job, record)
    return source, record


def _continued(job: Job, source: Source, folder: RunFolder, latest: Checkpoint) -> RunRecord:
    """The record of a run that this command may continue. One of format 1 is migrated before it trains on."""
    record = folder.read_record()
    dataset, split, checksums = source.dataset, source.split, source.checksums
    if record.format == FORMAT:
        folder.require_same(job, record, checksums.of_data(dataset, split, record.plan))
        return record
    used = {*record.train, *record.validation}  # it lists only the cases that there was time to read
    folder.require_same(job, record, checksums.of_data_in_format_1(dataset, split, used, record.plan))
    if _is_done(job, folder, latest):
        return record
    changes = {
        "format": FORMAT,
        "data_digest": checksums.of_data(dataset, split, record.plan),
        "train": _names(split.train),
        "validation": _names(split.validation),
        "read_first": tuple(sorted(used)) if len(used) < len(split.cases) else None,
    }
    record = record.model_copy(update=changes)
    if record.task == "detect" and folder.cache.exists():  # it may hold VOC's boxes a pixel too small
        shutil.rmtree(folder.cache)
    folder.write_record(record)
    return record


def _names(cases: Iterable[Case]) -> tuple[str, ...]:
    return tuple(case.name for case in cases)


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
