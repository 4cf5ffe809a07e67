"""Dice for the time, through the command line with no settings, on cases left out of training (fold 0).

    python benchmarks/time_to_dice.py [NAME ...] [--shared ../shared] [--keep FOLDER] [--seed 0] [-- TRAIN OPTIONS]

The whole table takes about 22 minutes. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import argparse
import json
import logging
import platform
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import segwright
from segwright.datasets.layout import find_dataset


@dataclass(frozen=True)
class Trial:
    seconds: int
    target: float | None = None
    scored: str | None = None
    """The one class that counts. By default it is the mean of all but the background."""
    baseline_margin: float | None = None
    """Where set, the target is the hand-tuned script's Dice in this run, less this."""


TRIALS = {
    "hippocampus": Trial(60, baseline_margin=0.005),
    "cxr-lungs": Trial(180, 0.91),
    "em-isbi2012": Trial(180, 0.80, scored="0"),  # the membranes have the value 0
    "path-nuinsseg": Trial(180, 0.73),
    "em-vnc-mito": Trial(180),
    "ct-openkbp": Trial(180),
    "mr-brats": Trial(180),
}
OVERRUN = 1.1


def call(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-B", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def held_out_images(data: Path, run: Path) -> list[Path]:
    """Empty where one case was cut in space."""
    cases, names = find_dataset(data).cases, json.loads((run / "run.json").read_text())["validation"]
    return [path for name in names if name in cases for path in cases[name].images]


def dice_of(scores: dict, trial: Trial) -> float:
    return (scores["classes"][trial.scored] if trial.scored else scores["mean"])["dice"]


def hand_tuned(shared: Path, data: Path, images: list[Path], work: Path, trial: Trial, seed: int) -> float:
    (work / "held-out").mkdir()
    for image in images:
        (work / "held-out" / image.name).symlink_to(image.resolve())
    script, masks = shared / "baselines" / "hand_tuned.py", work / "baseline"
    said = call(script, data, work / "held-out", masks, "--seconds", trial.seconds, "--seed", seed)
    dice = dice_of(segwright.evaluate(masks, data), trial)
    print(f"  hand_tuned.py: Dice {dice:.4f} ({said.strip()})")
    return dice


def measure(name: str, shared: Path, work: Path, seed: int, options: list[str]) -> bool:
    trial, data, run = TRIALS[name], shared / "data" / name, work / "run"
    began = time.monotonic()
    call("-m", "segwright", "train", data, "-o", run, "--time", f"{trial.seconds}s", "--seed", seed, *options)
    wall = time.monotonic() - began
    steps = json.loads((run / "log.jsonl").read_text().splitlines()[-1])["step"]
    if images := held_out_images(data, run):
        call("-m", "segwright", "predict", run, *images, "-o", work / "masks")
        scores = segwright.evaluate(work / "masks", data, background=trial.scored == "0")
    else:
        scores = json.loads((run / "validation.json").read_text())
    dice, target = dice_of(scores, trial), trial.target
    print(f"{name}: Dice {dice:.4f} on {len(scores['cases'])} case(s); {steps} steps, {wall:.1f} s")
    print("  " + ", ".join(f"{key} {row['dice']:.3f}" for key, row in scores["classes"].items() if row["cases"]))
    if trial.baseline_margin is not None:
        target = hand_tuned(shared, data, images, work, trial, seed) - trial.baseline_margin
    met = dice >= (target or 0) and wall <= OVERRUN * trial.seconds
    wanted = f"Dice {target:.4f} and " if target else ""
    print(f"  target of {wanted}{OVERRUN * trial.seconds:.0f} s: {'met' if met else 'MISSED'}", flush=True)
    return met


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor()


def main() -> None:
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TRIALS))
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the runs")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(own)
    if unknown := set(arguments.names) - set(TRIALS):
        parser.error(f"no such trial: {', '.join(sorted(unknown))}")
    if arguments.keep and arguments.keep.exists():
        parser.error("--keep needs a new folder: a finished run would not be timed")
    logging.getLogger("segwright").setLevel(logging.ERROR)  # a fold is scored against all labels, on purpose
    print(f"{processor()}, Segwright {segwright.__version__}, seed {arguments.seed}")
    with tempfile.TemporaryDirectory() as scratch:
        root, options = arguments.keep or Path(scratch), sys.argv[len(own) + 2 :]
        met = [measure(n, arguments.shared, root / n, arguments.seed, options) for n in arguments.names or TRIALS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
