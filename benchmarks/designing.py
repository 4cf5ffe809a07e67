"""Search and growth on the hippocampus set's fold 0, and their controls at equal time.

    python benchmarks/designing.py [search] [dendrites] [search-controls] [dendrite-controls] [--seconds 180]

All of it takes about an hour. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import sys
from pathlib import Path
from statistics import fmean

from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace
from training_runs import log_of

import segwright
from segwright.runs.run_folder import RunFolder

TARGETS = {"search": 0.86, "dendrites": 0.88}
MINUTES = 10


def measure(data: Path, work: Path, seconds: float, seed: int, *flags: object) -> tuple[float, int]:
    """The Dice of all held-out cases, unmirrored, and the model's parameters."""
    ran = run(*SEGWRIGHT, "train", data, "-o", work, "--time", f"{seconds}s", "--seed", seed, *flags)
    images = [data / "imagesTr" / f"{case}.nii.gz" for case in RunFolder(work).read_record().validation]
    segwright.predict(work, images, work / "masks", tta="none", quiet=True)
    dice, last = segwright.evaluate(work / "masks", data)["mean"]["dice"], log_of(work)[-1]
    size = sum(parameter.numel() for parameter in segwright.load(work).ensemble.load_plain(0).parameters())
    step = f"{last['step']} steps, the last of {1000 * last['step_seconds']:.0f} ms"
    print(f"{work.name}: Dice {dice:.4f}; {size:,} parameters; {step}; {ran}", flush=True)
    return dice, size


def dendrite_controls(data: Path, root: Path, seconds: float, seeds: int) -> None:
    """All three have the grown run's grid, patch and batch. The plain one is widened to its final size."""
    found: dict[str, list[float]] = {"grown": [], "restarts": [], "plain": []}
    for seed in range(seeds):
        dice, size = measure(data, root / f"grown-{seed}", seconds, seed, "--with", "dendrites")
        plan = RunFolder(root / f"grown-{seed}").read_record().plan
        same = [f"--set={key}={list(getattr(plan, key))}" for key in ("patch", "target_spacing")]
        same.append(f"--set=batch={plan.batch}")
        restarts = [
            "--with=dendrites",
            "--set=dendrites.grow=false",
            f"--set=network.widths={list(plan.network.widths)}",
        ]
        again, plain_size = measure(data, root / f"restarts-{seed}", seconds, seed, *same, *restarts)
        widths = [4 * round(width * (size / plain_size) ** 0.5 / 4) for width in plan.network.widths]
        plain, _ = measure(data, root / f"plain-{seed}", seconds, seed, *same, f"--set=network.widths={widths}")
        for each, value in zip(found.values(), (dice, again, plain), strict=True):
            each.append(value)
    print(*(f"{name}: mean Dice {fmean(each):.4f};" for name, each in found.items()))


def main() -> None:
    known, options = [*TARGETS, "search-controls", "dendrite-controls"], parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    options.add_argument("--seconds", type=int, default=180, help="for each control")
    options.add_argument("--seeds", type=int, default=3, help="for the dendrites' controls")
    given, met = options.parse_args(), []
    data = public_set("hippocampus")
    with workplace(given.keep) as root:
        for name in given.names or known:
            if name in TARGETS:
                dice, _ = measure(data, root / name, 60 * MINUTES, 0, "--with", name)
                met.append(verdict(f"Dice {TARGETS[name]}", dice >= TARGETS[name]))
            elif name == "search-controls":
                measure(data, root / "searched", given.seconds, 0, "--with=search")
                measure(data, root / "random", given.seconds, 0, "--with=search", "--set=search.share=0")
                for weight in (0.3, 2):
                    thrifty = f"--set=search.cost_weight={weight}"
                    measure(data, root / f"cost-{weight}", given.seconds, 0, "--with=search", thrifty)
            else:
                dendrite_controls(data, root, given.seconds, given.seeds)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
