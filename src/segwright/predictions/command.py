"""Predict the cases in some files and folders, and write their results."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from threading import Event

import numpy as np

from segwright.data.images.raw_channels import open_raw_channels
from segwright.data.layouts.inputs import expand_inputs
from segwright.data.object_classes import vote_on_classes
from segwright.engine.devices import describe_device
from segwright.engine.hardware import keep_freed_memory, share_cores
from segwright.errors import InputError, format_list
from segwright.inference.blocks.job import BlockJob
from segwright.inference.magnification import measure_ratio, warn_of_ratio
from segwright.inference.memory import plan_memory
from segwright.inference.model import Model
from segwright.inference.prediction import Prediction
from segwright.inference.preprocessor import LoadedImage
from segwright.logs import log
from segwright.planning.distribution.image_warnings import pool_warnings
from segwright.predictions.block_planning import needs_blocks
from segwright.predictions.class_volumes import list_volume_columns, measure_classes
from segwright.predictions.destinations import Destination, require_distinct
from segwright.predictions.in_blocks import predict_in_blocks
from segwright.predictions.object_measurements import measure_objects
from segwright.predictions.object_table import ObjectTable
from segwright.predictions.overwriting import OutputFolder, find_corrected_cases, require_overwrite
from segwright.predictions.placement import require_safe_folder
from segwright.predictions.request import Request
from segwright.predictions.tables import (
    OBJECT_TABLE,
    Row,
    format_rows,
    read_rows,
    write_confidence_table,
    write_result_table,
    write_volume_table,
)
from segwright.reports.drawing import save_picture
from segwright.reports.progress import show_progress
from segwright.reports.tables import escape_formula
from segwright.storage.origins import Origin, write_with_origin
from segwright.volumes.frames import as_frame, count_time_points
from segwright.volumes.reading import read
from segwright.volumes.saving import require_replaceable
from segwright.volumes.volume import ObjectMask, Volume, get_classes


def predict_files(request: Request, start: int = 0, step: int = 1) -> list[Path]:
    """Predict every `step`th case from `start`, and return the masks' paths or the table's.

    A bad file does not stop the other cases: its error is raised after their results are written.
    """
    task = request.model.task
    faults = request.faults
    selected = request.select(start, step)
    destinations = {}
    for case in selected:
        with faults.collect():
            image = next(iter(request.cases[case]), request.out)  # a text has no file, and needs no format
            has_overlay = request.draw_overlay is not None
            destinations[case] = Destination(request.out, case, image, task, request.options, has_overlay)
    corrected = find_corrected_cases(request, destinations)
    pending = {case: destination for case, destination in destinations.items() if case not in corrected}
    total = len(pending) + len(faults)
    work = Workload(request, pending)
    _check_destinations(request, destinations.values(), work.jobs.values())
    work.plan_memory()

    files = {case: pending[case].files if case in pending else [] for case in selected if case not in corrected}
    has_rival_warnings = task.numbers_objects and bool(work.whole)  # the objects' size is known only at the end
    pool = pool_warnings(enabled=total > 1 or has_rival_warnings)
    with OutputFolder(request, files, work.reproduces).hold(work.written), pool:
        devices = format_list(describe_device(model.device) for model in request.models)
        count = len(work.whole) + len(work.jobs)
        log.info("Device: %s. Predicting %d case(s).", "the scheduler's" if request.scheduler else devices, count)
        if corrected:
            kept = format_list((destinations[case].mask for case in corrected), 20)
            log.warning("%d mask(s) were edited, so they are kept and not predicted again: %s.", len(corrected), kept)
        work.run()
    if work.written >= pending.keys() - work.whole:
        for job in work.jobs.values():
            job.clear()

    noun = "result" if task.table else "mask"
    summary = f"{len(faults)} of {total} cases failed; {total - len(faults)} {noun}(s) were written."
    faults.refuse(summary if total > 1 else "")
    return [request.out / task.table] if task.table else [each.mask for each in destinations.values() if each.mask]


def _check_destinations(request: Request, destinations: Collection[Destination], jobs: Iterable[BlockJob]) -> None:
    task = request.model.task
    require_distinct(destinations)
    images = [path for paths in request.cases.values() for path in paths]
    classes = task.class_names if task.reads_class_folders else ()
    has_files = any(destination.files for destination in destinations)
    require_safe_folder(request.out, expand_inputs(request.inputs), images, writes_images=has_files, classes=classes)
    for conflict in filter(None, map(BlockJob.describe_conflict, jobs)):
        require_overwrite(request, conflict)


class Workload:
    """A command's cases: `whole` cases fit in memory, and `jobs` run in blocks. Invalid cases are in neither."""

    def __init__(self, request: Request, destinations: Mapping[str, Destination]) -> None:
        self._request = request
        self._destinations = destinations
        self._options = request.options
        self._stop_event = Event()
        self._summaries: dict[str, Prediction] = {}
        self._volumes: dict[str, list[Row]] = {}
        self._objects = ObjectTable()
        self._ratios: dict[Path, float] = {}
        self._read_earlier_rows = cache(read_rows)
        self.whole: list[str] = []
        self.jobs: dict[str, BlockJob] = {}
        self.written: set[str] = set()
        for case, destination in destinations.items():
            paths = request.cases[case]
            with request.faults.collect():
                if needs_blocks(request, paths, destination):
                    self.jobs[case] = BlockJob(request.model, paths, request.options, destination.unfinished)
                else:
                    self.whole.append(case)
        if not (self.jobs or self.whole or (request.overwrite and request.cases and request.out.is_dir())):
            request.faults.refuse()

    def plan_memory(self) -> None:
        """Choose the memory budget for the cases that are loaded whole, or refuse a limit that is too low."""
        request = self._request
        cases = [request.cases[case] for case in self.whole]
        workers = request.workers or len(request.models)
        budget = plan_memory(request.model, cases, request.options, request.memory, request.out, workers)
        keep_freed_memory(budget.keeps_freed_memory)
        self._options = replace(request.options, budget=budget)

    def reproduces(self, case: str, mask: Path | None) -> bool:
        """Return whether predicting the case reproduces the mask, and its rows in the existing table."""
        request = self._request
        task = request.model.task
        job = self.jobs.get(case)
        if job:
            return job.earlier_layout() is not None or (mask is not None and job.has_written(mask))
        if case not in self._destinations or (task.writes_masks and mask is None):
            return False
        try:
            prediction = request.model.predict_case(request.read(case), self._options)
        except InputError:  # the case fails, so it cannot reproduce the earlier result
            return False
        if task.table:
            rows = self._read_earlier_rows(request.out / task.table)[1:]
            if [row for row in rows if row[0] == escape_formula(case)] != format_rows(task, case, prediction):
                return False
        if mask is None or prediction.mask is None:
            return True
        new = task.encode_mask(prediction.mask).in_order("zyx").array
        return np.array_equal(new.squeeze(), read(mask).in_order("zyx").array.squeeze())

    def run(self) -> None:
        """Predict and write the cases, and record an error for each failure. The tables are always written."""
        request = self._request
        try:
            self._predict_whole_cases()
            for case, job in self.jobs.items():
                with request.faults.collect():
                    predict_in_blocks(request, case, job, self._destinations[case], partial(self._finish_blocks, case))
                    self.written.add(case)
        except OSError:  # such as a full disk, which ends the command
            for message in request.faults:
                log.warning("%s", message)
            raise
        finally:
            origin = request.origin(*self._summaries)
            write_result_table(request.out, request.model, self._summaries, origin)
            write_confidence_table(request.out, self._summaries, origin)
            if self._volumes:
                rows = [row for case in self._summaries for row in self._volumes[case]]
                write_volume_table(request.out, list_volume_columns(request.model), rows, origin)
            self.written.update(self._summaries)
            if self._summaries and request.model.task.numbers_objects:
                self._objects.write(request.out / OBJECT_TABLE, origin)
            self._objects.close()
        warn_of_ratio(request.model, self._ratios)

    def _predict_whole_cases(self) -> None:
        """Divide the whole cases among the worker threads. The calling thread is the first worker."""
        count = self._options.budget.workers
        first, *others = self._request.assign_models(count)
        with share_cores(count if first.device.type == "cpu" else 1), ThreadPoolExecutor(count) as pool:
            shards = [self.whole[number::count] for number in range(count)]
            others_done = pool.map(self._predict_shard, others, shards[1:])
            try:
                with show_progress() as report:
                    self._predict_shard(first, shards[0], report)
                list(others_done)  # re-raises any other worker's exception
            finally:
                self._stop_event.set()

    def _predict_shard(
        self, model: Model, cases: Sequence[str], report: Callable[[str, float], None] = lambda title, done: None
    ) -> None:
        """Predict one worker's cases, recording errors. If memory allows, reads and writes overlap with the network."""
        next_read: Future[tuple[LoadedImage, Origin]] | None = None
        last_write: Future[None] | None = None
        with ThreadPoolExecutor(2) as pool:
            for index, case in enumerate(cases):
                if self._stop_event.is_set():
                    return
                options = replace(self._options, on_progress=partial(report, case)).for_part(index, len(cases))
                overlaps = self._options.budget.overlaps_io and index + 1 < len(cases)
                reading = next_read or pool.submit(self._read, model, case)
                wait([reading])
                next_read = pool.submit(self._read, model, cases[index + 1]) if overlaps else None
                try:
                    image, origin = reading.result()
                    prediction = model.predict_case(image, options)
                except InputError as error:
                    self._request.faults.append(str(error))
                else:
                    if last_write:
                        last_write.result()
                    last_write = pool.submit(self._write, case, image, prediction, origin)
                    del prediction
                reading = image = None  # type: ignore[assignment]  # free it before the next is read
                if last_write and not overlaps:
                    last_write.result()
                    last_write = None

    def _read(self, model: Model, case: str) -> tuple[LoadedImage, Origin]:
        image = self._request.read(case)
        if self._options.budget.preprocesses_ahead:
            image = model.preprocess_ahead(image)
        return image, self._request.origin(case)

    def _write(self, case: str, image: LoadedImage, prediction: Prediction, origin: Origin) -> None:
        request = self._request
        destination = self._destinations[case]
        try:
            destination.write(prediction, origin)
            if prediction.mask and request.model.task.numbers_objects:
                self._measure_objects(case, prediction.mask, origin)
            if destination.overlay and request.draw_overlay:
                require_replaceable(destination.overlay)
                with write_with_origin(destination.overlay, origin) as aside:
                    save_picture(aside, request.draw_overlay(*_show_frame(request.model, image, prediction)))
            if prediction.mask and request.model.has_volumes:
                self._volumes[case] = measure_classes(case, image, prediction.mask, request.model)
            self._summaries[case] = Prediction(values=prediction.values, confidence=prediction.confidence)
        except InputError as error:
            request.faults.append(str(error))

    def _finish_blocks(self, case: str, mask: Volume, types: Volume | None) -> Mapping[int, str]:
        task = self._request.model.task
        if task.numbers_objects:
            mask = mask if types is None else ObjectMask.of(mask, vote_on_classes(mask, types, task.object_classes))
            origin = self._request.origin(case)
            self._measure_objects(case, mask, origin)
            self._objects.write(self._request.out / OBJECT_TABLE, origin)  # a resumed command passes over this case
        return get_classes(mask)

    def _measure_objects(self, case: str, mask: Volume, origin: Origin) -> None:
        model = self._request.model
        destination = self._destinations[case]
        channels = open_raw_channels(self._request.cases[case], model.preprocessor.reading)
        is_linked_stack = self._options.link and count_time_points(mask) < mask.shape[0] and destination.is_series(mask)
        dims = 3 if is_linked_stack else model.preprocessor.dims
        self._objects.add(case, measure_objects(mask, channels, dims))
        if destination.case_table and destination.is_series(mask):
            self._objects.write_case(case, destination.case_table, origin)
        ratio = None if case in self.jobs or self._options.settings.scale else measure_ratio(model, mask)
        if ratio:
            self._ratios[self._request.cases[case][0]] = ratio


def _show_frame(model: Model, image: LoadedImage, prediction: Prediction) -> tuple[Volume, Prediction]:
    """Return the image and its prediction, or the middle frame of a series."""
    frames = model.preprocessor.list_frames(image.volume)
    if not (frames and prediction.mask):
        return image.volume, prediction
    box = frames[len(frames) // 2]
    dims = model.preprocessor.dims
    mask = ObjectMask.of(as_frame(prediction.mask.cropped(box), dims), get_classes(prediction.mask, box.start[0]))
    return as_frame(image.crop(box), dims), Prediction(mask=mask)
