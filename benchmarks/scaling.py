"""Time and memory at ten times the cases and at ten times the voxels. Neither may grow faster than the job.

    python benchmarks/scaling.py

It takes about four minutes. Run nothing else meanwhile. The exit status is 1 if one grows more than tenfold.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
from data import nnunet_model, public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace


def some_cases(folder: Path, count: int) -> Path:
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
        for path in sorted((public_set("hippocampus") / f"{kind}Tr").glob("h*.nii.gz"))[:count]:
            (folder / kind / path.name).symlink_to(path.resolve())
    return folder


def longer_scan(folder: Path, copies: int) -> Path:
    """The abdomen CT, repeated from foot to head."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
        image = nib.load(public_set("abdomen-totalseg") / kind / "ct.nii.gz")
        nib.save(
            nib.Nifti1Image(np.tile(image.dataobj, copies).astype(np.int16), image.affine), folder / kind / "ct.nii.gz"
        )
    return folder


def grows(name: str, folders: list[Path], arguments: Callable[[Path], tuple[object, ...]]) -> bool:
    small, large = (run(*SEGWRIGHT, *arguments(folder), "--device", "cpu") for folder in folders)
    time, memory = large.seconds / small.seconds, large.peak_bytes / small.peak_bytes
    print(f"{name}: {small} -> {large}")
    return verdict(f"{time:.1f} times the time and {memory:.2f} times the memory", max(time, memory) <= 10)


def main() -> None:
    given = parser(__doc__).parse_args()
    with workplace(given.keep) as root:
        cases = [some_cases(root / f"cases-{count}", count) for count in (20, 200)]
        scans = [longer_scan(root / f"scan-{copies}", copies) for copies in (1, 10)]
        met = [
            grows("train 40 steps, 20 and 200 cases", cases, lambda f: ("train", f, "-o", f / "run", "--steps", 40)),
            grows(
                "train 40 steps, 1.4 and 14 million voxels",
                scans,
                lambda f: ("train", f, "-o", f / "run", "--steps", 40),
            ),
            grows(
                "predict, 20 and 200 cases",
                cases,
                lambda f: ("predict", cases[0] / "run", f / "images", "-o", f / "out"),
            ),
            grows(
                "predict with nnU-Net's model, 1.4 and 14 million voxels",
                scans,
                lambda f: ("predict", nnunet_model("abdomen"), f / "images", "-o", f / "out"),
            ),
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
