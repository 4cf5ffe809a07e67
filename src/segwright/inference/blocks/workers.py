"""Run a job's steps on threads of this process, or on the workers of a Dask scheduler."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import torch

from segwright.errors import InputError, require_extra
from segwright.inference.blocks.job import job_model_digest
from segwright.inference.blocks.steps import JobSpec, Stage, Steps, find_steps
from segwright.inference.blocks.store import Store
from segwright.inference.model import Model
from segwright.volumes.box import Shape

_MAX_SUBMITTED_TO_DASK = 4000  # enough to keep a large cluster busy, and to make an adaptive one grow
_SECONDS_TO_CONNECT = 20
_worker_state = threading.local()
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workers:
    """An executor that takes the steps of one job."""

    executor: Executor
    store: Store
    run_step: Callable[[Stage, Shape], None]
    max_submitted: int

    def run(self, stage: Stage) -> Iterator[int]:
        """Take the stage's steps that are not done, and yield how many are. The first that fails ends the stage."""
        running: set[Future[None]] = set()
        started = 0
        try:
            for index in stage.grid or ():
                started += 1
                if not self.store.step(stage.key, index).exists():
                    running.add(self.executor.submit(self.run_step, stage, index))
                if len(running) == self.max_submitted:
                    _wait_for_one(running)
                    yield started - len(running)
            while running:
                _wait_for_one(running)
                yield started - len(running)
        finally:
            wait([future for future in running if not future.cancel()])


@contextmanager
def start_threads(spec: JobSpec, models: Sequence[Model], count: int) -> Iterator[Workers]:
    """Start so many threads, which share the cores and take the models' devices in turn."""
    idle: SimpleQueue[Steps] = SimpleQueue()
    for model in assign_models(models, count):
        idle.put(find_steps(model.task)(model, spec))

    def run_step(stage: Stage, index: Shape) -> None:
        steps = idle.get()
        try:
            steps.run(stage, index)
        finally:
            idle.put(steps)

    with share_cores(count), ThreadPoolExecutor(count) as pool:
        yield Workers(pool, spec.store, run_step, 2 * count)


@contextmanager
def connect_cluster(spec: JobSpec, address: str, load_model: Callable[[], Model]) -> Iterator[Workers]:
    """Connect to a Dask scheduler, which gives a lost worker's steps to another. Each worker calls `load_model`."""
    require_extra("dask", "--scheduler", "distributed")
    from distributed import Client, KilledWorker

    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--scheduler {address}: no Dask scheduler answers there ({error}). Check the address."
        ) from error
    with client:
        if not client.nthreads():
            log.warning("The scheduler at %s has no workers yet. The blocks wait for some.", address)
        run_step = partial(_run_remote_step, load_model, spec)
        try:
            yield Workers(client.get_executor(pure=False), spec.store, run_step, _MAX_SUBMITTED_TO_DASK)
        except KilledWorker as error:
            raise OSError(
                "Several workers died on one block, most likely for lack of memory. Give each of their threads more."
            ) from error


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


def _wait_for_one(running: set[Future[None]]) -> None:
    for future in wait(running, return_when=FIRST_COMPLETED).done:
        running.remove(future)
        future.result()


def _run_remote_step(load_model: Callable[[], Model], spec: JobSpec, stage: Stage, index: Shape) -> None:
    if not spec.store.record.exists():
        raise InputError(f"{spec.store.folder}: a worker cannot see it. All must share one file system, at one path.")
    if getattr(_worker_state, "digest", None) != spec.model_digest:
        _worker_state.model = load_model()
        _worker_state.digest = job_model_digest(_worker_state.model)
    if _worker_state.digest != spec.model_digest:
        raise InputError("The model's files have changed since this command began, so a worker read another model.")
    find_steps(_worker_state.model.task)(_worker_state.model, spec).run(stage, index)
