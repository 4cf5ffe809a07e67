"""The device, and the precision and memory layout that are fast on it."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from segwright.errors import InputError

Precision = Literal["fp32", "bf16", "fp16"]
_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ISA_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")

Network = TypeVar("Network", bound=nn.Module)


def find_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f"The device '{name}' is not known. Give auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPU(s). Try cpu.")
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, int(index or 0))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


def fastest_precision(device: torch.device) -> Precision:
    """bfloat16 only where the hardware has it: emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISA_WITHOUT_BF16:
        return "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported() else "fp32"


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _TYPES.get(precision), enabled=precision != "fp32")


def channels_last(images: Tensor) -> Tensor:
    # `to`, not `contiguous`: with one channel, `contiguous` leaves strides that convolutions read as channels-first.
    return images.to(memory_format=torch.channels_last if images.ndim == 4 else torch.channels_last_3d)


def placed(network: Network, device: torch.device) -> Network:
    """The network on the device, with its kernels channels-last."""
    network.to(device)
    for parameter in network.parameters():
        if parameter.ndim in (4, 5):
            parameter.data = channels_last(parameter.data)
    return network


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, and faulting it back in can take a third of a step."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            libc.mallopt(option, 2**30)
