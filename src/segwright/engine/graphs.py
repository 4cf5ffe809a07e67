"""Replay an update as one CUDA graph. Launching a small network's kernels one by one takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor

from segwright.sampling.batch import Batch

WARM_UP_UPDATES = 2
"""The ordinary updates before a capture, in which cuDNN chooses its kernels and the optimizer makes its state."""
_MAX_MEMORY_FRACTION = 0.3  # a graph keeps its memory to itself, and validation needs more beside it


def has_graphs(device: torch.device) -> bool:
    """Return whether the device can capture the updates that it has just run, and has the memory to spare."""
    if device.type != "cuda":
        return False
    return torch.cuda.max_memory_allocated(device) < _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[1]


def capture(work: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
    """Record the kernels of `work` without running them. Return a function that runs them, and their output."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = work()
    return graph.replay, output


class UpdateGraph:
    """An update whose Python runs only once. It must do the same for every batch, and read nothing from the device."""

    def __init__(self, update: Callable[[Batch, Tensor, Tensor], Tensor], batch: Batch, device: torch.device) -> None:
        """`update` takes a batch, the learning rate and the loss scale."""
        self._batch = batch.map(torch.clone)
        self._rate = torch.zeros((), device=device)
        self._scale = torch.ones((), device=device)
        self._replay, self._output = capture(lambda: update(self._batch, self._rate, self._scale), device)

    def takes(self, batch: Batch) -> bool:
        """Return whether the batch has the shapes that were captured."""
        return [tensor.shape for tensor in batch.tensors()] == [tensor.shape for tensor in self._batch.tensors()]

    def run(self, batch: Batch, rate: float, scale: float) -> Tensor:
        """Queue the update, and return its output, which the next one overwrites."""
        torch._foreach_copy_(self._batch.tensors(), batch.tensors())
        self._rate.fill_(rate)
        self._scale.fill_(scale)
        self._replay()
        return self._output
