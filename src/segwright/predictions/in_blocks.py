"""Decide which volumes are predicted block by block, and run their jobs."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import psutil

from segwright.engine.hardware import keep_freed_memory
from segwright.errors import InputError, format_shape
from segwright.inference.blocks.job import BlockJob
from segwright.inference.blocks.sizing import BlockSizer
from segwright.inference.blocks.steps import JobSpec, Stage, find_steps
from segwright.inference.blocks.store import Layout
from segwright.inference.blocks.workers import connect_cluster, start_threads
from segwright.inference.memory import estimate_memory, memory_limit_error
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.predictions.destinations import Destination
from segwright.predictions.request import Request
from segwright.predictions.tables import write_rows
from segwright.reports.progress import track_count
from segwright.storage.atomic import NO_ROOM
from segwright.volumes.formats import is_read_by_box
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read

_SMALL_VOXELS = 2**21  # a single file with no more is simply held
_CHUNKED_FORMATS = ("ome_zarr", "n5", "tiles")
_SHARE_OF_FREE_MEMORY = 0.8
_ROOM_TO_KEEP_FREED = 2.5  # freed memory that is kept is not always reused
_REMOTE_WORKER_BYTES = 4e9
log = logging.getLogger(__name__)


def needs_blocks(request: Request, paths: Sequence[Path], destination: Destination) -> bool:
    """Return whether a case goes in blocks: if that is asked for, or it would not fit. Refuse an impossible demand."""
    is_demanded = request.scheduler or request.options.settings.block or destination.unfinished.exists()
    try:
        _check_blocks(request, paths)
    except InputError:
        if is_demanded:
            raise
        return False
    is_large = format_name(paths[0]) in _CHUNKED_FORMATS or math.prod(read(paths[0]).shape) > _SMALL_VOXELS
    if is_demanded or (is_large and (request.memory or request.workers)):
        return True
    try:
        return estimate_memory(request.model, paths, request.options).least > _usable_memory()
    except InputError:  # past the limit for an image that is held whole
        return is_large


def predict_in_blocks(request: Request, case: str, job: BlockJob, destination: Destination) -> None:
    """Run or resume a case's job, and move its results to their destination."""
    assert destination.mask
    if job.earlier_layout() and job.has_written(destination.mask):
        return
    origin = request.origin(case)
    job.discard_other_job()
    layout, count = _plan_workers(request, job)
    has_pyramid = format_name(destination.mask) == "ome_zarr"
    spec = JobSpec(job.digests["model"], job.images, job.options, job.store, layout, has_pyramid)
    steps = find_steps(job.model.task)(job.model, spec)
    steps.preprocessor.check_image(steps.header, steps.files.reader(), job.images[0])

    scheduler = request.scheduler
    if scheduler and request.load_on_worker:
        pool = connect_cluster(spec, scheduler, request.load_on_worker)
    else:
        pool = start_threads(spec, request.models, count)
    name = job.images[0].name
    blocks = f"{len(layout.blocks):,} block(s) of {format_shape(layout.block)}"
    where = f"the workers of {scheduler}" if scheduler else f"{count} worker(s)"
    log.info("%s: %s voxels, in %s, on %s.", name, format_shape(layout.shape), blocks, where)

    def run_stage(stage: Stage) -> None:
        track_count(workers.run(stage), f"{name}, {stage.title}", len(stage.grid or ()))

    try:
        with pool as workers, job.lock():
            finished = job.count_finished_blocks(layout)
            if finished:
                log.info("Resuming: %s block(s) are finished.", f"{finished:,}")
            job.run(steps, run_stage)
            if destination.case_table:
                write_rows(destination.case_table, steps.case_table(), origin)
            for image, path in (*destination.maps.items(), ("mask", destination.mask)):
                job.deliver(image, path, origin)
            job.clear(keep_record=True)
    except (InputError, OSError) as error:
        if not job.store.record.exists():
            raise
        cause = str(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            cause = f"{job.store.folder}: cannot be written to ({error.strerror}). Free some space on its disk."
        raise (InputError if isinstance(error, InputError) else OSError)(
            f"{cause} {job.count_finished_blocks(layout):,} of {len(layout.blocks):,} blocks are finished and kept, "
            "and the same command resumes."
        ) from error


def _check_blocks(request: Request, paths: Sequence[Path]) -> None:
    model = request.model
    options = request.options
    preprocessor = model.preprocessor
    if not model.task.supports_blocks:
        raise InputError(
            f"Results of the task {model.task.name} are read from whole images, and cannot go with blocks."
        )
    if model.submodels or not isinstance(preprocessor, PlanPreprocessor) or preprocessor.plan.preprocessing == "nnunet":
        raise InputError("Blocks need a model of Segwright's own preprocessing, or an ensemble with one plan.")
    shape = read(paths[0]).shape if all(map(is_read_by_box, paths)) else ()
    if len(shape) != len(preprocessor.spacing) or 1 in shape:
        raise InputError(
            f"{paths[0]}: only HDF5, Zarr, N5, TIFF, slices and tiles are read in blocks, "
            "and only with the model's number of axes. Convert it."
        )
    for what, is_asked in (
        ("--uncertainty", options.uncertainty),
        ("--confidence", options.confidence),
        ("--overlays", request.draw_overlay),
        ("output_scale", set(options.settings.output_scale or ()) - {1}),
        ("Keeping the largest part, which --no-postprocessing turns off,", model.postprocessing),
    ):
        if is_asked:
            raise InputError(f"{what} needs the whole volume, and cannot go with blocks. Leave it out.")


def _plan_workers(request: Request, job: BlockJob) -> tuple[Layout, int]:
    """Return the layout, and as many of the workers as the memory holds."""
    sizer = BlockSizer(job.model, job.images, job.options)
    shared = psutil.Process().memory_info().rss + sizer.shared_bytes()
    if request.scheduler:
        wanted = 1
        limit = request.memory or _REMOTE_WORKER_BYTES
    else:
        wanted = request.workers or len(request.models)
        limit = request.memory or shared + _usable_memory()
    for count in range(wanted, 0, -1):
        layout = job.earlier_layout() or sizer.choose_layout(
            2 if request.scheduler else count, (limit - shared) / count
        )
        needed = count * sizer.worker_bytes(layout)
        if shared + needed <= limit:
            if count < wanted:
                log.warning("The memory holds only %d of the %d workers.", count, wanted)
            keep_freed_memory(shared + _ROOM_TO_KEEP_FREED * needed <= limit)
            return layout, count
    raise memory_limit_error(limit, shared + needed, job.images[0])


def _usable_memory() -> float:
    return _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
