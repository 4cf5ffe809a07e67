"""Dice in three minutes on six kinds of data, with no settings, on cases left out of training (fold 0).

    python benchmarks/data_sets.py [NAME ...] [--seed 0]

It takes about 19 minutes. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import sys
from pathlib import Path

from data import public_set
from measuring import parser, verdict, workplace
from training_runs import OVERRUN, train_and_score

SECONDS = 180
TARGETS = {
    "cxr-lungs": 0.91,
    "em-isbi2012": 0.80,
    "path-nuinsseg": 0.73,
    "em-vnc-mito": 0,
    "ct-openkbp": 0,
    "mr-brats": 0,
}
SCORED = {"em-isbi2012": "0"}  # the membranes have the value 0


def measure(data: Path, work: Path, seed: int) -> bool:
    scored, target = SCORED.get(data.name), TARGETS[data.name]
    trained = train_and_score(data, work, SECONDS, seed, background=scored == "0")
    classes = trained.scores["classes"]
    dice = (classes[scored] if scored else trained.scores["mean"])["dice"]
    print(f"{data.name}: Dice {dice:.4f} on {len(trained.scores['cases'])} case(s); {trained}")
    print("  " + ", ".join(f"{name} {row['dice']:.3f}" for name, row in classes.items() if row["cases"]))
    wanted = f"Dice {target} and " * bool(target) + f"{OVERRUN * SECONDS:.0f} s"
    return verdict(wanted, dice >= target and trained.ran.seconds <= OVERRUN * SECONDS)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TARGETS))
    options.add_argument("--seed", type=int, default=0)
    given = options.parse_args()
    with workplace(given.keep) as root:
        met = [measure(public_set(name), root / name, given.seed) for name in given.names or TARGETS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
