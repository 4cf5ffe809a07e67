"""Kills a real run at 50 random moments, resumes it each time, and compares the result with an unbroken run's bits.

A fifth of the kills wait until a checkpoint is being written. A run that finishes in between is compared, and the
remaining kills go to a new one.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from data import public_set

from segwright.inference.checkpoints import checkpoint_path, read_latest
from segwright.storage.checkpoint import read_checkpoint


def start(data: Path, run: Path, steps: int) -> subprocess.Popen:
    command = [sys.executable, "-m", "segwright", "train", data, "-o", run, "--steps", str(steps)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen) -> None:
    said = process.communicate()[1]
    if process.returncode:
        sys.exit(f"The run failed:\n{said}")


def is_same(run: Path, whole: Path) -> bool:
    ours, theirs = (read_checkpoint(checkpoint_path(folder, "final")).tensors for folder in (run, whole))
    scores = {(folder / "validation.json").read_text(encoding="utf-8") for folder in (run, whole)}
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours) and len(scores) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="by default, the public chest X-rays")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    data = given.data or public_set("cxr-lungs")
    rng, results, kills, in_saves = random.Random(given.seed), [], 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        began, whole = time.monotonic(), Path(scratch, "whole")
        finish(start(data, whole, given.steps))
        seconds = time.monotonic() - began
        while kills < given.kills:
            run = Path(scratch, f"run{len(results)}")
            while (process := start(data, run, given.steps)) and kills < given.kills:
                until, aims = time.monotonic() + rng.uniform(0.1, 0.5) * seconds, kills % 5 == 4
                while process.poll() is None and (aims or time.monotonic() < until):
                    if aims and any(run.glob(f"checkpoints/.{process.pid}.*")):
                        break
                    time.sleep(0.002)
                if process.poll() is not None:
                    break
                process.kill()
                process.communicate()
                kills, in_saves = kills + 1, in_saves + any(run.glob(f"checkpoints/.{process.pid}.*"))
                latest = read_latest(run)
                print(f"Kill {kills}: the checkpoint is at step {latest.record['step'] if latest else 0}.", flush=True)
            finish(process)
            results.append(is_same(run, whole))
    print(f"{kills} kills, {in_saves} in a save. {sum(results)} of {len(results)} runs equal the unbroken one.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
