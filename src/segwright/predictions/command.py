"""Predict the cases in some files and folders, and write their results."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from segwright.data.layouts.inputs import expand_inputs
from segwright.engine.hardware import describe_device, keep_freed_memory
from segwright.errors import InputError, format_list
from segwright.inference.blocks.job import BlockJob
from segwright.inference.budget import MemoryBudget
from segwright.inference.memory import plan_memory
from segwright.inference.prediction import Prediction
from segwright.planning.distribution.image_warnings import pool_warnings
from segwright.predictions.destinations import Destination, find_destination, require_distinct
from segwright.predictions.in_blocks import needs_blocks, predict_in_blocks
from segwright.predictions.output_folder import hold_folder
from segwright.predictions.overwriting import OverwriteCheck, find_corrected_cases, overwrite_error
from segwright.predictions.placement import require_safe_folder
from segwright.predictions.request import Request
from segwright.predictions.tables import Row, format_rows, read_rows, write_confidence_table, write_result_table
from segwright.predictions.whole_cases import WholeCases
from segwright.reports.csv_files import escape_formula
from segwright.volumes.reading import read

_MAX_NAMED = 20
log = logging.getLogger(__name__)


def predict_files(request: Request, start: int = 0, step: int = 1) -> list[Path]:
    """Predict every `step`th case from `start`, and return the masks' paths or the table's.

    A bad file costs only its own result: the error comes after the others are written.
    """
    model = request.model
    out = request.out
    faults = request.faults
    listing = request.listing
    selected = listing.select(start, step)
    has_overlays = request.draw_overlay is not None
    destinations = {}
    for case in selected:
        with faults.collect():
            image = next(iter(listing.cases[case]), out)  # a text has no file, and no result that needs a format
            destinations[case] = find_destination(out, case, image, model.task, request.options, overlay=has_overlays)
    corrected = find_corrected_cases(request, destinations)
    pending = {case: destination for case, destination in destinations.items() if case not in corrected}
    total = len(pending) + len(faults)
    whole, jobs = _divide_cases(request, pending)
    if not (jobs or whole or (request.overwrite and listing.cases and out.is_dir())):
        faults.refuse()
    _check_destinations(request, destinations, jobs)

    cases = {case: listing.cases[case] for case in whole}
    budget = plan_memory(model, cases, request.options, request.memory, out, request.workers or len(request.models))
    keep_freed_memory(budget.keeps_freed_memory)
    files = {case: pending[case].files if case in pending else [] for case in selected if case not in corrected}
    check = OverwriteCheck(request, files, _reproduction_test(request, pending, jobs, budget))
    held = WholeCases(request, whole, budget)
    with hold_folder(check) as written, pool_warnings(enabled=total > 1):
        devices = (
            ["the scheduler's"] if request.scheduler else [describe_device(each.device) for each in request.models]
        )
        log.info("Device: %s. Predicting %d case(s).", format_list(devices), len(whole) + len(jobs))
        if corrected:
            kept = format_list((destinations[case].mask for case in corrected), _MAX_NAMED)
            log.warning("%d mask(s) were edited, so they are kept and not predicted again: %s.", len(corrected), kept)
        try:
            held.predict()
            for case, job in jobs.items():
                with faults.collect():
                    predict_in_blocks(request, case, job, destinations[case])
                    written.add(case)
        except OSError:  # such as a full disk, which ends the command
            for fault in faults:
                log.warning("%s", fault)
            raise
        finally:
            _write_tables(request, held.summaries)
            written.update(held.summaries)
    if written >= pending.keys() - whole.keys():
        for job in jobs.values():
            job.clear()

    noun = "result" if model.task.table else "mask"
    summary = f"{len(faults)} of {total} cases failed; {total - len(faults)} {noun}(s) were written."
    faults.refuse(summary if total > 1 else "")
    if model.task.table:
        return [out / model.task.table]
    return [held.masks.get(case) or destination.mask for case, destination in destinations.items() if destination.mask]


def _divide_cases(
    request: Request, destinations: Mapping[str, Destination]
) -> tuple[dict[str, Destination], dict[str, BlockJob]]:
    """Return the cases that are held whole, and the jobs of those that go in blocks. A faulty case is in neither."""
    whole = {}
    jobs = {}
    for case, destination in destinations.items():
        paths = request.listing.cases[case]
        with request.faults.collect():
            if needs_blocks(request, paths, destination):
                jobs[case] = BlockJob(request.model, paths, request.options, destination.unfinished)
            else:
                whole[case] = destination
    return whole, jobs


def _check_destinations(
    request: Request, destinations: Mapping[str, Destination], jobs: Mapping[str, BlockJob]
) -> None:
    task = request.model.task
    require_distinct(destinations.values())
    require_safe_folder(
        request.out,
        expand_inputs(request.inputs),
        [path for paths in request.listing.cases.values() for path in paths],
        writes_images=any(destination.files for destination in destinations.values()),
        classes=task.class_names if task.reads_class_folders else (),
    )
    conflict = next(filter(None, map(BlockJob.describe_conflict, jobs.values())), None)
    if conflict and not request.overwrite:
        raise overwrite_error(conflict)


def _reproduction_test(
    request: Request, destinations: Mapping[str, Destination], jobs: Mapping[str, BlockJob], budget: MemoryBudget
) -> Callable[[str, Path | None], bool]:
    """Return a function that tells whether the model gives a case the mask and the rows that the folder holds."""
    model = request.model
    task = model.task

    @cache
    def read_earlier_rows(table: str) -> dict[str, list[Row]]:
        by_case: dict[str, list[Row]] = {}
        for row in read_rows(request.out / table)[1:]:
            by_case.setdefault(row[0], []).append(row)
        return by_case

    def reproduces(case: str, mask: Path | None) -> bool:
        if case in jobs:
            return jobs[case].earlier_layout() is not None or (mask is not None and jobs[case].has_written(mask))
        if case not in destinations or (task.writes_masks and mask is None):
            return False
        try:
            prediction = model.predict_case(request.listing.read(model, case), request.options, budget)
        except InputError:  # the case fails, so no result is the earlier one's equal
            return False
        if task.table and read_earlier_rows(task.table).get(escape_formula(case), []) != format_rows(
            task, case, prediction
        ):
            return False
        if mask is None or prediction.mask is None:
            return True
        new = task.encode_mask(prediction.mask).in_order("zyx").array
        return np.array_equal(new.squeeze(), read(mask).in_order("zyx").array.squeeze())

    return reproduces


def _write_tables(request: Request, predictions: Mapping[str, Prediction]) -> None:
    origin = request.origin(*predictions)
    write_result_table(request.out, request.model, predictions, origin)
    confidences = {case: each.confidence for case, each in predictions.items() if each.confidence is not None}
    if confidences:
        write_confidence_table(request.out, confidences, origin)
