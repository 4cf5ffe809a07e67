"""Targets from points and boxes. The marks are moved with the patch, and drawn afterwards."""

import math
from collections.abc import Sequence

import numpy as np

from segwright.sampling.targets import Placement
from segwright.volumes.box import Array, Shape

OFFSET_GAIN = 4.0
"""An offset is learnt as this many times its share of the box's size."""

_CUT = 3
_SPREAD, _LEAST_SPREAD = 0.1, 0.7  # of a box's size; in voxels
_LEARNT_ABOVE = 0.1


def kernel(sigmas: Sequence[float], radius: int | None = None) -> tuple[Array, Array]:
    """A Gaussian's offsets and its weights there, which sum to 1."""
    reach = np.array([math.ceil(_CUT * sigma) if radius is None else radius for sigma in sigmas])
    offsets = np.argwhere(np.ones(2 * reach + 1)) - reach
    weights = np.exp(-((offsets / sigmas) ** 2).sum(1) / 2)
    return offsets, weights / weights.sum()


def density(placement: Placement, patch: Shape, sigmas: Sequence[float]) -> Array:
    """Each object sums to 1 within its image. A patch may hold a part of that."""
    (offsets, weights), points = kernel(sigmas), np.floor(placement.in_patch(patch)[1] + 0.5).astype(int)
    places = points[((points >= offsets[0]) & (points < patch + offsets[-1])).all(1), None] + offsets
    weights = weights * placement.holds(places, patch)
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-12)
    inside = ((places >= 0) & (places < patch)).all(2)
    flat = np.ravel_multi_index(tuple(places[inside].T), patch)
    return np.bincount(flat, weights[inside], math.prod(patch)).reshape(patch)


def box_maps(placement: Placement, patch: Shape, classes: int) -> tuple[Array, Array, Array]:
    """Channels first: each class's heat, which is 1 at a centre; log sizes and offsets; and where those are learnt.

    Each box's weights sum to 1, so that small ones count as much as large.
    """
    heat, shape, weight = (np.zeros((count, *patch), np.float32) for count in (classes, 2 * len(patch), 1))
    nearest, (names, centres, sizes) = np.full(patch, _LEARNT_ABOVE, np.float32), placement.in_patch(patch)
    peaks, sigmas = np.floor(centres + 0.5).astype(int), np.maximum(_SPREAD * sizes, _LEAST_SPREAD)
    reach = np.ceil(_CUT * sigmas).astype(int)
    lows, highs = np.maximum(peaks - reach, 0), np.minimum(peaks + reach + 1, patch)
    for n in np.flatnonzero((lows < highs).all(1)):
        box = tuple(map(slice, lows[n], highs[n]))
        places = np.moveaxis(np.mgrid[box], 0, -1)
        own = np.exp(-(((places - peaks[n]) / sigmas[n]) ** 2).sum(-1) / 2)
        np.maximum(heat[names[n]][box], own, out=heat[names[n]][box])
        is_ours = own > nearest[box]
        offsets = OFFSET_GAIN * (centres[n] - places[is_ours]) / sizes[n]
        shape[:, *box][:, is_ours] = np.hstack([np.broadcast_to(np.log(sizes[n]), offsets.shape), offsets]).T
        nearest[box][is_ours] = own[is_ours]
        weight[0][box][is_ours] = own[is_ours] / np.prod(math.sqrt(2 * math.pi) * sigmas[n])
    return heat, shape, weight
