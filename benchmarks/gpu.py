"""The tests and benchmarks of a GPU. Each command takes under ten minutes on an H100.

    python benchmarks/gpu.py tests
    python benchmarks/gpu.py dice NAME [--seconds 30 60 300]    with no settings, on held-out patients
    python benchmarks/gpu.py network [--compile]                patches a second on nnU-Net's 3D network
    python benchmarks/gpu.py ct                                 a CT of 100 classes, from file to file

Without a network, put `benchmarks/with-kit` in place of `python`. `--device cpu --small` tries a command without a GPU.
The exit status is 1 if a target is missed.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import nibabel as nib
import numpy as np
import plain_loop
import torch
from data import public_set
from held_out import divide, score
from measuring import SEGWRIGHT, run, verdict, workplace
from scipy.ndimage import zoom

import segwright
from segwright.networks.unet_rules import isotropic_stages
from segwright.reports.history import read_history
from segwright.storage.checkpoint import Checkpoint

TRAINED_CLASSES = 14
PREDICTED_CLASSES = 100
EXTENT_MM = (384, 384, 450)
FASTER = 2
BUSY = 0.9


@contextmanager
def sample_gpu(device: str) -> Iterator[list[float]]:
    """Yield a list that, after the block, holds the fraction of each tenth of a second in which the GPU was busy."""
    samples: list[float] = []
    if device == "cpu":
        yield samples
        return
    with tempfile.TemporaryFile("w+") as file:
        query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
        with subprocess.Popen(["nvidia-smi", *query], stdout=file) as process:
            try:
                yield samples
            finally:
                process.terminate()
        file.seek(0)
        samples += [int(word) / 100 for word in file.read().split()]


def run_tests(given: argparse.Namespace, work: Path) -> bool:
    marker = "stand_in" if given.device == "cpu" else "gpu"
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "-m", marker, "tests/devices"]
    return not subprocess.run(command, cwd=Path(__file__).parents[1]).returncode


def measure_dice(given: argparse.Namespace, work: Path) -> bool:
    divide(given.name, work)
    scores = []
    for seconds in given.seconds:
        model = work / f"run-{seconds}"
        flags = ("--fold", "all", "--time", f"{seconds}s", "--device", given.device)
        with sample_gpu(given.device) as busy:
            ran = run(*SEGWRIGHT, "train", work / "known", "-o", model, *flags)
        segwright.predict(model, work / "unseen/images", work / f"masks-{seconds}", device=given.device, quiet=True)
        scores.append(score(given.name, work / f"masks-{seconds}", work / "unseen"))
        log = read_history(model / "log.jsonl")
        plan = next(line for line in ran.said.splitlines() if line.startswith("Plan:"))
        print(f"{given.name}, {seconds} s: Dice {scores[-1]:.4f}, after {log[-1]['step']} steps. {plan}")
        span = f"{log[0]['elapsed_seconds']:.1f} to {log[-1]['elapsed_seconds']:.1f} s of {ran.seconds:.1f}"
        print(f"  It trained from {span}. The GPU was busy for {fmean(busy or [0]):.0%} of the command.")
    return verdict("still rising", scores == sorted(scores))


def write_ct(path: Path, shape: tuple[int, ...], kind: str = "images") -> None:
    """Write the public abdominal CT, or its labels in fewer classes, on a finer grid over a whole trunk."""
    scan = nib.load(next(public_set("abdomen-totalseg").glob(f"{kind}/*")))
    voxels = np.asarray(scan.dataobj).astype(np.int16)
    if kind == "labels":
        voxels = np.where(voxels, 1 + voxels % (TRAINED_CLASSES - 1), 0).astype(np.uint8)
    voxels = zoom(voxels, np.divide(shape, scan.shape), order=int(kind == "images"))
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.diag([*np.divide(EXTENT_MM, shape), 1])), path)


class Stopwatch:
    """Times the steps after a warm-up, with the GPU's load, and then profiles a few."""

    def __init__(self, device: str, steps: int) -> None:
        self.device = device
        self.steps = steps
        self.patches_a_second = 0.0
        self.busy: list[float] = []

    def __iter__(self) -> Iterator[None]:
        """Advance this after each step."""
        yield from [None] * (self.steps // 4)
        with sample_gpu(self.device) as self.busy:
            began = self._wait()
            yield from [None] * self.steps
            self.patches_a_second = 2 * self.steps / (self._wait() - began)
        with torch.profiler.profile() as profile:
            yield
            self._wait()
        key = "self_cpu_time_total" if self.device == "cpu" else "self_device_time_total"
        operators = [event for event in profile.key_averages() if event.key.startswith(("aten::", "triton"))]
        for event in sorted(operators, key=lambda event: -getattr(event, key))[:8]:
            print(f"    {getattr(event, key) / 1000:6.1f} ms  {event.key[:70]}")

    def _wait(self) -> float:
        torch.ones((), device=self.device).item()
        return time.perf_counter()

    def __str__(self) -> str:
        return f"{self.patches_a_second:.1f} patches a second, the GPU busy for {fmean(self.busy[1:] or [0]):.0%}"


class Ticker(segwright.Plugin):
    def __init__(self, ticks: Iterator[None]) -> None:
        super().__init__()
        self._ticks = ticks

    def after_step(self, loop: object, report: object) -> None:
        if next(self._ticks, True):
            raise InterruptedError  # the model is not worth scoring


def measure_network(given: argparse.Namespace, work: Path) -> bool:
    side, steps = (64, 2) if given.small else (128, 80)
    for kind in ("images", "labels"):
        write_ct(work / "data" / kind / "ct.nii", (2 * side, 2 * side, 300 * side // 128), kind)
    ours = Stopwatch(given.device, steps)
    stages = isotropic_stages(plain_loop.WIDTHS, 3)
    settings = {"preset": "nnunet", "patch": side, "batch": 2, "compile": given.compile, "tensorboard.enabled": False}
    settings |= {f"network.{key}": value for key, value in stages.items()} | {"validation.times": 1}
    settings |= {"network.encoder_blocks": [2] * 6, "network.decoder_blocks": [2] * 5, "validation.batches": 1}
    ticker = Ticker(iter(ours))
    try:
        options = {"steps": 10**5, "fold": "all", "settings": settings, "plugins": [ticker], "quiet": True}
        segwright.train(work / "data", work / "run", device=given.device, **options)
    except InterruptedError:
        print(f"Segwright, with nnU-Net's augmentation: {ours}")
    plain = Stopwatch(given.device, steps)
    step: Callable[[], None] = plain_loop.make_step(TRAINED_CLASSES, side, torch.device(given.device), compiles=False)
    for _ in plain:
        step()
    print(f"The plain loop, with none: {plain}")
    faster = ours.patches_a_second / plain.patches_a_second
    is_faster = verdict(f"{faster:.2f} times as fast; target {FASTER}", faster >= FASTER)
    return verdict(f"over {BUSY:.0%} busy", fmean(ours.busy[1:] or [0]) > BUSY) and is_faster


def write_model(path: Path, side: int) -> None:
    """Write nnU-Net's network, with random weights, as an export of an nnU-Net model."""
    torch.manual_seed(0)
    weights = plain_loop.Network(PREDICTED_CLASSES + 1).state_dict()
    network = isotropic_stages(plain_loop.WIDTHS, 3) | {"encoder_blocks": [2] * 6, "decoder_blocks": [2] * 5}
    configuration = {
        "reader": "NibabelIO",
        "transpose": [0, 1, 2],
        "spacing": [plain_loop.SPACING] * 3,
        "patch": [side] * 3,
        "normalisation": [{"clip": plain_loop.CLIP, "mean": plain_loop.MEAN, "std": plain_loop.STD}],
        "resamplers": {},
        "network": network | {"skips": "concatenate", "norm": "instance", "leak": 0.01, "bias": True},
        "previous_stage": None,
    }
    values = list(range(PREDICTED_CLASSES + 1))
    record = {
        "task": "semantic",
        "members": 1,
        "nnunet": {"configuration": configuration, "mirror_axes": [0, 1, 2], "postprocessing": []},
        "labels": {"values": values, "structures": [{"name": f"class{n}", "values": [n]} for n in values[1:]]},
    }
    Checkpoint(record, {f"model/{name}": tensor for name, tensor in weights.items()}).write(path)


def measure_ct(given: argparse.Namespace, work: Path) -> bool:
    side = 64 if given.small else 128
    model = work / "model.safetensors"
    image = work / "ct.nii.gz"
    write_model(model, side)
    write_ct(image, (512, 512, 300))
    if given.small:
        nib.save(nib.load(image).slicer[192:320, 192:320, 100:164], image)
    plain_mask = work / "plain.nii.gz"
    commands = {
        "Segwright": (*SEGWRIGHT, "predict", model, image, "-o", work / "masks", "--device", given.device),
        "The plain loop": (sys.executable, plain_loop.__file__, model, image, plain_mask, given.device, side),
    }
    seconds = []
    for who, command in commands.items():
        with sample_gpu(given.device) as busy:
            ran = run(*command)
        working = [sample for sample in busy if sample] or [0]
        print(f"{who}: {ran}. The GPU worked for {len(working) / 10:.1f} s, busy for {fmean(working):.0%} of them.")
        seconds.append(ran.seconds)
    ours, plain = (np.asarray(nib.load(work / name).dataobj) for name in ("masks/ct.nii.gz", "plain.nii.gz"))
    print(f"{(ours == plain).mean():.1%} of the voxels agree. The weights are random, and the resampling differs.")
    faster = seconds[1] / seconds[0]
    return verdict(f"{faster:.2f} times as fast; target {FASTER}", faster >= FASTER)


COMMANDS = {"tests": run_tests, "dice": measure_dice, "network": measure_network, "ct": measure_ct}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("command", choices=COMMANDS)
    options.add_argument("name", nargs="?", default="hippocampus")
    options.add_argument("--seconds", nargs="+", type=int, default=[30, 60, 300])
    options.add_argument("--compile", action="store_true", help="as a run of over 15 minutes does")
    options.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options.add_argument("--small", action="store_true")
    options.add_argument("--keep", type=Path, help="a new folder in which to keep the results")
    given = options.parse_args()
    logging.getLogger("segwright").setLevel(logging.ERROR)
    with workplace(given.keep, given.device) as work:
        sys.exit(not COMMANDS[given.command](given, work))


if __name__ == "__main__":
    main()
