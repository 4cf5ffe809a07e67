"""Run a job's steps on threads of this process, or on the workers of a Dask scheduler."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import torch

from segwright.errors import InputError, require_extra
from segwright.inference.blocks.job import BlockJob, job_model_digest
from segwright.inference.blocks.steps import Stage, Steps
from segwright.inference.model import Model
from segwright.volumes.box import Shape

ModelLoader = Callable[[], Model]
StepsBuilder = Callable[[Model], Steps]
StageRunner = Callable[[Stage], Iterator[int]]
"""Takes a stage's steps that are not done, and yields how many are. The first that fails ends the stage."""

_MAX_SUBMITTED_TO_DASK = 4000  # enough to keep a large cluster busy, and to make an adaptive one grow
_SECONDS_TO_CONNECT = 20
_worker_state = threading.local()
log = logging.getLogger(__name__)


@contextmanager
def start_threads(job: BlockJob, build_steps: StepsBuilder, models: Sequence[Model]) -> Iterator[StageRunner]:
    """Start a thread for each model. They share the cores."""
    count = len(models)
    idle: SimpleQueue[Steps] = SimpleQueue()
    for model in models:
        idle.put(build_steps(model))

    def run_step(stage: Stage, index: Shape) -> None:
        steps = idle.get()
        try:
            steps.run(stage, index)
        finally:
            idle.put(steps)

    with share_cores(count), ThreadPoolExecutor(count) as pool:
        yield partial(_run_stage, job, lambda *step: pool.submit(run_step, *step), 2 * count)


@contextmanager
def connect_cluster(job: BlockJob, build_steps: StepsBuilder, load: ModelLoader, address: str) -> Iterator[StageRunner]:
    """Connect to a Dask scheduler, which gives a lost worker's steps to another. Each worker calls `load`."""
    require_extra("dask", "--scheduler", "distributed")
    from distributed import Client, KilledWorker

    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {address}: no Dask scheduler answers there ({error}). Check it.") from error
    with client:
        if not client.nthreads():
            log.warning("The scheduler at %s has no workers yet. The blocks wait for some.", address)
        submit = partial(client.get_executor(pure=False).submit, _run_remote_step, job, build_steps, load)
        try:
            yield partial(_run_stage, job, submit, _MAX_SUBMITTED_TO_DASK)
        except KilledWorker as error:
            message = "Several workers died on one block, most likely for lack of memory. Give each thread more."
            raise OSError(message) from error


def assign_models(models: Sequence[Model], count: int) -> list[Model]:
    """Return a model for each of so many threads: the given ones, and then copies of them in turn."""
    return [models[n] if n < len(models) else models[n % len(models)].clone() for n in range(count)]


@contextmanager
def share_cores(count: int) -> Iterator[None]:
    """Divide PyTorch's threads among so many workers."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before // count, 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run_stage(job: BlockJob, submit: Callable[..., Future[None]], max_submitted: int, stage: Stage) -> Iterator[int]:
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


def _run_remote_step(job: BlockJob, build_steps: StepsBuilder, load: ModelLoader, stage: Stage, index: Shape) -> None:
    if not job.store.record.exists():
        raise InputError(f"{job.store.folder}: a worker cannot see it. All must share one file system, at one path.")
    if getattr(_worker_state, "digest", None) != job.digests["model"]:
        _worker_state.model = load()
        _worker_state.digest = job_model_digest(_worker_state.model)
    if _worker_state.digest != job.digests["model"]:
        raise InputError("The model's files have changed since this command began, so a worker read another model.")
    build_steps(_worker_state.model).run(stage, index)
