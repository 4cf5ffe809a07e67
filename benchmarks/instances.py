"""Objects with no settings, scored on parts that neither trained nor tuned anything.

    python benchmarks/instances.py [NAME ...] [--share 1] [-- TRAIN FLAGS]

It takes about 27 minutes. Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace
from scipy.ndimage import gaussian_filter
from skimage.measure import label
from skimage.morphology import h_maxima
from skimage.segmentation import watershed

import segwright
from segwright.metrics.objects import Contingency
from segwright.volumes.box import Box

SECONDS = {"nuclei-dsb2018": 300, "em-vnc-mito": 600, "em-medulla-fibsem": 600}


def divide(data: Path, work: Path) -> None:
    """Into `known` and `unseen`: every fifth case, or the last fifth of one volume along x."""
    for kind in ("images", "labels"):
        files = sorted((data / kind).iterdir())
        folders = {side: work / side / kind for side in ("known", "unseen")}
        for folder in folders.values():
            folder.mkdir(parents=True)
        if len(files) > 1:
            for number, file in enumerate(files):
                shutil.copy(file, folders["known" if number % 5 else "unseen"])
            continue
        volume = segwright.read(files[0])
        whole, cut = Box.of(volume.shape), volume.shape[2] * 4 // 5
        for side, span in (("known", (0, cut)), ("unseen", (cut, volume.shape[2]))):
            part = volume.cropped(whole.along(2, *span))
            if kind == "labels" and len(np.unique(part.array)) > 2:  # a cut leaves some neurons in pieces
                part = part.holding(label(part.array[0])[None].astype(np.uint32))
            part.save(folders[side] / files[0].name)


def raw_watershed(unseen: Path) -> tuple[float, float]:
    """Its least Rand error and its least VOI, over a grid of settings that is searched on the scored part itself."""
    image, truth = (segwright.read(next((unseen / kind).iterdir())).array[0] for kind in ("images", "labels"))
    tables = []
    for sigma in (1, 2):
        smooth = gaussian_filter(image.astype(float), sigma).round().astype(np.uint8)
        for height in (5, 10, 20, 30):
            ids = watershed(255 - smooth, label(h_maxima(smooth, height)))
            tables.append(Contingency(truth.astype(np.int64), ids))
    return min(t.adapted_rand_error() for t in tables), min(sum(t.variation_of_information()) for t in tables)


def measure(data: Path, work: Path, share: float, flags: list[str]) -> bool:
    divide(data, work)
    seconds = SECONDS[data.name] * share
    ran = run(
        *SEGWRIGHT, "train", work / "known", "-o", work / "run", "--time", f"{seconds}s", "--task", "instances", *flags
    )
    run(*SEGWRIGHT, "predict", work / "run", work / "unseen" / "images", "-o", work / "masks")
    scores = segwright.evaluate(work / "masks", work / "unseen", task="instances")
    objects, iou = scores["objects"], scores["mean"]["iou"]
    figures = ", ".join(f"{key} {value:.4f}" for key, value in objects.items() if isinstance(value, float))
    print(f"{data.name}: {ran}; foreground IoU {iou:.4f}, {figures}")
    if data.name == "nuclei-dsb2018":
        return verdict("accuracy 0.80", objects["accuracy_50"] >= 0.8)
    if data.name == "em-vnc-mito":
        return verdict("foreground IoU 0.75", iou >= 0.75)
    error, voi = raw_watershed(work / "unseen")
    is_met = objects["adapted_rand_error"] < error / 2 and objects["voi_split"] + objects["voi_merge"] < voi / 2
    return verdict(f"under half of a raw watershed's Rand error {error:.4f} and VOI {voi:.4f}", is_met)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SECONDS))
    options.add_argument("--share", type=float, default=1, help="of the usual budgets")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given, flags = options.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    with workplace(given.keep) as root:
        met = [measure(public_set(name), root / name, given.share, flags) for name in given.names or SECONDS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
