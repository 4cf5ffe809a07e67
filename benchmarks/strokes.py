"""Make strokes from dense labels, as a person might draw them: python benchmarks/strokes.py LABELS SCRIBBLES

In each slice, a region gets a line along its middle, and the background gets parts of a loop around the regions and one
straight line. Of more than twenty regions, half get none. 255 is undrawn, and a class of that value becomes 1.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage import draw, measure, morphology

import segwright

UNDRAWN = 255
MANY_REGIONS = 20


def stroke_plane(label: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    strokes = np.full(label.shape, UNDRAWN, np.uint8)
    regions, count = measure.label(label, return_num=True)
    is_stroked = rng.random(count + 1) < (0.5 if count > MANY_REGIONS else 1)
    for value in np.unique(label[label > 0]):
        strokes[morphology.skeletonize((label == value) & is_stroked[regions])] = value
    outside = ndimage.distance_transform_edt(label == 0) if count else np.full(label.shape, np.inf)
    if count:
        reach = 4 + 3 * ndimage.distance_transform_edt(label > 0)[label > 0].mean()
        is_kept = ndimage.zoom(rng.random((8, 8)), np.divide(label.shape, 8), order=0) < 0.5
        strokes[morphology.skeletonize((outside > 0) & (outside < reach)) & is_kept] = 0
    if count or rng.random() < 0.25:
        line = draw.line(*rng.integers(label.shape), *rng.integers(label.shape))
        strokes[line] = np.where(outside[line] > 2, 0, strokes[line])
    return strokes


def write_strokes(labels: Path, scribbles: Path) -> float:
    """Return the fraction of the voxels that is drawn."""
    rng = np.random.default_rng(0)
    fractions = []
    for file in sorted(labels.iterdir()):
        label = segwright.read(file)
        values = np.where(label.array[0] == UNDRAWN, 1, label.array[0])
        planes = np.moveaxis(np.atleast_3d(values), -1, 0)
        strokes = np.stack([stroke_plane(plane, rng) for plane in planes], -1).reshape(values.shape)
        label.holding(strokes[None]).save(scribbles / file.name)
        fractions.append(np.mean(strokes != UNDRAWN))
    return float(np.mean(fractions))


if __name__ == "__main__":
    print(f"{write_strokes(Path(sys.argv[1]), Path(sys.argv[2])):.2%} of the voxels are drawn.")
