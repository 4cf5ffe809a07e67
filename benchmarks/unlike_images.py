"""The warnings of inversion and magnification: how often they are false, and how often they are given when true.

    python benchmarks/unlike_images.py [NAME ...]

Nothing is trained. Each fifth of a set's first 100 images is judged against the other four: each image alone, and all
as one folder. Magnification is tried only where images state no pixel size. It takes about three minutes.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from data import IMAGE_SETS, public_set
from measuring import parser
from torch.nn.functional import interpolate

from segwright.data.images.loading import is_grey, read_image
from segwright.logs import record_log
from segwright.planning.distribution.appearance import Appearance, measure_appearance
from segwright.planning.distribution.checks import TrainingDistribution, warn_of_unusual_appearance
from segwright.planning.distribution.image_warnings import pool_warnings
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.robust import measure_image
from segwright.preprocessing.tiles import array_reader
from segwright.volumes.box import Array
from segwright.volumes.orientation import canonical_orientation, count_dims

FOLDS = 5
MOST_IMAGES = 100
WORDS = {"ordinary": "", "inverted": "inverted", "twice": "twice", "half": "half"}


def resized(image: Array, factor: float) -> Array:
    values = torch.from_numpy(image.astype(np.float32))[None]
    return interpolate(values, scale_factor=factor, mode="bilinear", antialias=factor < 1)[0].numpy()


def appearances(path: Path) -> dict[str, Appearance]:
    volume = read_image([path])
    image = canonical_orientation(volume, count_dims(volume)).apply(volume).array
    image = image[:1] if is_grey(image) else image
    versions = {"ordinary": image, "inverted": image.max() - image}
    if volume.unit != "mm" and image.ndim == 3:
        versions |= {"twice": resized(image, 2), "half": resized(image, 0.5)}
    hows = [Normalisation()] * len(image)
    appearances = {}
    for kind, version in versions.items():
        read = array_reader(version)
        measured = measure_image(read, version.shape[1:], hows, crop=True)
        appearances[kind] = measure_appearance(measured.unpad(read), measured.crop)
    return appearances


def is_warned(images: Sequence[Appearance], seen: TrainingDistribution, word: str, *, states_spacing: bool) -> bool:
    with record_log(instead=True) as notes, pool_warnings():
        for number, image in enumerate(images):
            warn_of_unusual_appearance(image, seen, [], number, has_scale=states_spacing)
    return any(word in warning for warning in notes.warnings)


def measure(data: Path) -> None:
    paths = sorted(next(data.glob("images*")).iterdir())[:MOST_IMAGES]
    if len(paths) <= FOLDS:
        return
    images = [appearances(path) for path in paths]
    states_spacing = "twice" not in images[0]
    alone: Counter[str] = Counter()
    together: Counter[str] = Counter()
    for fold in range(FOLDS):
        training = [image["ordinary"] for index, image in enumerate(images) if index % FOLDS != fold]
        seen = TrainingDistribution.fit(np.ones((1, 2)), training, 1)
        for kind in images[0]:
            held_out = [image[kind] for image in images[fold::FOLDS]]
            together[kind] += is_warned(held_out, seen, WORDS[kind], states_spacing=states_spacing)
            alone[kind] += sum(is_warned([x], seen, WORDS[kind], states_spacing=states_spacing) for x in held_out)
    counts = (f"{kind} {alone[kind]} and {together[kind]}" for kind in images[0])
    print(f"{data.name}, warned of among {len(images)} images and {FOLDS} folders: {', '.join(counts)}", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME", help="folders of the public data")
    given = options.parse_args()
    logging.getLogger("segwright").setLevel(logging.ERROR)
    for name in given.names or sorted(IMAGE_SETS):
        measure(public_set(name))


if __name__ == "__main__":
    main()
