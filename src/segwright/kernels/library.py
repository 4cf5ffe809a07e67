"""Load the kernels' library for this CPU, and run its functions on PyTorch's threads."""

import ctypes
import math
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

PANEL = 16
"""The number of channels that the kernels handle together."""


class Job(ctypes.Structure):
    """The arguments of a kernel."""

    tensors: Mapping[str, Tensor] = MappingProxyType({})
    """The tensors that its pointers point at, which it keeps alive."""

    def bind(self, **tensors: Tensor | None) -> Self:
        """Return a copy whose pointers of these names point at the tensors. With None, a pointer stays null."""
        job = type(self).from_buffer_copy(self)
        job.tensors = {**self.tensors, **{name: tensor for name, tensor in tensors.items() if tensor is not None}}
        for name, tensor in job.tensors.items():
            setattr(job, name, tensor.data_ptr())
        return job


def find_instruction_set() -> str | None:
    """Return the kernels' build that this CPU can run, if any. PyTorch's choice obeys `ATEN_CPU_CAPABILITY`."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "NEON"
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in ("AVX2", "AVX512") else None


@cache
def load_library() -> ctypes.CDLL | None:
    """Return the kernels' library, or None if there is none for this CPU, or it was not built or cannot be loaded."""
    name = find_instruction_set()
    paths = [Path(__file__).parent / f"lib-{name}{suffix}".lower() for suffix in EXTENSION_SUFFIXES]
    for path in filter(Path.exists, paths):
        with suppress(OSError, AttributeError):  # such as a build for another system, or a PyTorch without the loop
            _load_parallel_for()
            return ctypes.CDLL(str(path))
    return None


def launch(function: str, items: int, job: Job) -> None:
    """Call one of the library's functions for `items` items, which are divided evenly among PyTorch's threads."""
    if _load_parallel_for()(0, items, 1, getattr(load_library(), function), ctypes.byref(job)):
        raise RuntimeError(f"PyTorch could not run the kernel {function}.")


def can_launch(*tensors: Tensor | None) -> bool:
    """Return whether the kernels can take these tensors. Under autocast, or where PyTorch records, they do not."""
    is_recorded = torch.compiler.is_compiling() or is_tracing() or is_in_torch_dispatch_mode()
    if is_recorded or torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"):
        return False
    return load_library() is not None and all(_is_plain(tensor) for tensor in tensors if tensor is not None)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0


def memory_format(dims: int) -> torch.memory_format:
    """Return the channels-last layout for a tensor with `dims` axes in all."""
    return torch.channels_last if dims == 4 else torch.channels_last_3d


def allocate(shape: Sequence[int]) -> Tensor:
    """Return an empty channels-last tensor that starts on a cache line.

    It is NumPy's memory. glibc cannot reuse a freed block for an aligned request of the same size, as PyTorch makes
    them, so the heap would grow to several times what is in use.
    """
    samples, channels, *size = shape
    count = math.prod(shape)
    memory = np.empty(count + PANEL, np.float32)
    first = -memory.ctypes.data // memory.itemsize % PANEL
    return torch.from_numpy(np.moveaxis(memory[first : first + count].reshape(samples, *size, channels), -1, 1))


@cache
def _load_parallel_for() -> Any:
    """Return the parallel loop of PyTorch's stable C interface, so that the kernels need no threads of their own."""
    # Except on Windows, a symbol is also sought in a library's dependencies, wherever they are installed.
    function = ctypes.CDLL("torch_cpu.dll" if platform.system() == "Windows" else torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function
