"""Accuracy at half and twice the trained magnification: by default, with `--scale` and with `--scale auto`.

python benchmarks/magnification.py WORK [SET ...]. Each set's model is trained once, and kept in WORK.
"""

import re
import sys
from pathlib import Path

import numpy as np
from held_out import divide
from PIL import Image

import segwright
from segwright.logs import record_log

SETS = ("nuclei-dsb2018", "path-monuseg", "cells-dense")
STEPS = 600


def magnify(source: Path, target: Path, factor: float) -> None:
    for kind, method in (("images", Image.Resampling.BICUBIC), ("labels", Image.Resampling.NEAREST)):
        (target / kind).mkdir(parents=True, exist_ok=True)
        for file in sorted((source / kind).iterdir()):
            picture = Image.open(file)
            size = np.rint(np.multiply(picture.size, factor)).astype(int).tolist()
            picture.resize(size, method).save(target / kind / f"{file.stem}.png")


def measure(run: Path, data: Path, scale: float | str | None) -> str:
    masks = data.with_name(f"{data.name}-{scale}")
    with record_log(instead=True) as log:
        segwright.predict(run, data / "images", masks, scale=scale, overwrite=True)
        objects = segwright.evaluate(masks, data, task="instances")["objects"]
    matched = objects["matched"]["0.5"]
    ratio = re.search(r"([\d.]+) times as large", " ".join(log.others + log.warnings))
    return f"{matched / (objects['true'] + objects['predicted'] - matched):.3f}" + (f" ({ratio[1]})" if ratio else "")


def main(work: Path, names: list[str]) -> None:
    print("Pooled accuracy at IoU 0.5, and in brackets any ratio that was reported.")
    print("| Set | Magnification | By default | `--scale` | `--scale auto` |\n|---|---|---|---|---|")
    for name in names or SETS:
        folder = work / name
        divide(name, folder)
        segwright.train(folder / "known", folder / "run", steps=STEPS, task="instances", quiet=True)
        for factor in (1, 0.5, 2):
            magnify(folder / "unseen", folder / f"x{factor}", factor)
            cells = [measure(folder / "run", folder / f"x{factor}", scale) for scale in (None, factor, "auto")]
            print(f"| `{name}` | {factor} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
