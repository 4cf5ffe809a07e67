"""Accuracy with no settings on every public segmentation set, on patients that training never saw.

    python benchmarks/accuracy.py RESULTS [NAME ...] [--minutes 1 3 10] [--folds 0] [--before SRC] [--script FILE]

Each run adds a line to RESULTS/scores.jsonl, and the same command goes on where it stopped. `--before` is the `src`
folder of an earlier release, and `--script` the baseline `pretrained_2d.py`: both run beside Segwright. All sets at
one, three and ten minutes take about four hours for each of them. Run nothing else meanwhile. The exit status is 1 if
a ten-minute target is missed, or if a peer is better by more than the noise of seeds.
"""

import argparse
import json
import logging
import shutil
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean

from held_out import SETS, divide, score
from measuring import SEGWRIGHT, Ran, earlier_release, run, verdict, workplace

NOISE = 0.01
SCRIPT_FLAGS = {"mr-acdc": ("--side", 160), "us-busi": ("--side", 160), "endo-kvasir": (), "cxr-lungs": ()}
"""The sets that the script is made for, with its hand-set picture size."""


def train_and_predict(command: tuple[str, ...], name: str, data: Path, work: Path, minutes: float) -> Ran:
    flags = ("--fold", "all", "--time", f"{60 * minutes:.0f}s", "--task", SETS[name].task, "--device", "cpu")
    ran = run(*command, "train", data / "known", "-o", work / "run", *flags)
    run(*command, "predict", work / "run", data / "unseen/images", "-o", work / "masks", "--device", "cpu")
    return ran


def run_script(script: Path, name: str, data: Path, work: Path, minutes: float) -> Ran:
    folders = (data / "known", data / "unseen/images", work / "masks")
    return run(sys.executable, script, *folders, "--seconds", 60 * minutes, *SCRIPT_FLAGS[name])


def measure(given: argparse.Namespace, who: str, name: str, minutes: float, fold: int, scratch: Path) -> dict:
    data = scratch / f"{name}-{fold}"
    if not data.exists():
        divide(name, data, fold)
    work = (given.results if given.keep else scratch) / f"{name}-{fold}-{who}-{minutes:g}"
    shutil.rmtree(work, ignore_errors=True)  # an interrupted run would resume, and get more time
    if who == "script":
        ran = run_script(given.script, name, data, work, minutes)
    else:
        command = earlier_release(given.before) if who == "before" else SEGWRIGHT
        ran = train_and_predict(command, name, data, work, minutes)
    return {"score": score(name, work / "masks", data / "unseen"), "seconds": ran.seconds, "bytes": ran.peak_bytes}


def report(rows: list[dict], names: list[str]) -> bool:
    """Print each set's mean over the folds, and return whether it meets its target and keeps up with its peers."""
    scores = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row["name"] in names:
            scores[row["name"], row["minutes"]][row["who"]][row["fold"]] = row["score"]
    is_met = True
    for (name, minutes), by_who in sorted(scores.items()):
        folds = set.intersection(*map(set, by_who.values()))
        if not folds or "segwright" not in by_who:
            continue
        means = {who: fmean(by_fold[fold] for fold in folds) for who, by_fold in by_who.items()}
        figures = ", ".join(f"{who} {mean:.3f}" for who, mean in means.items())
        print(f"{name}, {SETS[name].score}, {minutes:g} min, {len(folds)} fold(s): {figures}")
        if len(means) > 1:
            is_met &= verdict("no peer is better", means["segwright"] > max(means.values()) - NOISE)
        if minutes == 10 and SETS[name].target:
            is_met &= verdict(f"the target {SETS[name].target}", means["segwright"] >= SETS[name].target)
    return is_met


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("results", type=Path)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SETS))
    options.add_argument("--minutes", nargs="+", type=float, default=[1, 3, 10])
    options.add_argument("--folds", nargs="+", type=int, default=[0], help="every set has 0, 1 and 2")
    options.add_argument("--before", type=Path)
    options.add_argument("--script", type=Path)
    options.add_argument("--keep", action="store_true", help="keep the runs and masks in RESULTS")
    given = options.parse_args()
    names = given.names or list(SETS)
    if set(names) - SETS.keys():
        options.error(f"choose among {', '.join(SETS)}")
    logging.getLogger("segwright").setLevel(logging.ERROR)
    given.results.mkdir(parents=True, exist_ok=True)
    table = given.results / "scores.jsonl"
    table.touch()
    rows = list(map(json.loads, table.read_text().splitlines()))
    runners = ["segwright", *(who for who in ("before", "script") if getattr(given, who))]
    with workplace(None) as scratch:
        for minutes, name, fold, who in product(given.minutes, names, given.folds, runners):
            key = {"name": name, "minutes": minutes, "fold": fold, "who": who}
            if any(key.items() <= row.items() for row in rows) or (who == "script" and name not in SCRIPT_FLAGS):
                continue
            rows.append(key | measure(given, who, name, minutes, fold, scratch))
            print(json.dumps(rows[-1]), flush=True)
            with table.open("a") as file:
                file.write(json.dumps(rows[-1]) + "\n")
    sys.exit(not report(rows, names))


if __name__ == "__main__":
    main()
