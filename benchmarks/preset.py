"""Patches a second with nnU-Net's own network, batch and augmentation: with --set preset=nnunet, and in nnU-Net.

    python benchmarks/preset.py [--device cuda] [--data FOLDER] [--seconds 60]

The data is NIfTI with a dataset.json that names the classes. On a GPU the target is twice nnU-Net's rate, and the exit
status is 1 if it is missed. Run nothing else meanwhile.
"""

import sys
from pathlib import Path

from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace
from nnunet_runs import train_nnunet
from training_runs import log_of

from segwright.runs.run_folder import RunFolder


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options.add_argument("--data", type=Path, help="by default, the hippocampus set")
    options.add_argument("--seconds", type=int, default=60, help="of training, about, for each")
    given = options.parse_args()
    data, on_gpu = given.data or public_set("hippocampus"), given.device == "cuda"
    with workplace(given.keep, given.device) as root:
        timing = ("--seconds", given.seconds, "--from-first-step", "--device", given.device)
        theirs, made = train_nnunet(given.peers, data, root / "nnunet", *timing)
        # nnU-Net compiles on a GPU, and so would a run of ours that is as long as its own.
        settings = ("--set", "preset=nnunet", "--set", f"compile={on_gpu}", "--device", given.device)
        ours = run(*SEGWRIGHT, "train", data, "-o", root / "run", "--steps", 2 * made["steps"], *settings)
        log, batch = log_of(root / "run"), RunFolder(root / "run").read_record().plan.batch
    steady = [line["step_seconds"] for line in log[len(log) // 2 :]]
    rate = batch * len(steady) / sum(steady)
    faster = rate / made["patches_a_second"]
    print(f"Segwright: {rate:.2f} patches a second, {ours.peak_bytes / 1e9:.2f} GB")
    print(f"nnU-Net: {made['patches_a_second']:.2f} patches a second, {theirs.peak_bytes / 1e9:.2f} GB")
    print(f"{faster:.2f} times as fast")
    sys.exit(on_gpu and not verdict("twice as fast", faster >= 2))


if __name__ == "__main__":
    main()
