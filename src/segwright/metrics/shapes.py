"""Measure the shape of one object, given as a boolean crop of 2 or 3 axes, as scikit-image defines it."""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from segwright.volumes.box import Array

_FACETS_AT_ONCE = 64
_ON_FACET = 1e-9


def measure_boundary(inside: Array, spacing: Sequence[float]) -> float:
    """Return the perimeter, which is NaN unless the pixels are square, or the area of a marching-cubes surface."""
    from skimage import measure

    if inside.ndim == 2:
        return measure.perimeter(inside) * spacing[0] if math.isclose(*spacing, rel_tol=0.01) else math.nan
    vertices, faces, *_ = measure.marching_cubes(np.pad(inside, 1), 0.5, spacing=tuple(spacing))
    return float(measure.mesh_surface_area(vertices, faces))


def measure_solidity(inside: Array) -> float:
    """Return the fraction of its convex hull's voxels that the object fills. The hull touches their faces' centres."""
    lines = np.argwhere(inside.any(-1))
    rows = inside[*lines.T]
    ends = [np.column_stack([lines, x]) for x in (rows.argmax(1), rows.shape[1] - 1 - rows[:, ::-1].argmax(1))]
    halves = np.concatenate([np.eye(inside.ndim), -np.eye(inside.ndim)]) / 2
    facets = scipy.spatial.ConvexHull((np.concatenate(ends)[:, None] + halves).reshape(-1, inside.ndim)).equations

    # Each facet bounds each line of voxels along x from one side.
    lines = np.indices(inside.shape[:-1]).reshape(inside.ndim - 1, -1).T
    first = np.zeros(len(lines))
    last = np.full(len(lines), inside.shape[-1] - 1.0)
    for part in np.split(facets, range(_FACETS_AT_ONCE, len(facets), _FACETS_AT_ONCE)):
        slopes = np.where(np.abs(part[:, -2]) < 1e-14, 1e-14, part[:, -2])
        bounds = (_ON_FACET - lines @ part[:, :-2].T - part[:, -1]) / slopes
        first = np.maximum(first, bounds.max(1, where=slopes < 0, initial=-np.inf))
        last = np.minimum(last, bounds.min(1, where=slopes > 0, initial=np.inf))
    return np.count_nonzero(inside) / float(np.maximum(np.floor(last) - np.ceil(first) + 1, 0).sum())


def measure_axes(covariances: Array) -> Array:
    """Return the axes' lengths, the longest first, of ellipses or ellipsoids with these covariance matrices."""
    dims = covariances.shape[-1]
    return np.sqrt(4 * (dims + 2) * np.linalg.eigvalsh(covariances).clip(0))[..., ::-1]
