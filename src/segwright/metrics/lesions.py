"""Score a class lesion by lesion, as the BraTS challenges of 2023 do (Moawad et al. 2023)."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from segwright.volumes.box import Array, Box, bounding_box


class LesionRules(NamedTuple):
    """What counts as one lesion."""

    dilation: int
    """True pieces that meet when each grows by this many voxels are one lesion. A prediction that near finds it."""
    least_mm3: float
    """A true lesion of at most this volume is neither found nor missed."""


LESION_RULES = {"glioma": LesionRules(3, 50), "meningioma": LesionRules(1, 50), "metastases": LesionRules(1, 2)}
LESION_KEYS = ("true_lesions", "found_lesions", "false_positives", "lesion_sensitivity", "lesion_f1", "lesion_dice")


def score_lesions(predicted: Array, truth: Array, rules: LesionRules, voxel_ml: float | None) -> dict[str, Any]:
    """Return the counts and scores of two boolean masks. Without a voxel's volume, no lesion is too small."""
    box = (bounding_box(predicted | truth) or Box.of((1,) * truth.ndim)).grown(rules.dilation).clipped(truth.shape)
    truth = truth[box.slices]
    every_neighbour = np.ones((3,) * truth.ndim)
    pieces, piece_count = scipy.ndimage.label(predicted[box.slices], every_neighbour)
    sizes = np.bincount(pieces.ravel())
    grown = scipy.ndimage.binary_dilation(truth, scipy.ndimage.generate_binary_structure(truth.ndim, 2), rules.dilation)
    zones, _ = scipy.ndimage.label(grown, every_neighbour)
    matched: set[int] = set()
    dice = []
    found = 0
    for number, extent in enumerate(scipy.ndimage.find_objects(zones), 1):
        zone = zones[extent] == number
        near = np.setdiff1d(pieces[extent][zone], [0])
        matched.update(near.tolist())
        under_lesion = pieces[extent][zone & truth[extent]]
        if voxel_ml is None or len(under_lesion) * voxel_ml * 1000 > rules.least_mm3 * (1 + 1e-6):
            dice.append(2 * np.count_nonzero(under_lesion) / (len(under_lesion) + sizes[near].sum()))
            found += bool(len(near))
    false = piece_count - len(matched)
    return {
        "true_lesions": len(dice),
        "found_lesions": found,
        "false_positives": false,
        **rate_detection(len(dice), found, false),
        "lesion_dice": float(sum(dice) / (len(dice) + false)) if dice or false else 1.0,
    }


def rate_detection(true: int, found: int, false: int) -> dict[str, float | None]:
    """Return the sensitivity and F1 of finding `found` of `true` lesions, beside `false` others."""
    return {
        "lesion_sensitivity": found / true if true else None,
        "lesion_f1": 2 * found / (true + found + false) if true + false else None,
    }
