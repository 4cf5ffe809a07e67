"""Check that a job may resume a run on images, and migrate the record of an earlier release."""

import json
import shutil
from pathlib import Path

from segwright.errors import InputError, format_list
from segwright.planning.settings import (
    OBSERVER_KEYS,
    Settings,
    changed_settings,
    expand_axes,
    flatten_plan,
    read_settings,
)
from segwright.runs.job import Job
from segwright.runs.opening import Source
from segwright.runs.run_folder import FORMAT, START_AFRESH, RunFolder, RunRecord


def require_same_job(job: Job, folder: RunFolder, record: RunRecord) -> None:
    """Refuse another fold, seed, starting model or settings than the run began with."""
    require_unedited_plan(folder, record)
    for name, recorded, requested in (("fold", record.fold, job.fold), ("seed", record.seed, job.seed)):
        if recorded != requested:
            raise InputError(f"{folder.root}: holds a run with {name} {recorded}, not {requested}. {START_AFRESH}")
    init_has_moved = record.init and not Path(record.init).exists()
    if job.init and record.init != str(job.init.resolve()) and not init_has_moved:
        raise InputError(f"{folder.root}: holds a run that started from {record.init or 'no model'}. {START_AFRESH}")
    required = flatten_plan(record.plan).keys() - {*job.settings, *OBSERVER_KEYS, "task"}
    omitted = {key: value for key, value in record.settings.items() if key in required}
    differences = omitted | _find_differences(job.settings, record)
    if differences:
        listed = format_list(f"{key}={json.dumps(value)}" for key, value in differences.items())
        raise InputError(f"{folder.root}: holds a run with other settings: {listed}. Give the same. {START_AFRESH}")


def require_unedited_plan(folder: RunFolder, record: RunRecord) -> None:
    """Refuse a run whose `plan.yaml` the user has edited, since the edits would be ignored or overwritten."""
    edited = _find_differences(read_settings(folder.plan), record) if folder.plan.exists() else {}
    if edited:
        raise InputError(
            f"{folder.plan}: was edited ({format_list(sorted(edited))}), but a run keeps the plan that it began with. "
            "To train with it, give it to --config, with another folder."
        )


def require_same_data(source: Source, folder: RunFolder, record: RunRecord, *, migrate: bool) -> None:
    """Refuse other cases, files or a split than the run began with. With `migrate`, rewrite a record of format 1."""
    split = source.split
    listed = {*record.train, *record.validation}  # in format 1, only the cases that there was time to read
    if record.format == FORMAT:
        digest = source.checksums.hash_data(source.dataset, split, record.plan)
    else:
        digest = source.checksums.hash_data_in_format_1(source.dataset, split, listed, record.plan)
    if digest != record.data_digest:
        raise InputError(
            f"{folder.root}: holds a run on other data: the cases, their split or their files differ from those in "
            f"{record.data_folder} when it began. {START_AFRESH}"
        )
    if migrate and record.format < FORMAT:
        changes = {
            "format": FORMAT,
            "data_digest": source.checksums.hash_data(source.dataset, split, record.plan),
            "train": tuple(case.name for case in split.train),
            "validation": tuple(case.name for case in split.validation),
            "read_first": tuple(sorted(listed)) if len(listed) < len(split.cases) else None,
        }
        if folder.cache.exists():  # it may hold VOC's boxes a pixel too small
            shutil.rmtree(folder.cache)
        folder.write_record(record.model_copy(update=changes))


def _find_differences(settings: Settings, record: RunRecord) -> Settings:
    """Return the run's own values, where the settings ask for others. Those that only observe may differ."""
    planned = flatten_plan(record.plan)
    changed = changed_settings(record.plan, expand_axes(settings, record.data.dims))
    return {key: planned.get(key) for key in changed if key not in OBSERVER_KEYS}
