"""Distances between the surfaces of two boolean masks. A surface is the voxels with a face outside the mask."""

import numpy as np
from scipy.spatial import KDTree

from segwright.volumes.box import Array, bounding_box


class SurfaceDistances:
    """The distance, in the affine's unit, from each surface voxel of one mask to the nearest of the other."""

    def __init__(self, predicted: Array, truth: Array, affine: Array) -> None:
        to_world = affine[:3, : truth.ndim].T
        predicted_points = _surface(predicted) @ to_world
        true_points = _surface(truth) @ to_world
        self._from_predicted = _nearest(predicted_points, true_points)
        self._from_truth = _nearest(true_points, predicted_points)

    def hausdorff(self, percentile: float) -> float | None:
        """Return the larger of the two directions' percentiles, or None if either mask is empty."""
        if not (len(self._from_predicted) and len(self._from_truth)):
            return None
        return float(max(np.percentile(self._from_predicted, percentile), np.percentile(self._from_truth, percentile)))

    def dice(self, tolerance: float) -> float | None:
        """Return the share of both surfaces within the tolerance of the other, or None if both masks are empty."""
        distances = np.concatenate([self._from_predicted, self._from_truth])
        # A distance of exactly the tolerance is common on a grid, and headers are rounded to single precision.
        return float(np.mean(distances <= tolerance * (1 + 1e-5))) if len(distances) else None


def _surface(mask: Array) -> Array:
    box = bounding_box(mask)
    if box is None:
        return np.zeros((0, mask.ndim))
    padded = np.pad(mask[box.slices], 1)
    inner = padded.copy()
    for axis in range(mask.ndim):
        inner &= np.roll(padded, 1, axis) & np.roll(padded, -1, axis)
    return np.argwhere(padded & ~inner) + np.array(box.start) - 1


def _nearest(points: Array, others: Array) -> Array:
    if not (len(points) and len(others)):
        return np.full(len(points), np.inf)
    return KDTree(others).query(points, workers=-1 if len(points) > 50_000 else 1)[0]
