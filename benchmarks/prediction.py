"""nnU-Net's models through Segwright and through nnUNetv2_predict_from_modelfolder, file to file, at equal settings.

    python benchmarks/prediction.py [NAME ...] [--device cuda]

It takes about eight minutes on two cores. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from data import nnunet_model, public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace
from scipy.ndimage import zoom

from segwright.engine.devices import find_device
from segwright.engine.hardware import fastest_precision


@dataclass(frozen=True)
class Trial:
    model: str
    fold: str
    faster: dict[str, float]
    """The target on a CPU, by PyTorch's fastest precision there."""
    leaner: float = 0


TRIALS = {
    "abdomen": Trial("abdomen", "all", {"fp32": 4, "bf16": 4}, 4),
    "hippocampus": Trial("hippocampus", "0", {"fp32": 5, "bf16": 6}),
}
FASTER_ON_A_GPU = 2


def enlarged(source: Path, target: Path, factors: tuple[float, ...]) -> None:
    """The same scan on a finer grid."""
    image = nib.load(source)
    array = zoom(image.get_fdata(dtype=np.float32), factors, order=1, grid_mode=True, mode="nearest")
    steps = np.divide(image.shape, array.shape)
    change = np.diag([*steps, 1])
    change[:3, 3] = (steps - 1) / 2
    nib.save(nib.Nifti1Image(np.rint(array).astype(np.int16), image.affine @ change), target)


def write_inputs(name: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    if name == "abdomen":
        enlarged(public_set("abdomen-totalseg") / "images" / "ct.nii.gz", folder / "ct_0000.nii.gz", (2, 2, 2))
        return
    for path in sorted((public_set("hippocampus") / "imagesTr").glob("*.nii.gz"))[::4]:
        (folder / path.name.replace(".nii", "_0000.nii")).symlink_to(path.resolve())


def agreement(ours: Path, theirs: Path) -> tuple[float, float]:
    """In the worst case: the share of voxels that agree, and the Dice of the foreground, class by class and pooled."""
    shares, dices = [], []
    for path in theirs.glob("*.nii.gz"):
        a, b = (np.asarray(nib.load(folder / path.name).dataobj) for folder in (ours, theirs))
        shares.append((a == b).mean())
        dices.append(2 * ((a == b) & (a > 0)).sum() / ((a > 0).sum() + (b > 0).sum()))
    return min(shares), min(dices)


def measure(name: str, peers: Path, work: Path, device: str) -> bool:
    trial, inputs = TRIALS[name], work / "inputs"
    model = nnunet_model(trial.model)
    write_inputs(name, inputs)
    ours = run(*SEGWRIGHT, "predict", model, inputs, "-o", work / "ours", "--device", device)
    options = ("-f", trial.fold, "-device", device, *(("-npp", 1, "-nps", 1) if device == "cpu" else ()))
    command = peers / "bin" / "nnUNetv2_predict_from_modelfolder"
    theirs = run(command, "-m", model, "-i", inputs, "-o", work / "theirs", *options)
    share, dice = agreement(work / "ours", work / "theirs")
    faster, leaner = theirs.seconds / ours.seconds, theirs.peak_bytes / ours.peak_bytes
    wanted = trial.faster[fastest_precision(find_device(device))] if device == "cpu" else FASTER_ON_A_GPU
    print(f"{name}, {len(list(inputs.iterdir()))} case(s): Segwright {ours}; nnU-Net {theirs}")
    met = [
        verdict(
            f"{share:.4%} of voxels agree, Dice {dice:.4f}; targets 99.9% and 0.99", share >= 0.999 and dice >= 0.99
        ),
        verdict(f"{faster:.2f} times as fast; target {wanted}", faster >= wanted),
    ]
    if trial.leaner and device == "cpu":
        met.append(verdict(f"1/{leaner:.1f} of the memory; target 1/{trial.leaner}", leaner >= trial.leaner))
    return all(met)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TRIALS))
    options.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    given = options.parse_args()
    with workplace(given.keep, given.device) as root:
        met = [measure(name, given.peers, root / name, given.device) for name in given.names or TRIALS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
