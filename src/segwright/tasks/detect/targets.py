"""Draw CenterNet's maps from boxes. They are moved with the patch first, so augmentation does not blur the maps."""

import math

import numpy as np

from segwright.sampling.targets import Placement
from segwright.volumes.box import Array, Shape

OFFSET_GAIN = 4.0
"""The factor on an offset to a box's centre, which is in units of the box's size."""

_RADIUS_IN_SIGMAS = 3
_SIGMA_PER_SIZE = 0.1
_MIN_SIGMA_VOXELS = 0.7
_MIN_HEAT = 0.1  # at which a voxel learns its box


def draw_box_maps(placement: Placement, patch: Shape, classes: int) -> tuple[Array, Array, Array]:
    """Return each class's heat map, the boxes' log sizes and offsets, and the weight of those, all channels first.

    The heat is 1 at a centre. Each box's weights sum to 1, so that small boxes count as much as large ones.
    """
    heat = np.zeros((classes, *patch), np.float32)
    geometry = np.zeros((2 * len(patch), *patch), np.float32)
    weight = np.zeros((1, *patch), np.float32)
    hottest = np.full(patch, _MIN_HEAT, np.float32)
    indices, centres, sizes = placement.transform_boxes(patch)
    peaks = np.floor(centres + 0.5).astype(int)
    sigmas = np.maximum(_SIGMA_PER_SIZE * sizes, _MIN_SIGMA_VOXELS)
    radii = np.ceil(_RADIUS_IN_SIGMAS * sigmas).astype(int)
    lows = np.maximum(peaks - radii, 0)
    highs = np.minimum(peaks + radii + 1, patch)
    for n in np.flatnonzero((lows < highs).all(1)):
        window = tuple(map(slice, lows[n], highs[n]))
        voxels = np.moveaxis(np.mgrid[window], 0, -1)
        gaussian = np.exp(-(((voxels - peaks[n]) / sigmas[n]) ** 2).sum(-1) / 2)
        np.maximum(heat[indices[n]][window], gaussian, out=heat[indices[n]][window])
        wins = gaussian > hottest[window]
        offsets = OFFSET_GAIN * (centres[n] - voxels[wins]) / sizes[n]
        geometry[:, *window][:, wins] = np.hstack([np.broadcast_to(np.log(sizes[n]), offsets.shape), offsets]).T
        hottest[window][wins] = gaussian[wins]
        weight[0][window][wins] = gaussian[wins] / np.prod(math.sqrt(2 * math.pi) * sigmas[n])
    return heat, geometry, weight
