"""A simulated user strokes the largest error, beside a random forest: python benchmarks/painting.py WORK [SET ...]

The user turns to the next of eight images every five seconds, and draws one line along the middle of the largest wrong
region. The clock stops while Dice is measured on twelve unseen images.
"""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from held_out import divide
from PIL import Image
from scipy import ndimage
from skimage import feature, measure, morphology
from sklearn.ensemble import RandomForestClassifier

import segwright

SETS = ("cxr-lungs", "path-nuinsseg", "us-busi")
UNDRAWN = 255
SECONDS_PER_STROKE = 5
REPORTED = (6, 12, 24)  # strokes


class Network:
    def __init__(self, data: Path) -> None:
        (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "target": 1, "ignore": UNDRAWN}}))
        self.learner = segwright.Learner(data)

    def learn(self, strokes: dict[Path, np.ndarray], seconds: float) -> None:
        self.model = self.learner.train(seconds)

    def predict(self, image: Path) -> np.ndarray:
        return np.asarray(self.model.predict(image, tta="none")) > 0


class Forest:
    def __init__(self, data: Path) -> None:
        self.features = {}

    def describe(self, image: Path) -> np.ndarray:
        if image not in self.features:
            pixels = np.atleast_3d(Image.open(image))
            self.features[image] = feature.multiscale_basic_features(pixels, channel_axis=-1).astype(np.float32)
        return self.features[image]

    def learn(self, strokes: dict[Path, np.ndarray], seconds: float) -> None:
        samples = np.concatenate([self.describe(image)[drawn != UNDRAWN] for image, drawn in strokes.items()])
        classes = np.concatenate([drawn[drawn != UNDRAWN] for drawn in strokes.values()])
        self.forest = RandomForestClassifier(50, n_jobs=-1, random_state=0).fit(samples, classes)

    def predict(self, image: Path) -> np.ndarray:
        features = self.describe(image)
        return self.forest.predict(features.reshape(-1, features.shape[-1])).reshape(features.shape[:2]) > 0


def read_truth(image: Path) -> np.ndarray:
    return np.asarray(Image.open(image.parents[1] / "labels" / f"{image.stem}.png")) > 0


def stroke_largest(wrong: np.ndarray, truth: np.ndarray, drawn: np.ndarray) -> None:
    """Draw the true class along the middle of the largest wrong region, with a pen three pixels wide."""
    regions = measure.label(wrong * (1 + truth))
    if regions.any():
        region = regions == np.bincount(regions[regions > 0]).argmax()
        line = ndimage.binary_dilation(morphology.skeletonize(region)) & region
        drawn[line] = truth[line]


def measure_dice(learner: Network | Forest, images: list[Path]) -> float:
    pairs = [(learner.predict(image), read_truth(image)) for image in images]
    return float(np.mean([2 * np.sum(found & truth) / (found.sum() + truth.sum()) for found, truth in pairs]))


def paint(kind: type, root: Path) -> list[float]:
    rng = np.random.default_rng(0)
    images = list(rng.permutation(sorted((root / "known/images").iterdir()))[:8])
    unseen = list(rng.permutation(sorted((root / "unseen/images").iterdir()))[:12])
    data = root / "painted"
    shutil.rmtree(data, ignore_errors=True)
    for folder in ("images", "scribbles"):
        (data / folder).mkdir(parents=True)
    for image in images:
        shutil.copyfile(image, data / "images" / image.name)
    learner = kind(data)
    strokes: dict[Path, np.ndarray] = {}
    scores = []
    for count in range(1, REPORTED[-1] + 1):
        began = time.monotonic()
        image = images[max(count - 2, 0) % len(images)]
        truth = read_truth(image)
        drawn = strokes.setdefault(image, np.full(truth.shape, UNDRAWN, np.uint8))
        stroke_largest((truth, ~truth)[count - 1] if count <= 2 else learner.predict(image) != truth, truth, drawn)
        Image.fromarray(drawn).save(data / "scribbles" / f"{image.stem}.png")
        if count > 1:
            learner.learn(strokes, SECONDS_PER_STROKE - (time.monotonic() - began))
        if count in REPORTED:
            scores.append(measure_dice(learner, unseen))
    return scores


def main(work: Path, names: list[str]) -> None:
    columns = [f"{count} strokes, {count * SECONDS_PER_STROKE} s" for count in REPORTED]
    print(f"| Set | Learner | {' | '.join(columns)} |")
    for name in names or SETS:
        if not (work / name).exists():
            divide(name, work / name)
        for kind in (Network, Forest):
            scores = " | ".join(f"{score:.3f}" for score in paint(kind, work / name))
            print(f"| `{name}` | {kind.__name__} | {scores} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
