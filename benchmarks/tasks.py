"""Counting, detection and classification with no settings, on fold 0's held-out cases.

    python benchmarks/tasks.py [NAME ...] [--share 1] [-- TRAIN FLAGS]

It takes about 25 minutes. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import json
import sys
from pathlib import Path

from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace

import segwright

RUNS = {
    "count": ("cells-mbm", 300, []),
    "count-separate": ("cells-mbm", 300, ["--set", "count.optimizers=separate"]),
    "detect": ("blood-bccd", 600, []),
    "classify": ("cxr-lungs", 180, ["--set", "target=view"]),
}


def measure(name: str, work: Path, share: float, flags: list[str]) -> bool:
    """The scores are those of `predict` and `evaluate`, so that no held-out case is left out for want of time."""
    data, seconds, own = public_set(RUNS[name][0]), *RUNS[name][1:]
    ran = run(*SEGWRIGHT, "train", data, "-o", work / "run", "--time", f"{seconds * share}s", *own, *flags)
    held_out = json.loads((work / "run" / "run.json").read_text())["validation"]
    images = [path for path in (data / "images").iterdir() if path.stem in held_out]
    scores = segwright.evaluate(*segwright.predict(work / "run", images, work / "out", quiet=True), data)
    figures = scores["mean"] | {name: row["ap50"] for name, row in scores["classes"].items() if "ap50" in row}
    low, high = scores["intervals"][scores["headline"]]
    print(
        f"{name}: {ran}; {len(images)} cases; interval {low:.3f} to {high:.3f};",
        *(f"{k} {v:.4f}" for k, v in figures.items()),
    )
    if name == "detect":
        return verdict("mAP50 0.85", figures["map50"] >= 0.85)
    if name == "classify":
        return verdict(f"the interval lies above the commonest's {scores['commonest']:.3f}", low > scores["commonest"])
    return name != "count" or verdict("a mean absolute error of at most 9", figures["mae"] <= 9)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    options.add_argument("--share", type=float, default=1, help="of the usual budgets")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given, flags = options.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    with workplace(given.keep) as root:
        met = [measure(name, root / name, given.share, flags) for name in given.names or RUNS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
