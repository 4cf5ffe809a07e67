"""Blocks against the whole volume, and ten times the voxels, for a model of classes and one of neurons.

    python benchmarks/blocks.py [--memory 1GB]

It takes about 10 minutes. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import sys
from pathlib import Path

import numpy as np
from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace

import segwright
from segwright.inference.memory import parse_size
from segwright.metrics.objects import Contingency

REPEATS = {"em-vnc-mito": (1, 5, 2), "em-medulla-fibsem": (1, 2, 5)}


def measure(data: Path, work: Path, memory: str) -> bool:
    run(*SEGWRIGHT, "train", data, "-o", work / "run", "--time", "45s")
    image = segwright.read(next((data / "images").iterdir()))
    pads = [(0, 0), *((0, length * (times - 1)) for length, times in zip(image.shape, REPEATS[data.name], strict=True))]
    for name, array in (("one", image.array), ("ten", np.pad(image.array, pads, "symmetric"))):
        segwright.Volume.from_spacing(array, image.spacing if image.unit == "mm" else None).save(work / f"{name}.zarr")

    def predict(name: str, out: str, *flags: object):
        return run(
            *SEGWRIGHT, "predict", work / "run", work / f"{name}.zarr", "-o", work / out, "--tta", "none", *flags
        )

    whole = predict("one", "whole")
    one, ten = (predict(name, "blocks", "--memory", memory, "--workers", 2) for name in ("one", "ten"))
    print(f"{data.name}: whole {whole}; in blocks {one}; ten times the voxels {ten}")
    ours, theirs = (segwright.read(work / out / "one.zarr").array for out in ("blocks", "whole"))
    if (work / "whole" / "objects").exists():
        score = 1 - Contingency(theirs.astype(np.int64), ours).adapted_rand_error()
        agrees = verdict(f"Rand F-score {score:.4f}, of 0.98", score >= 0.98)
    else:
        agrees = verdict(
            f"{(ours == theirs).mean():.4%} of the voxels agree, of 99.9%", (ours == theirs).mean() >= 0.999
        )
    size, time = ten.peak_bytes / one.peak_bytes, ten.seconds / one.seconds
    is_flat = size <= 1.2 and time <= 12 and max(one.peak_bytes, ten.peak_bytes) <= parse_size(memory)
    return verdict(f"{size:.2f} times the memory, under {memory}, and {time:.1f} times the time", is_flat) and agrees


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--memory", default="1GB")
    given = options.parse_args()
    with workplace(given.keep) as root:
        met = [measure(public_set(name), root / name, given.memory) for name in REPEATS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
