"""Dice against minutes on the hippocampus set's fold 0: Segwright, the hand-tuned script, MONAI and nnU-Net.

    python benchmarks/training.py [--seconds 20 60 300] [--seed 0] [--plot docs/explanation/dice-for-the-time.png]

It takes about half an hour. Run nothing else meanwhile. The exit status is 1 if a target is missed. On a CPU with
bfloat16, ONEDNN_MAX_CPU_ISA=AVX2 imitates one without for Segwright; the hand-tuned script does not read it.
"""

import sys
from pathlib import Path

from data import data_folder, public_set
from measuring import parser, run, verdict, workplace
from nnunet_runs import train_nnunet
from training_runs import OVERRUN, train_and_score

import segwright
from segwright.engine.devices import find_device
from segwright.engine.hardware import fastest_precision
from segwright.engine.probe import measure_convolution_flops

MARGINS = {60: -0.005, 300: 0.005}
"""By budget: the target, over the hand-tuned script's Dice."""


def linked(images: list[Path], folder: Path, suffix: str = "") -> Path:
    folder.mkdir(parents=True)
    for image in images:
        (folder / image.name.replace(".nii", f"{suffix}.nii")).symlink_to(image.resolve())
    return folder


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    whole, top = figure.subplots(1, 2)
    best = max(dice for curve in curves.values() for dice in curve.values())
    for axes, title, limits in ((whole, "All", (0, 1)), (top, "The top, enlarged", (best - 0.06, best + 0.005))):
        for (name, curve), marker in zip(curves.items(), "os^D", strict=True):
            axes.plot([seconds / 60 for seconds in curve], list(curve.values()), marker=marker, label=name)
        axes.set(title=title, xlabel="Minutes", ylabel="Dice on unseen cases", ylim=limits, xlim=(0, None))
        axes.grid(alpha=0.3)
    whole.legend(loc="lower center")
    figure.savefig(path, dpi=110)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seconds", type=int, nargs="+", default=[20, 60, 300])
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--plot", type=Path)
    options.add_argument(
        "--baseline",
        type=Path,
        default=data_folder().parent / "baselines" / "hand_tuned.py",
        help="the script that trains the hand-tuned U-Net and MONAI's",
    )
    given, cpu = options.parse_args(), find_device("cpu")
    data = public_set("hippocampus")
    baselines = [("Hand-tuned script", sys.executable, "tuned"), ("MONAI", given.peers / "bin" / "python", "monai")]
    if not given.baseline.exists():
        print(f"{given.baseline} does not exist, so only Segwright and nnU-Net are measured.")
        baselines = []
    curves: dict[str, dict[int, float]] = {"Segwright": {}, "Hand-tuned script": {}, "MONAI": {}, "nnU-Net": {}}
    met = []

    def note(name: str, seconds: int, masks: Path, remark: object) -> None:
        curves[name][seconds] = segwright.evaluate(masks, data)["mean"]["dice"]
        print(f"{name}, {seconds} s: Dice {curves[name][seconds]:.4f}; {remark}", flush=True)

    with workplace(given.keep) as root:
        for seconds in sorted(given.seconds):
            work = root / str(seconds)
            ours = train_and_score(data, work, seconds, given.seed)
            rate = max(measure_convolution_flops.__wrapped__(cpu, fastest_precision(cpu)) for _ in range(3))
            note(
                "Segwright",
                seconds,
                work / "masks",
                f"{ours}; {ours.flops / rate:.0%} of one convolution's {rate / 1e9:.0f}",
            )
            images = linked(ours.held_out, work / "held-out")
            for name, python, recipe in baselines:
                ran = run(
                    python,
                    "-B",
                    given.baseline,
                    data,
                    images,
                    work / recipe,
                    "--seconds",
                    seconds,
                    "--seed",
                    given.seed,
                    "--recipe",
                    recipe,
                )
                note(name, seconds, work / recipe, f"{ran.said.splitlines()[-1]}; {ran}")
            if baselines and seconds in MARGINS:
                target = curves["Hand-tuned script"][seconds] + MARGINS[seconds]
                in_time = ours.ran.seconds <= OVERRUN * seconds
                met.append(
                    verdict(
                        f"Dice {target:.4f} and {OVERRUN * seconds:.0f} s",
                        curves["Segwright"][seconds] >= target and in_time,
                    )
                )

        # Its planning alone outlasts the shorter budgets. Mirroring would take it minutes more, and is left out.
        ran, made = train_nnunet(given.peers, data, root / "nnunet", "--seconds", seconds)
        images, masks = linked(ours.held_out, root / "nnunet" / "held-out", "_0000"), root / "nnunet" / "masks"
        command = given.peers / "bin" / "nnUNetv2_predict_from_modelfolder"
        run(
            command,
            "-m",
            made["model"],
            "-i",
            images,
            "-o",
            masks,
            "-f",
            0,
            "-device",
            "cpu",
            "-npp",
            1,
            "-nps",
            1,
            "--disable_tta",
        )
        note("nnU-Net", seconds, masks, f"{made['steps']} steps, {ran}")
    if given.plot:
        plot(curves, given.plot)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
