"""One timed run through the command line, scored on the cases that it left out."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from measuring import SEGWRIGHT, Ran, run

import segwright
from segwright.data.layouts.datasets import find_dataset
from segwright.networks.unet import unet_cost
from segwright.runs.run_folder import RunFolder

OVERRUN = 1.1
logging.getLogger("segwright").setLevel(logging.ERROR)  # a fold is scored against all labels, on purpose


@dataclass(frozen=True)
class Trained:
    ran: Ran
    scores: dict
    steps: int
    flops: float
    """A second, in the convolutions of a median step, forward and backward."""
    held_out: list[Path]
    """Empty where one case was cut in space."""

    def __str__(self) -> str:
        return f"{self.steps} steps at {self.flops / 1e9:.0f} GFLOP/s, {self.ran}"


def log_of(folder: Path) -> list[dict]:
    return [json.loads(line) for line in RunFolder(folder).log.read_text().splitlines()]


def train_and_score(data: Path, work: Path, seconds: int, seed: int, *, background: bool = False) -> Trained:
    folder = RunFolder(work / "run")
    ran = run(*SEGWRIGHT, "train", data, "-o", folder.root, "--time", f"{seconds}s", "--seed", seed, "--device", "cpu")
    record, log, cases = folder.read_record(), log_of(folder.root), find_dataset(data).cases
    if images := [path for name in record.validation if name in cases for path in cases[name].images]:
        run(*SEGWRIGHT, "predict", folder.root, *images, "-o", work / "masks")
        scores = segwright.evaluate(work / "masks", data, background=background)
    else:
        scores = json.loads(folder.scores.read_text())
    plan, profile = record.plan, record.data
    flops = 3 * plan.batch * unet_cost(plan.network, len(profile.channels), profile.labels.outputs, plan.patch).flops
    return Trained(ran, scores, log[-1]["step"], flops / median(line["step_seconds"] for line in log), images)
