"""Prepare a stream's batches before the steps that need them, so that a GPU does not wait for the host."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import torch

from segwright.engine.hardware import count_cores, share_cores
from segwright.sampling.batch import Batch, Stream

TIMED_BATCHES = 5
"""How many batches are timed before threads may take over."""
_MIN_SECONDS_FOR_THREADS = 0.02  # a quicker batch is mostly Python, which threads would only slow down
_MAX_THREADS = 12
_MAX_WAITING_BYTES = 2**29


class Feed:
    """One rank's batches of a stream. A stream keeps no state, so it is all one when and where a batch is made."""

    def __init__(self, stream: Stream, rank: int, world: int, device: torch.device) -> None:
        self._stream = stream
        self._rank = rank
        self._world = world
        self._device = device
        self._ahead: dict[int, Future[Batch]] = {}
        self._seconds: deque[float] = deque(maxlen=TIMED_BATCHES)
        self._pool: ThreadPoolExecutor | None = None
        self._depth = 1
        self._resources = ExitStack()

    def take(self, index: int, piece: int = 0, pieces: int = 1) -> Batch:
        """Return the batch of that index, or one of the pieces into which its samples are dealt."""
        if pieces == 1 and index in self._ahead:
            return self._ahead.pop(index).result()
        return self._stream.batch(index, self._rank + piece * self._world, pieces * self._world)

    def prepare(self, first: int) -> None:
        """Make the batch `first` now. Once batches have proved slow to make, have threads make several."""
        for index in range(first, first + self._depth):
            if index not in self._ahead:
                self._ahead[index] = self._pool.submit(self._make, index) if self._pool else self._make_now(index)

    def close(self) -> None:
        """Stop the threads, and drop the batches that are waiting."""
        self._resources.close()
        self._ahead.clear()
        self._seconds.clear()
        self._pool = None
        self._depth = 1

    def _make(self, index: int) -> Batch:
        return self._stream.batch(index, self._rank, self._world)

    def _make_now(self, index: int) -> Future[Batch]:
        future: Future[Batch] = Future()
        began = time.monotonic()
        try:
            future.set_result(self._make(index))
        except Exception as error:  # it belongs to the step that takes the batch, if there is one
            future.set_exception(error)
            return future
        self._seconds.append(time.monotonic() - began)
        is_slow = len(self._seconds) == TIMED_BATCHES and median(self._seconds) > _MIN_SECONDS_FOR_THREADS
        if is_slow and self._device.type != "mps":  # PyTorch's Apple backend is for one thread
            self._start_threads(sum(tensor.nbytes for tensor in future.result().tensors()))
        return future

    def _start_threads(self, batch_bytes: int) -> None:
        spare_cores = count_cores() // self._world - 1
        self._depth = max(min(spare_cores, _MAX_THREADS, _MAX_WAITING_BYTES // batch_bytes), 1)
        self._resources.enter_context(share_cores(self._depth))
        self._pool = ThreadPoolExecutor(self._depth, "batches", self._select_device)
        self._resources.callback(self._pool.shutdown, cancel_futures=True)

    def _select_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
