"""Draw a density map from points. They are moved with the patch first, so augmentation does not blur the map."""

import math
from collections.abc import Sequence

import numpy as np

from segwright.sampling.targets import Placement
from segwright.volumes.box import Array, Shape

_RADIUS_IN_SIGMAS = 3


def gaussian_kernel(sigmas: Sequence[float], radius: int | None = None) -> tuple[Array, Array]:
    """Return a Gaussian's offsets, shaped (voxels, axes), and its weights there, which sum to 1."""
    radii = np.array([math.ceil(_RADIUS_IN_SIGMAS * sigma) if radius is None else radius for sigma in sigmas])
    offsets = np.argwhere(np.ones(2 * radii + 1)) - radii
    weights = np.exp(-((offsets / sigmas) ** 2).sum(1) / 2)
    return offsets, weights / weights.sum()


def draw_density(placement: Placement, patch: Shape, sigmas: Sequence[float]) -> Array:
    """Return the patch's density map. Each object sums to 1 within its image, and a patch may hold a part of that."""
    offsets, weights = gaussian_kernel(sigmas)
    points = np.floor(placement.transform_boxes(patch)[1] + 0.5).astype(int)
    reaches_patch = ((points >= offsets[0]) & (points < patch + offsets[-1])).all(1)
    voxels = points[reaches_patch, None] + offsets
    weights = weights * placement.is_in_image(voxels, patch)
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-12)
    inside = ((voxels >= 0) & (voxels < patch)).all(2)
    flat = np.ravel_multi_index(tuple(voxels[inside].T), patch)
    return np.bincount(flat, weights[inside], math.prod(patch)).reshape(patch)
