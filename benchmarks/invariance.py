"""How much hot pixels, borders, glass, padding and bit depth change a mask: its Dice with the clean image's mask.

    python benchmarks/invariance.py [NAME ...] [--steps 300] [--cases 4] [--models FOLDER]

It trains one small model for each data set, in about two minutes each, and reuses those in FOLDER. A mask that reaches
into an added border loses Dice by it. The exit status is 1 if a mean is under 0.98.
"""

import io
import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from data import public_set
from measuring import parser, verdict, workplace
from PIL import Image

import segwright
from segwright.data.images.loading import read_image
from segwright.volumes.box import Array

TARGET = 0.98
ALL_ROUND, ONE_SIDE, WIDE, NONE = [(37, 50), (21, 64)], [(0, 0), (45, 0)], [(300, 400), (500, 200)], [(0, 0), (0, 0)]

Pads = list[tuple[int, int]]
Disturbance = tuple[Pads, Callable[[Array, Pads], Array]]
"""What is added along the first two axes, and the change to a channels-first image."""


def padded(array: Array, pads: Pads, value: float = 0) -> Array:
    return np.pad(array, [(0, 0), *pads, *[(0, 0)] * (array.ndim - 3)], constant_values=value)


def border(value: float, noise: float = 0, quality: int = 0) -> Callable[[Array, Pads], Array]:
    """With a `quality`, the border has been through JPEG, and rings at the image's edge."""

    def add(image: Array, pads: Pads) -> Array:
        is_inside = padded(np.ones(image.shape, bool), pads)
        ground = np.random.default_rng(0).normal(value, noise, is_inside.shape)
        result = np.where(is_inside, padded(image, pads), ground.clip(0, 255) if noise else ground).astype(np.float32)
        if quality:
            file = io.BytesIO()
            Image.fromarray(np.moveaxis(result, 0, -1).astype(np.uint8)).save(file, "JPEG", quality=quality)
            result = np.where(is_inside, result, np.moveaxis(np.array(Image.open(file)), -1, 0))
        return result

    return add


def specks(value: float, count: int, side: int = 1, offset: int = 0) -> Callable[[Array, Pads], Array]:
    def add(image: Array, pads: Pads) -> Array:
        result = image.astype(np.float32) + offset
        for corner in np.random.default_rng(0).integers(image.shape[1:], size=(count, image.ndim - 1)):
            result[:, *(slice(start, start + side) for start in corner)] = value
        return result

    return add


def round_field(value: float) -> Callable[[Array, Pads], Array]:
    """Padding outside the circle that touches the image's sides. The pads, if any, are the image's lowest value."""

    def add(image: Array, pads: Pads) -> Array:
        result = padded(image, pads, image.min()).astype(np.float32)
        y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in result.shape[1:3]), indexing="ij")
        result[:, y**2 + x**2 > 1] = value
        return result

    return add


def more_ground(image: Array, pads: Pads) -> Array:
    """A border with the level and the noise of the image's own dark ground."""
    ground = image[image <= np.percentile(image, 40)]
    is_inside = padded(np.ones(image.shape, bool), pads)
    return np.where(is_inside, padded(image, pads), np.random.default_rng(0).choice(ground, is_inside.shape))


BORDERS = {
    "black border": (ALL_ROUND, border(0)),
    "black border on one side": (ONE_SIDE, border(0)),
    "NaN border": (ALL_ROUND, border(np.nan)),
}
SENSOR = {
    "3 hot pixels": (NONE, specks(65535, 3)),
    "100 hot pixels": (NONE, specks(65535, 100)),
    "3 hot clusters": (NONE, specks(65535, 3, side=2)),
    "100 dead pixels": (NONE, specks(0, 100, offset=1000)),
    "16 bits": (NONE, lambda image, _: image.astype(np.float32) * 257),
    "floats from 0 to 1": (NONE, lambda image, _: image / np.float32(255)),
}
DISTURBANCES: dict[str, dict[str, Disturbance]] = {
    "nuclei-dsb2018": {
        **SENSOR,
        **BORDERS,
        "wide white border": (WIDE, border(255)),
        "noisy black border": (ALL_ROUND, border(2, noise=1)),
        "more dark ground": (ALL_ROUND, more_ground),
    },
    "path-nuinsseg": {
        **SENSOR,
        **BORDERS,
        "wide white glass": (WIDE, border(255)),
        "noisy glass": (ALL_ROUND, border(240, noise=4)),
        "glass through JPEG": (ALL_ROUND, border(243, noise=2, quality=80)),
    },
    "hippocampus": {**SENSOR, **BORDERS},
    "mr-acdc": {**SENSOR, **BORDERS, "-1000 round the field of view": (NONE, round_field(-1000))},
    "ct-openkbp": {
        **BORDERS,
        "3 hot pixels": SENSOR["3 hot pixels"],
        "-3024 border": (ALL_ROUND, border(-3024)),
        "-2000 round the field of view": ([(30, 30), (30, 30)], round_field(-2000)),
    },
}


def agreement(clean: Array, disturbed: Array, *, are_objects: bool) -> float:
    """The Dice over all classes' voxels together. Objects count as one class."""
    is_same = disturbed > 0 if are_objects else disturbed == clean
    total = np.count_nonzero(clean) + np.count_nonzero(disturbed)
    return 2 * np.count_nonzero(is_same & (clean > 0)) / total if total else 1.0


def measure(data: Path, run: Path, steps: int, cases: int) -> bool:
    if not (run / "validation.json").exists():
        segwright.train(data, run, steps=steps, quiet=True)
    model = segwright.load(run)
    held_out = json.loads((run / "run.json").read_text())["validation"][:cases]
    images = [read_image([next(data.glob(f"images*/{name}.*"))]) for name in held_out]
    masks = [model.predict(image, tta="none").array for image in images]
    lowest = 1.0
    for name, (pads, disturb) in DISTURBANCES[data.name].items():
        scores = []
        for image, clean in zip(images, masks, strict=True):
            changed = segwright.Volume(
                disturb(image.array[: model.preprocessor.channels], pads), image.affine, unit=image.unit
            )
            mask = model.predict(changed, tta="none").array
            scores.append(agreement(padded(clean, pads), mask, are_objects=model.task.name == "instances"))
        print(f"{data.name}, {name}: mean {np.mean(scores):.3f}, lowest {min(scores):.3f}", flush=True)
        lowest = min(lowest, float(np.mean(scores)))
    return verdict(f"Dice {TARGET} for each", lowest >= TARGET)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help=", ".join(DISTURBANCES))
    options.add_argument("--steps", type=int, default=300)
    options.add_argument("--cases", type=int, default=4)
    options.add_argument("--models", type=Path, help="a folder in which to keep the models, and to find them again")
    given = options.parse_args()
    with workplace(given.keep) as root:
        names = given.names or DISTURBANCES
        models = given.models or root
        met = [measure(public_set(name), models / name, given.steps, given.cases) for name in names]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
