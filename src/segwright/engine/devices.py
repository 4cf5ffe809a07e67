"""Find the device that a user names, and learn whether it can do the work."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from segwright.engine.hardware import has_kernels
from segwright.errors import InputError
from segwright.kernels.library import find_instruction_set
from segwright.logs import log

CPU = torch.device("cpu")
APPLE_ERRORS = (RuntimeError, TypeError)
"""What PyTorch raises for an operator, or a type, that Apple's GPU lacks."""
_MAX_RELATIVE_ERROR = 0.02
_SUITABLE_BUILD = "Install a build of PyTorch that has them: see pytorch.org."


def find_devices(names: str) -> tuple[torch.device, ...]:
    """Return the devices that a name such as `cuda:0,1` lists. `cpu:0,1` shares the cores between two ranks."""
    kind, colon, indices = names.replace(" ", "").lower().partition(":")
    devices = tuple(find_device(kind + colon + index.removeprefix(f"{kind}:")) for index in indices.split(","))
    if kind != "cpu" and len(set(devices)) < len(devices):
        raise InputError(f"The devices {names} name one GPU twice. Give each once.")
    return devices


def find_device(name: str = "auto") -> torch.device:
    """Return the device named `auto`, `cpu`, `mps`, `cuda` or `cuda:N`. Apple's GPU is still to be confirmed."""
    if name == "auto":
        return _find_fastest_device()
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not index.isdecimal()):
        raise InputError(f"The device '{name}' is not known. Give auto, cpu, mps, cuda or cuda:N.")
    if kind == "mps" and not torch.backends.mps.is_available():
        log.warning("PyTorch finds no Apple GPU (mps), so the CPU is used.")
        return CPU
    if kind != "cuda":
        return torch.device(kind)
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPU(s). Try cpu.")
    device = torch.device(kind, int(index or 0))
    if not _is_supported(device):
        raise InputError(f"This PyTorch has no kernels for {describe_device(device)}. {_SUITABLE_BUILD} Or give cpu.")
    return device


def _find_fastest_device() -> torch.device:
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        if _is_supported(device):
            return device
        log.warning("%s is not used: this PyTorch has no kernels for it. %s", describe_device(device), _SUITABLE_BUILD)
    return torch.device("mps") if torch.backends.mps.is_available() else CPU


def _is_supported(card: torch.device) -> bool:
    """Machine code (`sm`) runs on later cards of its generation, and portable code (`compute`) on any later card."""
    capability = torch.cuda.get_device_capability(card)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not builds or any(  # AMD's builds have other names
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in builds
    )


def confirm_device(device: torch.device, compute: Callable[[torch.device], Tensor]) -> torch.device:
    """Return the device, or the CPU in place of an Apple GPU on which `compute` fails or gives other values.

    PyTorch lacks some operators there, and has got others wrong, depending on its version and on that of macOS.
    """
    if device.type != "mps":
        return device
    expected = compute(CPU)
    try:
        is_close = (compute(device).cpu() - expected).norm() <= _MAX_RELATIVE_ERROR * expected.norm()
    except APPLE_ERRORS as error:
        return leave_apple_gpu(error)
    return device if is_close else leave_apple_gpu("its results differ from the CPU's")


def leave_apple_gpu(cause: object) -> torch.device:
    """Say why Apple's GPU is not used, and return the CPU."""
    log.warning("Apple's GPU cannot run this network (%s), so the CPU is used.", str(cause).partition("\n")[0][:120])
    return CPU


def avoid_apple_gpu(device: torch.device, work: str) -> torch.device:
    """Return the CPU in place of an Apple GPU, for work that has no check there."""
    if device.type != "mps":
        return device
    log.info("Apple's GPU is not used for %s, so the CPU is.", work)
    return CPU


def count_free_bytes(device: torch.device) -> int:
    """Return the memory that a GPU can still give, with what PyTorch keeps for reuse."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() // 2  # the host shares it
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that a GPU is full. Only PyTorch's own allocator raises a class of its own."""
    is_reported = isinstance(error, RuntimeError) and re.search("out of memory|ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(is_reported)


def describe_device(device: torch.device) -> str:
    """Return the device with its model, or its threads and kernels, for a message."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type != "cpu":
        return str(device)
    threads = torch.get_num_threads()
    details = f"{threads} threads" if threads > 1 else "1 thread"
    if has_kernels(device):
        details += f", {find_instruction_set()} kernels"
    elif find_instruction_set():
        details += "; no fast kernels: install again with a C compiler, GCC or Clang, for up to twice the speed"
    return f"cpu ({details})"
