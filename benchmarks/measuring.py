"""What the benchmarks share: running a command under a clock and a memory cap, and naming the machine."""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

import segwright
from segwright.engine.devices import describe_device, find_device
from segwright.engine.hardware import fastest_precision

SEGWRIGHT = (sys.executable, "-m", "segwright")


@dataclass(frozen=True)
class Ran:
    seconds: float
    peak_bytes: int
    """Resident, over all its processes together, sampled every 50 ms."""
    said: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_bytes / 1e9:.2f} GB"


def earlier_release(source: Path) -> tuple[str, ...]:
    """Return the command that runs another release from its `src` folder, with this one's packages."""
    return ("env", f"PYTHONPATH={source.resolve()}", *SEGWRIGHT)


def run(*command: object) -> Ran:
    """Ends the benchmark if the command fails, or comes near to taking the machine down."""
    cap, peak, began = 0.75 * psutil.virtual_memory().available, 0, time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT)
        family, looks = [process], 0
        while process.poll() is None:
            with suppress(psutil.Error):
                if looks % 10 == 0:  # listing the processes costs far more than asking one
                    family = [process, *process.children(recursive=True)]
                looks += 1
                peak = max(peak, sum(map(_resident, family)), _recorded_peak(process))
                if peak > cap:
                    for member in reversed(family):
                        member.kill()
            time.sleep(0.05)
        seconds = time.monotonic() - began
        output.seek(0)
        said = output.read()
    if process.returncode:
        sys.exit(f"{command[0]} ended with status {process.returncode} at {peak / 1e9:.1f} GB:\n{said[-3000:]}")
    return Ran(seconds, peak, said)


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _recorded_peak(process: psutil.Process) -> int:
    """Linux keeps one for each process, which no sampling can miss."""
    with suppress(OSError, TypeError):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    return 0


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("--keep", type=Path, help="a new folder in which to keep the results")
    made.add_argument("--peers", type=Path, default=Path(__file__).parents[1] / ".peers", help="their environment")
    return made


@contextmanager
def workplace(keep: Path | None, device: str = "cpu") -> Iterator[Path]:
    """Also prints what is measured on."""
    if keep and keep.exists():
        sys.exit("--keep needs a new folder: a finished run would not be timed")
    info, found = Path("/proc/cpuinfo"), find_device(device)
    named = re.search(
        r"cpu family\s*: (\d+)\s+model\s*: (\d+)\s+model name\s*: (.*)", info.read_text() if info.exists() else ""
    )
    processor = f"{named[3]} (family {named[1]}, model {named[2]})" if named else platform.processor()
    print(f"{processor}; {describe_device(found)}, {fastest_precision(found)}; ", end="")
    print(f"torch {torch.__version__}; Segwright {segwright.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (root := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield root.resolve()


def verdict(what: str, met: bool) -> bool:
    print(f"  {what}: {'met' if met else 'MISSED'}", flush=True)
    return met
