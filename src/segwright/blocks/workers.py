"""Who takes the steps: threads of this process, or the workers of a Dask scheduler. Both are plain executors."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import SimpleQueue

import torch

from segwright.blocks.job import model_mark
from segwright.blocks.steps import Stage, Steps, Task
from segwright.errors import InputError, require_extra
from segwright.inference.model import Model
from segwright.volumes.box import Shape

_SUBMITTED_TO_DASK = 4000  # enough to keep a large cluster busy, and to make an adaptive one grow
_SECONDS_TO_CONNECT = 20
_own = threading.local()
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workers:
    executor: Executor
    take: Callable[[Task, Stage, Shape], None]
    most_submitted: int

    def run(self, task: Task, stage: Stage) -> Iterator[int]:
        """Yields the number of the stage's steps that are done, as it grows. The first that fails ends it."""
        running, count = set[Future[None]](), 0

        def undone() -> Iterator[Shape]:
            nonlocal count
            for index in stage.grid or ():
                if task.store.step(stage.key, index).exists():
                    count += 1
                else:
                    yield index

        indices = undone()
        try:
            while True:
                for index in islice(indices, self.most_submitted - len(running)):
                    running.add(self.executor.submit(self.take, task, stage, index))
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    future.result()
                yield (count := count + len(done))
        finally:
            wait([future for future in running if not future.cancel()])


@contextmanager
def threads(models: Sequence[Model], count: int) -> Iterator[Workers]:
    """They share the cores, and take the models' devices in turn."""
    free: SimpleQueue[Model] = SimpleQueue()
    for model in twins(models, count):
        free.put(model)

    def take(task: Task, stage: Stage, index: Shape) -> None:
        try:
            Steps(model := free.get(), task).take(stage, index)
        finally:
            free.put(model)

    with sharing_cores(count), ThreadPoolExecutor(count) as pool:
        yield Workers(pool, take, 2 * count)


def twins(models: Sequence[Model], count: int) -> list[Model]:
    return [models[n] if n < len(models) else models[n % len(models)].twin() for n in range(count)]


@contextmanager
def sharing_cores(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(max(before // count, 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def cluster(address: str, open_model: Callable[[], Model]) -> Iterator[Workers]:
    """The scheduler gives a lost worker's steps to another. `open_model` is sent to each."""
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
        try:
            yield Workers(client.get_executor(pure=False), partial(_take_far_away, open_model), _SUBMITTED_TO_DASK)
        except KilledWorker as error:
            raise OSError(
                "Several workers died on one block, most likely for lack of memory. Give each of their threads more."
            ) from error


def _take_far_away(open_model: Callable[[], Model], task: Task, stage: Stage, index: Shape) -> None:
    if not task.store.record.exists():
        raise InputError(f"{task.store.folder}: a worker cannot see it. All must share one file system, at one path.")
    if getattr(_own, "mark", None) != task.model_mark:
        _own.model = open_model()
        _own.mark = model_mark(_own.model)
    if _own.mark != task.model_mark:
        raise InputError("The model's files have changed since this command began, so a worker read another model.")
    Steps(_own.model, task).take(stage, index)
