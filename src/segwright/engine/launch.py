"""Starting or joining a group of ranks: under torchrun, or by launching the other ranks."""

import atexit
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch import distributed

from segwright.engine.hardware import count_cores
from segwright.engine.ranks import Ranks
from segwright.errors import InputError

_RENDEZVOUS = "SEGWRIGHT_RENDEZVOUS"
_JOIN_TIMEOUT = timedelta(minutes=10)
_PREPARATION_TIMEOUT = timedelta(days=2)


def is_started_as_rank() -> bool:
    """Return whether torchrun or another launcher started this process as one of several ranks."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def select_device(devices: Sequence[torch.device], *, is_given: bool) -> torch.device:
    """Return this rank's device. Under torchrun, a GPU that was not given by number follows the local rank."""
    local = int(os.environ.get("LOCAL_RANK", 0)) if is_started_as_rank() else 0
    if devices[0].type == "mps" and is_started_as_rank():  # ranks cannot exchange its tensors
        return torch.device("cpu")
    if devices[0].type == "cuda" and not is_given and is_started_as_rank():
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if devices[0].type == "cuda" and local >= len(devices):
        raise InputError(f"This machine has more ranks than its {len(devices)} GPU(s). Start one for each.")
    return devices[local % len(devices)]


@contextmanager
def join_process_group(device: torch.device, wanted: int, arguments: Sequence[str]) -> Iterator[Ranks]:
    """Yield this process's `Ranks`. Unless a launcher started it, launch `wanted` - 1 more ranks with `arguments`."""
    if not is_started_as_rank() and wanted == 1:
        yield Ranks()
        return
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if is_started_as_rank():
            environment: Mapping[str, str] = os.environ
            ranks = _join_torchrun(device)
        else:
            stack.callback(_destroy_group)  # runs after the other ranks are killed, so that they report no error
            environment = stack.enter_context(_launch_ranks(wanted, arguments))
            ranks = _init_group(device, environment)
        torch.set_num_threads(max(count_cores() // int(environment.get("LOCAL_WORLD_SIZE", 1)), 1))
        yield ranks


@cache
def _join_torchrun(device: torch.device) -> Ranks:
    """Join the group once for the process, since torchrun's ranks cannot rendezvous twice."""
    if not distributed.is_initialized():
        atexit.register(_destroy_group)
    return _init_group(device, os.environ)


def _init_group(device: torch.device, environment: Mapping[str, str]) -> Ranks:
    rank = int(environment["RANK"])
    world = int(environment["WORLD_SIZE"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, environment.get(_RENDEZVOUS, "env://"), _JOIN_TIMEOUT, world, rank)
    return Ranks(rank, world, distributed.new_group(backend="gloo", timeout=_PREPARATION_TIMEOUT))


def _destroy_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def use_all_cores(ranks: Ranks) -> Iterator[None]:
    """Use all the machine's cores in the block, for work that rank 0 does while the others wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(count_cores() if ranks.world > 1 else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _launch_ranks(world: int, arguments: Sequence[str]) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        shared = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world))
        shared[_RENDEZVOUS] = Path(folder, "meet").as_uri()
        command = [sys.executable, "-m", "segwright", *arguments]
        environments = [os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(1, world)]
        others = [subprocess.Popen(command, env=environment) for environment in environments]
        try:
            yield shared | {"RANK": "0"}
        finally:
            for other in others:  # they write nothing, so nothing is lost
                other.kill()
                other.wait()
