"""The precision, memory layout and threads that are fast on a device."""

import ctypes
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, TypeVar

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from segwright.kernels.bfloat16 import is_autocast_on_cpu, needs_float32
from segwright.kernels.layers import KernelLayer
from segwright.kernels.library import load_library

Precision = Literal["fp32", "bf16", "fp16"]
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_SIMD_FLOATS = 16
_ISA_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")

Network = TypeVar("Network", bound=nn.Module)


def has_kernels(device: torch.device) -> bool:
    """Return whether Segwright's own kernels run on the device. They are for single precision."""
    return device.type == "cpu" and load_library() is not None


def fastest_precision(device: torch.device, *, suits_kernels: bool = False) -> Precision:
    """Return the device's fastest precision for a network. Emulated, bfloat16 is several times slower than fp32.

    AVX-512's bfloat16 doubles the rate of multiplications, where Segwright's kernels save most of them. AMX's matrix
    unit multiplies the rate by up to sixteen, so there bfloat16 stays.
    """
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type != "cpu":  # Apple's GPU is checked in single precision
        return "fp32"
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISA_WITHOUT_BF16:
        return "fp32"
    if torch.cpu._is_amx_tile_supported():
        return "bf16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() and not (suits_kernels and has_kernels(device)) else "fp32"


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    """Return a context in which operations run in that precision."""
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, TYPES[precision])


def channels_last(images: Tensor) -> Tensor:
    """Return a batch of 2D or 3D images in the channels-last memory layout."""
    # `to`, not `contiguous`: with one channel, `contiguous` leaves strides that convolutions read as channels-first.
    return images.to(memory_format=torch.channels_last if images.ndim == 4 else torch.channels_last_3d)


def move_network(network: Network, device: torch.device) -> Network:
    """Move the network to the device, make its kernels channels-last, and return it."""
    network.to(device)
    for parameter in network.parameters():
        if parameter.ndim in (4, 5):
            parameter.data = channels_last(parameter.data)
    for layer in network.modules() if device.type == "cpu" else ():
        is_foreign = isinstance(layer, _ConvNd) and not isinstance(layer, KernelLayer)  # which guards itself
        if is_foreign and "forward" not in vars(layer):
            layer.forward = partial(_convolve_safely, layer)  # type: ignore[method-assign]
        if not isinstance(layer, nn.Conv2d | nn.Conv3d):
            continue
        # Here oneDNN's channels-last gradient overruns its buffer: https://github.com/uxlfoundation/oneDNN/issues/6035
        if max(layer.kernel_size) == 1 < max(layer.stride) and layer.in_channels < _MAX_SIMD_FLOATS:
            for parameter in layer.parameters():
                parameter.data = parameter.data.to(memory_format=torch.contiguous_format, copy=True)
            if _channels_first not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_channels_first)
    return network


def _convolve_safely(layer: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    if not (is_autocast_on_cpu(x) and needs_float32(layer, x)):
        return type(layer).forward(layer, x, *arguments, **keywords)
    with torch.autocast("cpu", enabled=False):
        y = type(layer).forward(layer, x.float(), *arguments, **keywords)
    return y.to(torch.get_autocast_dtype("cpu"))


def _channels_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs) if torch.is_grad_enabled() else inputs


def count_cores() -> int:
    """Return the physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return allowed if allowed <= 2 else min(allowed, psutil.cpu_count(logical=False) or allowed)


@contextmanager
def tune_convolutions() -> Iterator[None]:
    """Have cuDNN time its kernels in the block, which pays where every batch has one shape."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def share_cores(count: int) -> Iterator[None]:
    """Divide PyTorch's threads among `count` workers."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before // count, 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory(keep: bool = True) -> None:
    """Make glibc keep freed memory, as page faults can take a third of a step. Without `keep`, release it instead."""
    libc = ctypes.CDLL(None) if platform.system() == "Linux" else None
    if libc and hasattr(libc, "mallopt"):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            libc.mallopt(option, 2**30 if keep else 2**20)


def can_compile(device: torch.device) -> bool:
    """Return whether `torch.compile` has its tools: Triton and a C compiler for a GPU, a C++ compiler for a CPU."""
    if device.type == "cuda":
        has_triton = find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 7
        return has_triton and any(map(shutil.which, ("gcc", "clang")))
    return any(map(shutil.which, ("g++", "clang++", "cl")))
