"""The volumes of a prediction that go block by block: which they are, and their jobs from start to end."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from segwright.blocks.job import BlockJob
from segwright.blocks.sizing import Sizing
from segwright.blocks.steps import Stage, Task
from segwright.blocks.store import Layout
from segwright.blocks.workers import Workers, cluster, threads
from segwright.engine.hardware import keep_freed_memory
from segwright.errors import Faults, InputError, format_shape
from segwright.inference.committee import Committee
from segwright.inference.memory import needs_of, too_little
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.predictions.destinations import Destination
from segwright.predictions.object_files import write_objects
from segwright.reports.progress import follow
from segwright.storage.atomic import NO_ROOM
from segwright.storage.origins import Origin
from segwright.volumes.formats import is_read_by_box, read
from segwright.volumes.formats.names import format_name

_SMALL = 2**21  # voxels, of which a single file is simply held
_CHUNKED = ("ome_zarr", "n5", "tiles")
_SHARE_OF_FREE_MEMORY = 0.8
_ROOM_TO_KEEP_FREED = 2.5  # freed memory that is kept is not always reused
_A_FAR_WORKER = 4e9
_TITLES = {
    "measure": "measuring",
    "predict": "predicting",
    "decode": "decoding",
    "merge": "joining",
    "number": "numbering",
    "shrink": "making the pyramid",
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Means:
    """What a prediction may use."""

    memory: float | None = None
    """The most bytes that the process may have resident, or with a scheduler, that each worker's thread needs."""
    workers: int | None = None
    scheduler: str | None = None
    open_model: Callable[[], Model] | None = None
    """For the scheduler's workers."""


def goes_in_blocks(model: Model, paths: Sequence[Path], place: Destination, options: Options, means: Means) -> bool:
    """If that is asked for and possible, or the volume would not fit. Refuses what only blocks could do, and cannot."""
    is_demanded = bool(means.scheduler or options.more.block) or (place.mask.parent / place.unfinished).exists()
    try:
        _require_possible(model, paths, place, options)
    except InputError:
        if is_demanded:
            raise
        return False
    if is_demanded:
        return True
    is_large = format_name(paths[0]) in _CHUNKED or math.prod(read(paths[0]).shape) > _SMALL
    if is_large and (means.memory or means.workers):
        return True
    try:
        return needs_of(model, paths, options).least > _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    except InputError:  # past the limit for one that is held
        return is_large


def _require_possible(model: Model, paths: Sequence[Path], place: Destination, options: Options) -> None:
    recipe = model.recipe
    if model.ensemble.head:
        raise InputError("Counts, boxes and classes are read from whole images, and cannot go with blocks.")
    if (
        isinstance(model, Committee)
        or not isinstance(recipe, PlanPreprocessor)
        or recipe.plan.preprocessing == "nnunet"
    ):
        raise InputError("Blocks need a model of Segwright's own preprocessing, or an ensemble with one plan.")
    if (
        not all(map(is_read_by_box, paths))
        or len(read(paths[0]).shape) != len(recipe.spacing)
        or 1 in read(paths[0]).shape
    ):
        raise InputError(
            f"{paths[0]}: only HDF5, Zarr, N5, TIFF, slices and tiles are read in blocks, "
            "and only with the model's number of axes. Convert it."
        )
    for what, is_asked in (
        ("--uncertainty", options.uncertainty),
        ("--confidence", options.confidence),
        ("--overlays", place.overlay),
        ("output_scale", set(options.more.output_scale or ()) - {1}),
        ("Keeping the largest part, which --no-postprocessing turns off,", recipe.largest_only),
    ):
        if is_asked:
            raise InputError(f"{what} needs the whole volume, and cannot go with blocks. Leave it out.")


def jobs_for(
    model: Model,
    cases: Mapping[str, Sequence[Path]],
    places: Mapping[str, Destination],
    options: Options,
    means: Means,
    faults: Faults,
) -> dict[str, BlockJob | None]:
    """For the cases that go in blocks. Those with None have a fault."""
    jobs: dict[str, BlockJob | None] = {}
    for name, paths in cases.items():
        jobs[name], place = None, places[name]
        with faults.noting():
            if not goes_in_blocks(model, paths, place, options, means):
                del jobs[name]
                continue
            (job := BlockJob.of(model, paths, options, place.mask.parent / place.unfinished)).earlier_layout()
            jobs[name] = job
    return jobs


def run_job(job: BlockJob, models: Sequence[Model], place: Destination, means: Means, origin: Origin) -> None:
    job.discard_another()
    name, layout, count = job.images[0].name, *_sized(job, means.workers or len(models), means)
    assert isinstance(job.model.recipe, PlanPreprocessor)
    job.model.recipe.warn_of_unlike_files(job.images)
    pool = (
        cluster(means.scheduler, means.open_model) if means.scheduler and means.open_model else threads(models, count)
    )
    where = f"the workers of {means.scheduler}" if means.scheduler else f"{count} worker(s)"
    log.info(
        "%s",
        f"{name}: {format_shape(layout.shape)} voxels, in {len(layout.blocks):,} block(s) of {format_shape(layout.block)}, on {where}.",
    )
    try:
        with pool as workers, job.held():
            if done := job.finished_blocks(layout):
                log.info("%s", f"Resuming: {done:,} block(s) are finished.")
            job.run(
                layout, lambda task, stage: _run(workers, task, stage), pyramid=format_name(place.mask) == "ome_zarr"
            )
            if place.objects:
                write_objects(place.objects, job.objects(layout), read(job.images[0]), origin)
            for kind, path in (*place.maps.items(), ("mask", place.mask)):
                job.deliver(kind, path, origin)
            job.clear(but_record=True)
    except (InputError, OSError) as error:
        if not job.store.record.exists():
            raise
        is_full = isinstance(error, OSError) and error.errno in NO_ROOM
        cause = (
            f"{job.store.folder}: cannot be written to ({getattr(error, 'strerror', '')}). Free some space on its disk."
            if is_full
            else error
        )
        raise (InputError if isinstance(error, InputError) else OSError)(
            f"{cause} {job.finished_blocks(layout):,} of {len(layout.blocks):,} blocks are finished and kept, "
            "and the same command resumes."
        ) from error


def _run(workers: Workers, task: Task, stage: Stage) -> None:
    follow(workers.run(task, stage), f"{task.images[0].name}, {_TITLES[stage.name]}", len(stage.grid or ()))


def _sized(job: BlockJob, wanted: int, means: Means) -> tuple[Layout, int]:
    """The layout, and as many of the workers as the memory holds."""
    sizing, earlier = Sizing(job.model, job.images, job.options), job.earlier_layout()
    shared = psutil.Process().memory_info().rss + sizing.shared_bytes()
    if means.scheduler:
        means, wanted = replace(means, memory=means.memory or _A_FAR_WORKER), 1
    limit = means.memory or shared + _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
    for count in range(wanted, 0, -1):
        layout = earlier or sizing.layout(count + bool(means.scheduler), (limit - shared) / count)
        if (least := shared + count * sizing.worker_bytes(layout)) <= limit:
            if count < wanted:
                log.warning("The memory holds only %d of the %d workers.", count, wanted)
            keep_freed_memory(shared + _ROOM_TO_KEEP_FREED * (least - shared) <= limit)
            return layout, count
    raise too_little(limit, least, job.images[0])
