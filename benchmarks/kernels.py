"""What the C kernels gain in training, and where a step's time goes.

    python benchmarks/kernels.py [steps] [peak] [profile] [--earlier SOURCE] [--seeds 3]

`steps` needs --earlier, the `src` folder of a release without the kernels. Both releases train on the earlier one's
plan, each in its fastest precision, and are compared in steps a second and in the score at equal steps. That takes
about three minutes a seed on two cores. Run nothing else meanwhile. The exit status is 1 if a target is missed.
ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 imitates a CPU with AVX2 alone.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

from data import public_set
from measuring import SEGWRIGHT, earlier_release, run, verdict, workplace
from training_runs import log_of

import segwright
from segwright.engine.devices import find_device
from segwright.engine.hardware import fastest_precision
from segwright.engine.loop import Loop
from segwright.engine.optimizers import Optimizer
from segwright.kernels import library

STEPS = 200
PLANNED_STEPS = 3000
"""Unlike a time, a number of steps gives every machine the same plan."""
FASTER = {"hippocampus": {"fp32": 2, "bf16": 1.3}, "path-monuseg": {"fp32": 1.6, "bf16": 1}}
"""The targets, by the precision that is fastest without the kernels."""
FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mfma"], "NEON": []}
KERNEL_PARTS = {"winograd": "Winograd's convolutions", "direct": "other convolutions", "pack": "other convolutions"}
KERNEL_PARTS |= {"norm": "norms and activations"}
CPU = find_device("cpu")


def compare_steps(name: str, earlier: Path, seeds: int, work: Path) -> bool:
    """Print both releases' time for a step and their scores, and return whether this one is fast enough."""
    data = public_set(name)
    plan = work / f"{name}.yaml"
    run(*earlier_release(earlier), "plan", data, "-o", plan, "--steps", PLANNED_STEPS, "--device", "cpu")
    releases = {
        "earlier": (earlier_release(earlier), fastest_precision(CPU)),
        "this": (SEGWRIGHT, fastest_precision(CPU, suits_kernels=True)),
    }
    seconds: dict[str, list[float]] = {release: [] for release in releases}
    for seed in range(seeds):
        for release, (command, precision) in releases.items():
            folder = work / f"{name}-{release}-{seed}"
            options = ("--config", plan, "--set", f"precision={precision}", "--steps", STEPS, "--seed", seed)
            run(*command, "train", data, "-o", folder, *options, "--device", "cpu")
            seconds[release].append(median(line["step_seconds"] for line in log_of(folder)))
            scores = json.loads((folder / "validation.json").read_text())["mean"]
            score = next(f"{key} {scores[key]:.4f}" for key in ("dice", "accuracy") if key in scores)
            print(f"{name}, seed {seed}, {release} release: {1000 * seconds[release][-1]:.0f} ms, {score}", flush=True)
    faster = mean(seconds["earlier"]) / mean(seconds["this"])
    wanted = FASTER[name][fastest_precision(CPU)]
    return verdict(f"{faster:.2f} times the steps; target {wanted}", faster >= wanted)


def measure_rate(function: Callable[..., float], *arguments: object) -> float:
    """Return the best of several rates of a function that returns its number of operations."""
    function.restype = ctypes.c_double
    rates = []
    for _ in range(10):
        began = time.perf_counter()
        rates.append(function(*arguments) / (time.perf_counter() - began))
    return max(rates)


def report_peak(work: Path) -> None:
    """Print one core's peak, and the share of it that the matrix products reach."""
    sources = Path(library.__file__).parent
    flags = ["-O3", "-ffp-contract=fast", "-shared", "-fPIC", *FLAGS[library.find_instruction_set()], f"-I{sources}"]
    files = [Path(__file__).with_name("peak.c"), sources / "scratch.c"]
    subprocess.run(["cc", *flags, *files, "-o", work / "peak.so"], check=True)
    loops = ctypes.CDLL(str(work / "peak.so"))
    peak = measure_rate(loops.run_peak, ctypes.c_int64(10**7), ctypes.c_float(0.5))
    print(f"The peak of one core: {peak / 1e9:.0f} GFLOP/s")
    for channels in (32, 64):
        rate = measure_rate(loops.run_products, ctypes.c_int64(500), ctypes.c_int64(channels))
        print(f"  Winograd's matrix products, {channels} channels: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%}")


def report_profile(name: str, work: Path) -> None:
    """Print what a step of the earlier release's plan, or else of the default one, spends its time on."""
    spent: Counter[str] = Counter()
    launch = library.launch

    def timed(function: Callable[..., object], part: str) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            began = time.perf_counter()
            result = function(*arguments)
            spent[part] += time.perf_counter() - began
            return result

        return call

    def launch_in_training(function: str, *arguments: object) -> None:
        part = KERNEL_PARTS.get(function.partition("_")[0])
        (timed(launch, part) if part and not spent["loop"] else launch)(function, *arguments)

    plan = work / f"{name}.yaml"
    settings = {"precision": "fp32"}
    with (
        patch.object(library, "launch", launch_in_training),
        patch.object(Optimizer, "step", timed(Optimizer.step, "the optimizer")),
        patch.object(Loop, "run", timed(Loop.run, "loop")),
    ):
        config = [plan] if plan.exists() else []
        folder = work / f"{name}-profile"
        segwright.train(
            public_set(name),
            folder,
            steps=STEPS,
            fold="all",
            config=config,
            settings=settings,
            device="cpu",
            quiet=True,
        )
    del spent["loop"]
    log = log_of(folder)
    total = STEPS * mean(line["step_seconds"] for line in log)
    spent["sampling and augmentation"] = STEPS * mean(line["train"]["main"]["data_seconds"] for line in log)
    spent["the loss, PyTorch's layers and Python"] = total - spent.total()
    print(f"{name}: {1000 * total / STEPS:.0f} ms a step")
    for part, seconds in spent.most_common():
        print(f"  {seconds / total:4.0%} {part}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("parts", nargs="*", metavar="PART", help="steps, peak, profile")
    options.add_argument("--earlier", type=Path, help="the src folder of a release without the kernels")
    options.add_argument("--seeds", type=int, default=3)
    given = options.parse_args()
    parts = given.parts or ["peak", "profile", *(["steps"] if given.earlier else [])]
    if set(parts) - {"steps", "peak", "profile"} or ("steps" in parts and not given.earlier):
        options.error("The parts are steps, peak and profile, and steps needs --earlier.")
    met = []
    with workplace(None) as work:
        if "steps" in parts:
            met += [compare_steps(name, given.earlier, given.seeds, work) for name in FASTER]
        if "peak" in parts:
            report_peak(work)
        for name in FASTER if "profile" in parts else ():
            report_profile(name, work)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
