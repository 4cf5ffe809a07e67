"""Five stages in eight minutes, with and without a buffer, and what that gives five labelled lungs.

    python benchmarks/pretraining.py [NAME ...] [--seeds 3] [--share 1]

All of it takes about 70 minutes. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import json
import shutil
import sys
from pathlib import Path
from statistics import fmean

from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace

import segwright

STAGES = ("text-pubmedqa", "cxr-lungs", "ct-openkbp", "hippocampus", "path-nuinsseg")
SETTINGS = {
    "rehearsed": [],
    "no-buffer": ["buffer.share=0"],
    "untrained": ["optimizer.lr=0"],
    "replay": ["buffer.loss=replay"],
    "joint": ["joint=true"],
}
LABELLED, PRETRAINING, TUNING = 5, 480, 120


def prepare(work: Path) -> None:
    """A fifth of the X-rays are scored, and neither pre-training nor fine-tuning sees them."""
    for number, image in enumerate(sorted((public_set("cxr-lungs") / "images").iterdir())):
        sides = (
            ["unseen"] if number % 5 == 0 else ["unlabelled", *["few"] * (number % 5 == 1 and number < 5 * LABELLED)]
        )
        for side in sides:
            for kind in ("images", "labels"):
                (work / side / kind).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(public_set("cxr-lungs") / kind / image.name, work / side / kind / image.name)
    stages = [
        {"name": name, "data": str(work / "unlabelled" if name == "cxr-lungs" else public_set(name))} for name in STAGES
    ]
    stages[0] |= {"data": str(public_set(STAGES[0]) / "questions.jsonl"), "field": "context"}
    (work / "config.yaml").write_text(json.dumps({"stages": stages}))


def pretrained(work: Path, name: str, share: float) -> float:
    """The mean rise of the earlier stages' losses, each as a share of what it was."""
    flags = [word for setting in SETTINGS[name] for word in ("--set", setting)]
    if name == "untrained":  # the same network, with no time spent on steps that change nothing
        preset = json.loads((work / "rehearsed" / "pretraining.json").read_text())["plan"]["preset"]
        flags += ["--steps", 1, "--set", f"preset={preset}"]
    else:
        flags += ["--time", f"{PRETRAINING * share}s"]
    ran = run(*SEGWRIGHT, "pretrain", work / "config.yaml", "-o", work / name, *flags)
    after = json.loads((work / name / "stages.json").read_text())["after"]
    last = after[STAGES[-1]]
    rise = fmean(last[stage] / after.get(stage, last)[stage] - 1 for stage in STAGES[:-1])
    print(
        f"{name}: {ran}; rise {rise:.1%};",
        *(f"{s} {after.get(s, last)[s]:.3f} to {last[s]:.3f};" for s in STAGES),
        flush=True,
    )
    return rise


def dice(work: Path, name: str, seeds: int, share: float) -> float:
    each = []
    for seed in range(seeds):
        out, seconds = work / f"{name}-{seed}", (TUNING + PRETRAINING * (name == "scratch-in-all")) * share
        start = [] if name.startswith("scratch") else ["--init", work / name]
        run(
            *SEGWRIGHT,
            "train",
            work / "few",
            "-o",
            out,
            "--fold",
            "all",
            "--time",
            f"{seconds}s",
            "--seed",
            seed,
            *start,
        )
        segwright.predict(out, work / "unseen" / "images", out / "masks", quiet=True)
        each.append(segwright.evaluate(out / "masks", work / "unseen")["mean"]["dice"])
    print(f"{name}: Dice {fmean(each):.4f} from", *(f"{value:.4f}" for value in each), flush=True)
    return fmean(each)


def main() -> None:
    known, options = [*SETTINGS, "scratch", "scratch-in-all"], parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    options.add_argument("--seeds", type=int, default=3, help="for rehearsed and untrained. The others get one")
    options.add_argument("--share", type=float, default=1, help="of the usual budgets")
    given, rises, dices, met = options.parse_args(), {}, {}, []
    with workplace(given.keep) as work:
        prepare(work)
        for name in given.names or known:
            if name in SETTINGS:
                rises[name] = pretrained(work, name, given.share)
            if name != "no-buffer":
                dices[name] = dice(work, name, given.seeds if name in ("rehearsed", "untrained") else 1, given.share)
    if {"rehearsed", "no-buffer"} <= rises.keys():
        met.append(verdict("at most half the rise", rises["rehearsed"] <= rises["no-buffer"] / 2))
    if {"rehearsed", "untrained"} <= dices.keys():
        met.append(verdict("Dice 0.85", dices["rehearsed"] >= 0.85))
        met.append(verdict("0.02 above the untrained", dices["rehearsed"] >= dices["untrained"] + 0.02))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
