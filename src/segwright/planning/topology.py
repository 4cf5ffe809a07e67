"""Patch and pooling from the voxel size and the shape of a typical case."""

import math

import numpy as np

from segwright.volumes.box import Array, Shape

_SMALLEST_TO_HALVE = 8


def pooling(patch: Shape, spacing: Array, stages: int, *, exact: bool = False) -> tuple[list[Shape], list[Shape]]:
    """The kernels and strides of up to that many stages.

    An axis is halved, and convolved along, once its voxels are less than twice as long as the finest axis's. With
    `exact`, only even sizes are halved, so that the patch needs no rounding.
    """
    size, spacing = np.array(patch), spacing.copy()
    reached = np.zeros(len(patch), bool)
    kernels: list[Shape] = []
    strides: list[Shape] = [(1,) * len(patch)]
    while True:
        reached |= spacing < 2 * spacing.min()
        reached[np.argsort(spacing, kind="stable")[:2]] = True  # a kernel spans at least a plane
        kernels.append(tuple(np.where(reached & (size > 2), 3, 1).tolist()))
        able = (size >= _SMALLEST_TO_HALVE) & ((size % 2 == 0) | (not exact))
        if len(kernels) == stages or not able.any():
            return kernels, strides
        stride = np.where(able & (spacing < 2 * spacing[able].min()), 2, 1)
        strides.append(tuple(stride.tolist()))
        size, spacing = -(-size // stride), spacing * stride


def fit_patch(shape: Array, spacing: Array, voxels: int, stages: int) -> Shape:
    """As near a cube in the world as the case allows, with about that many voxels, and fit for pooling."""
    extent = (shape * spacing).max()
    while True:
        wanted = np.clip(np.rint(extent / spacing), np.minimum(shape, 4), shape).astype(int)
        divisor = np.prod(pooling(tuple(wanted), spacing, stages)[1], axis=0)
        patch = round_up_shape(tuple(wanted), tuple(divisor))
        if math.prod(patch) <= voxels or wanted.max() <= 4:
            return patch
        extent *= 0.97


def round_up_shape(shape: Shape, divisor: Shape) -> Shape:
    return tuple(int(-(-size // step) * step) for size, step in zip(shape, divisor, strict=True))
