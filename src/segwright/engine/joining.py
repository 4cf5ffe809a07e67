"""Becoming one of several ranks: under torchrun, or by starting the others."""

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

import psutil
import torch
from torch import distributed

from segwright.engine.ranks import Ranks
from segwright.errors import InputError

_MEETING_PLACE = "SEGWRIGHT_RENDEZVOUS"
_TO_MEET, _TO_PREPARE = timedelta(minutes=10), timedelta(days=2)


def is_started_as_rank() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def own_device(devices: Sequence[torch.device], *, is_given: bool) -> torch.device:
    """This process's among those named. Under torchrun, a GPU that was not named by number follows the local rank."""
    local = int(os.environ.get("LOCAL_RANK", 0)) if is_started_as_rank() else 0
    if devices[0].type == "cuda" and not is_given:
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if devices[0].type == "cuda" and local >= len(devices):
        raise InputError(f"This machine has more ranks than its {len(devices)} GPU(s). Start one for each.")
    return devices[local % len(devices)]


@contextmanager
def joined(device: torch.device, wanted: int, arguments: Sequence[str]) -> Iterator[Ranks]:
    """If this is no rank yet and several are `wanted`, it is the first, and starts the others with `arguments`."""
    if not is_started_as_rank() and wanted == 1:
        yield Ranks()
        return
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if is_started_as_rank():
            place: Mapping[str, str] = os.environ
            ranks = _as_started(device)
        else:
            stack.callback(_leave)  # after the others are ended, so that they do not report it
            place = stack.enter_context(_started(wanted, arguments))
            ranks = _meet(device, place)
        torch.set_num_threads(max(_cores() // int(place.get("LOCAL_WORLD_SIZE", 1)), 1))
        yield ranks


@cache
def _as_started(device: torch.device) -> Ranks:
    """Once for the process: torchrun's ranks cannot meet a second time."""
    if not distributed.is_initialized():
        atexit.register(_leave)
    return _meet(device, os.environ)


def _meet(device: torch.device, place: Mapping[str, str]) -> Ranks:
    rank, world = int(place["RANK"]), int(place["WORLD_SIZE"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, place.get(_MEETING_PLACE, "env://"), _TO_MEET, world, rank)
    return Ranks(rank, world, distributed.new_group(backend="gloo", timeout=_TO_PREPARE))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def all_cores(ranks: Ranks) -> Iterator[None]:
    """For what the first rank does while the others wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(_cores() if ranks.world > 1 else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return allowed if allowed <= 2 else min(allowed, psutil.cpu_count(logical=False) or allowed)


@contextmanager
def _started(world: int, arguments: Sequence[str]) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        shared = {
            "WORLD_SIZE": str(world),
            "LOCAL_WORLD_SIZE": str(world),
            _MEETING_PLACE: Path(folder, "meet").as_uri(),
        }
        others = [
            subprocess.Popen(
                [sys.executable, "-m", "segwright", *arguments],
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            )
            for rank in range(1, world)
        ]
        try:
            yield shared | {"RANK": "0"}
        finally:
            for other in others:  # they write nothing, so nothing is lost
                other.kill()
                other.wait()
