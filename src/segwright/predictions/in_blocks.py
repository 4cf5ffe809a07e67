"""Run a volume's prediction in blocks, on threads of this process or on the workers of a Dask scheduler."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

from segwright.engine.hardware import share_cores
from segwright.errors import InputError, format_shape, require_extra
from segwright.inference.blocks.job import BlockJob, job_model_digest
from segwright.inference.blocks.steps import Stage, Steps
from segwright.inference.model import Model
from segwright.logs import log
from segwright.predictions.block_planning import plan_workers
from segwright.predictions.destinations import Destination
from segwright.predictions.mask_formats import save_in_format
from segwright.predictions.request import Request
from segwright.predictions.tables import add_class_column, write_rows
from segwright.reports.progress import show_progress
from segwright.storage.atomic import DISK_FULL_ERRNOS
from segwright.volumes.box import Shape
from segwright.volumes.formats.names import format_name
from segwright.volumes.volume import Volume

_StepsBuilder = Callable[[Model], Steps]
_Submit = Callable[..., Future[None]]
_Finish = Callable[[Volume, Volume | None], Mapping[int, str]]
_MAX_SUBMITTED_TO_DASK = 4000  # enough to keep a large cluster busy, and to make an adaptive one grow
_SECONDS_TO_CONNECT = 20
_worker_state = threading.local()


def predict_in_blocks(
    request: Request, case: str, job: BlockJob, destination: Destination, finish: _Finish = lambda mask, types: {}
) -> None:
    """Run or resume a case's job, and move its results to their destination.

    Before that, `finish` gets the lazy mask and any `Steps.open_types`, and returns the objects' classes by id.
    """
    assert destination.mask
    if job.earlier_layout() and job.has_written(destination.mask):
        return
    origin = request.origin(case)
    job.discard_other_job()
    layout, count = plan_workers(request, job)
    form = request.options.format
    has_pyramid = not form and format_name(destination.mask) == "ome_zarr"
    build_steps = partial(request.model.task.block_steps or Steps, job, layout, has_pyramid)
    steps = build_steps(request.model)
    steps.check_image()

    scheduler = request.scheduler
    pool = _connect_cluster(request, job, build_steps) if scheduler else _start_threads(request, count, build_steps)
    max_submitted = _MAX_SUBMITTED_TO_DASK if scheduler else 2 * count
    name = job.images[0].name
    blocks = f"{len(layout.blocks):,} block(s) of {format_shape(layout.block)}"
    where = f"the workers of {scheduler}" if scheduler else f"{count} worker(s)"
    log.info("%s: %s voxels, in %s, on %s.", name, format_shape(layout.shape), blocks, where)

    def run_stage(stage: Stage) -> None:
        total = len(stage.grid or ())
        with show_progress() as report:
            for count in _run_stage(job, stage, submit, max_submitted):
                report(f"{name}, {stage.title}, {count:,} of {total:,}", count / total)

    try:
        with pool as submit, job.lock():
            finished = job.count_finished_blocks(layout)
            if finished:
                log.info("Resuming: %s block(s) are finished.", f"{finished:,}")
            job.begin(layout)
            steps.run_all(run_stage)
            mask = job.store.on_grid("mask", steps.header)
            classes = finish(mask, steps.open_types())
            if destination.case_table:
                write_rows(destination.case_table, add_class_column(steps.case_table(), classes), origin)
            for image, path in destination.maps.items():
                job.deliver(image, steps.header, path, origin)
            if form:
                save_in_format(
                    form, mask, request.cases[case][0], steps.task, destination.mask, job.sign(origin), classes
                )
            else:
                job.deliver("mask", steps.header, destination.mask, origin)
            job.clear(keep_record=True)
    except (InputError, OSError) as error:
        if not job.store.record.exists():
            raise
        cause = str(error)
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            cause = f"{job.store.folder}: cannot be written to ({error.strerror}). Free some space on its disk."
        raise (InputError if isinstance(error, InputError) else OSError)(
            f"{cause} {job.count_finished_blocks(layout):,} of {len(layout.blocks):,} blocks are finished and kept, "
            "and the same command resumes."
        ) from error


@contextmanager
def _start_threads(request: Request, count: int, build_steps: _StepsBuilder) -> Iterator[_Submit]:
    unclaimed = list(map(build_steps, request.assign_models(count)))

    def claim_steps() -> None:
        _worker_state.steps = unclaimed.pop(0)

    with share_cores(count), ThreadPoolExecutor(count, initializer=claim_steps) as pool:
        yield lambda *step: pool.submit(lambda: _worker_state.steps.run(*step))


@contextmanager
def _connect_cluster(request: Request, job: BlockJob, build_steps: _StepsBuilder) -> Iterator[_Submit]:
    """Connect to a Dask scheduler, which reassigns a lost worker's steps."""
    address = request.scheduler
    require_extra("dask", "--scheduler", "distributed")
    from distributed import Client, KilledWorker

    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {address}: no Dask scheduler answers there ({error}). Check it.") from error
    with client:
        if not client.nthreads():
            log.warning("The scheduler at %s has no workers yet. The blocks wait for some.", address)
        executor = client.get_executor(pure=False)
        try:
            yield partial(executor.submit, _run_remote_step, job, build_steps, request.load_on_worker)
        except KilledWorker as error:
            message = "Several workers died on one block, most likely for lack of memory. Give each thread more."
            raise OSError(message) from error


def _run_stage(job: BlockJob, stage: Stage, submit: _Submit, max_submitted: int) -> Iterator[int]:
    """Run the stage's unfinished steps, and yield the number finished so far. The first error ends the stage."""
    assert stage.grid
    running: set[Future[None]] = set()
    try:
        for started, index in enumerate(stage.grid, 1):
            if not job.store.step(stage.key, index).exists():
                running.add(submit(stage, index))
            while running and (len(running) == max_submitted or started == len(stage.grid)):
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    running.remove(future)
                    future.result()
                yield started - len(running)
    finally:
        wait([future for future in running if not future.cancel()])


def _run_remote_step(
    job: BlockJob, build: _StepsBuilder, load: Callable[[], Model], stage: Stage, index: Shape
) -> None:
    if not job.store.record.exists():
        raise InputError(f"{job.store.folder}: a worker cannot see it. All must share one file system, at one path.")
    if getattr(_worker_state, "digest", None) != job.digests["model"]:
        _worker_state.model = load()
        _worker_state.digest = job_model_digest(_worker_state.model)
    if _worker_state.digest != job.digests["model"]:
        raise InputError("The model's files have changed since this command began, so a worker read another model.")
    build(_worker_state.model).run(stage, index)
