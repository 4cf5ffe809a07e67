"""Which score best ranks masks for review, among ordinary cases and with foreign and spoiled images mixed in?

    python benchmarks/review.py RESULTS [NAME ...] [--minutes 3]

It uses the runs that `accuracy.py RESULTS --keep` left, and trains any that are missing. The risk is 1 - Dice, and a
foreign image has a Dice of 0. The exit status is 1 if the confidence misses its rank correlation on unspoiled cases.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from data import public_set
from held_out import divide
from measuring import verdict, workplace
from scipy import ndimage, stats

import segwright
from segwright.data.labels.values import read_mask
from segwright.inference.model import Model
from segwright.inference.options import Options

FOREIGN = {"mr-acdc": ("mr-atrium", "ct-openkbp"), "endo-kvasir": ("fundus-chase", "path-nuinsseg")}
CORRELATION = 0.6
REFERENCE_CASES = 100
NEIGHBOURS = 3


def spoil(image: segwright.Volume, kind: int) -> segwright.Volume:
    """Return the image noisy, blurred, inverted, half blank or overexposed."""
    values = image.array.astype(np.float32)
    if kind == 0:
        values += np.random.default_rng(0).normal(0, values.std(), values.shape)
    elif kind == 1:
        values = ndimage.gaussian_filter(values, (0, *(length / 40 for length in image.shape)))
    elif kind == 2:
        values = values.max() - values
    elif kind == 3:
        values[:, : image.shape[0] // 2] = 0
    else:
        values = values.clip(max=np.median(values))
    return image.holding(values)


def list_cases(name: str, unseen: Path) -> Iterator[tuple[str, segwright.Volume, np.ndarray | None]]:
    """Yield each case's kind, image and truth. For six ordinary ones, two are spoiled and one is foreign."""
    pairs = list(zip(*(sorted((unseen / kind).iterdir()) for kind in ("images", "labels")), strict=True))
    for index, (image, label) in enumerate(pairs):
        truth = read_mask(label).array
        yield "ordinary", segwright.read(image), truth
        if index % 3 == 0:
            yield "spoiled", spoil(segwright.read(image), index // 3 % 5), truth
    for other in FOREIGN[name]:
        for path in sorted((public_set(other) / "images").iterdir())[: round(len(pairs) / 12)]:
            yield "foreign", segwright.read(path), None


def mean_dice(first: np.ndarray, second: np.ndarray) -> float:
    values = np.setdiff1d(np.union1d(np.unique(first), np.unique(second)), [0])
    dice = [2 * ((first == v) & (second == v)).sum() / ((first == v).sum() + (second == v).sum()) for v in values]
    return float(np.mean(dice)) if dice else 0.0


def agree_with_mirrors(model: Model, image: segwright.Volume) -> float:
    """Return the mean Dice between the masks of the image and of each of its mirror images in plane."""
    plain = model.predict(image, tta="none").array
    axes = 1 + np.argsort(image.spacing, kind="stable")[:2]
    mirrored = (model.predict(image.holding(np.flip(image.array, axis)), tta="none").array for axis in axes)
    return float(np.mean([mean_dice(plain, np.flip(mask, axis)) for mask, axis in zip(mirrored, axes, strict=True)]))


def pool_features(model: Model, image: segwright.Volume) -> np.ndarray:
    """Return the mean of the encoder's deepest features, at unit length."""
    pooled = []
    backbone = model.ensemble.load(0).encoder.backbone
    with backbone.register_forward_hook(lambda _, __, maps: pooled.append(maps[-1].float().transpose(0, 1).flatten(1))):
        model.predict_case(image, Options(tta="none"))
    mean = torch.cat(pooled, 1).mean(1).numpy()
    return mean / np.linalg.norm(mean)


def area_under_risk(scores: np.ndarray, dice: np.ndarray) -> float:
    """Return the mean, over all coverages, of the risk among the most confident cases. Ties share their risk."""
    _, groups = np.unique(-scores, return_inverse=True)
    risks = (np.bincount(groups, 1 - dice) / np.bincount(groups))[np.sort(groups)]
    return float(np.mean(risks.cumsum() / np.arange(1, len(risks) + 1)))


def measure(name: str, model: Model, data: Path) -> bool:
    known = sorted((data / "known/images").iterdir())[:REFERENCE_CASES]
    references = np.array([pool_features(model, segwright.read(path)) for path in known])
    kinds = []
    rows = []
    for kind, image, truth in list_cases(name, data / "unseen"):
        details = model.details(image)
        distances = np.linalg.norm(references - pool_features(model, image), axis=1)
        kinds.append(kind)
        rows.append(
            {
                "the true Dice": 0 if truth is None else mean_dice(details.mask.array, truth),
                "agreement of mirrors": agree_with_mirrors(model, image),
                "nearness of features": -np.sort(distances)[:NEIGHBOURS].mean(),
                "the confidence": details.confidence,
            }
        )
    is_ordinary = np.array(kinds) == "ordinary"
    columns = {title: np.array([row[title] for row in rows]) for title in rows[0]}
    dice = columns["the true Dice"]
    print(f"{name}: {', '.join(f'{kinds.count(kind)} {kind}' for kind in dict.fromkeys(kinds))}")
    for title, scores in columns.items():
        correlation = stats.spearmanr(scores[is_ordinary], dice[is_ordinary]).statistic
        print(f"  {title:22} AURC {area_under_risk(scores, dice):.3f}, rank correlation {correlation:.2f}")
    return verdict(f"the confidence's rank correlation; target {CORRELATION}", correlation >= CORRELATION)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("results", type=Path)
    options.add_argument("names", nargs="*", metavar="NAME", default=list(FOREIGN))
    options.add_argument("--minutes", type=float, default=3)
    given = options.parse_args()
    logging.getLogger("segwright").setLevel(logging.ERROR)
    verdicts = []
    with workplace(None) as scratch:
        for name in given.names:
            divide(name, scratch / name)
            run = given.results / f"{name}-0-segwright-{given.minutes:g}" / "run"
            if not (run / "validation.json").exists():
                segwright.train(scratch / name / "known", run, time=60 * given.minutes, fold="all", quiet=True)
            verdicts.append(measure(name, segwright.load(run), scratch / name))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
