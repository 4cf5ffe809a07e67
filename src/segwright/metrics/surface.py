"""Distances between the surfaces of two boolean masks. A surface is the voxels with a face outside the mask."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from segwright.volumes.box import Array, bounding_box


@dataclass(frozen=True)
class SurfaceDistances:
    """From each surface voxel of one mask to the nearest of the other. Infinite if the other is empty."""

    from_predicted: Array
    from_truth: Array

    @staticmethod
    def of(predicted: Array, truth: Array, affine: Array) -> "SurfaceDistances":
        """The distances are in the affine's unit."""
        ours, theirs = (_surface(mask) @ affine[:3, : mask.ndim].T for mask in (predicted, truth))
        return SurfaceDistances(_nearest(ours, theirs), _nearest(theirs, ours))

    def hausdorff(self, percentile: float) -> float | None:
        """The larger of the two directions' percentiles. None if either mask is empty."""
        if not (len(self.from_predicted) and len(self.from_truth)):
            return None
        return float(max(np.percentile(self.from_predicted, percentile), np.percentile(self.from_truth, percentile)))

    def dice(self, tolerance: float) -> float | None:
        """The share of both surfaces that lies within the tolerance of the other. None if both masks are empty."""
        distances = np.concatenate([self.from_predicted, self.from_truth])
        # A distance of exactly the tolerance is common on a grid, and headers are rounded to single precision.
        return float(np.mean(distances <= tolerance * (1 + 1e-5))) if len(distances) else None


def _surface(mask: Array) -> Array:
    if (box := bounding_box(mask)) is None:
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
