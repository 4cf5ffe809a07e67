"""Functions on instance masks, where 0 is the background. No table here is as long as the largest id."""

import numpy as np

from segwright.volumes.box import Array, Shape

_CHUNK_VOXELS = 2**20


def compact_ids(mask: Array) -> tuple[Array, Array]:
    """Return a mask's ids, 0 first and the others rising, and each voxel's index among them."""
    flat = np.ascontiguousarray(mask).ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    runs = flat[starts]
    others = np.unique(runs[runs != 0])
    indices = np.where(runs == 0, 0, np.searchsorted(others, runs) + 1).astype(np.int32)
    return np.insert(others, 0, 0), np.repeat(indices, np.diff(starts, append=len(flat))).reshape(mask.shape)


def label_components(mask: Array, *, corners: bool = True) -> Array:
    """Return a mask that numbers each connected component of one value. Without `corners`, only faces connect."""
    from bioimage_cpp.segmentation import label

    return label(mask, connectivity=mask.ndim if corners else 1).astype(np.int32)


def count_voxels(numbers: Array) -> Array:
    """Return how many voxels have each number, from 0 to the largest."""
    flat = numbers.ravel()
    length = int(numbers.max()) + 1
    step = 8 * _CHUNK_VOXELS
    return np.sum([np.bincount(flat[i : i + step], minlength=length) for i in range(0, flat.size, step)], axis=0)


def compute_moments(numbers: Array, origin: Shape | None = None) -> Array:
    """Return a row for each number from 0: its voxel count, then the sum of its voxels' indices on each axis.

    The rows of a mask's parts add up to those of the whole.
    """
    flat = numbers.ravel()
    result = np.zeros((int(numbers.max()) + 1, 1 + numbers.ndim))
    for first in range(0, flat.size, _CHUNK_VOXELS):
        foreground = first + np.flatnonzero(flat[first : first + _CHUNK_VOXELS])
        owners = flat[foreground].astype(np.intp)
        for column, weights in enumerate((None, *np.unravel_index(foreground, numbers.shape))):
            result[:, column] += np.bincount(owners, weights, len(result))
    result[:, 1:] += result[:, :1] * (origin or 0)
    return result


def find_touching_voxels(ids: Array) -> Array:
    """Return a mask of the voxels that share a face with another object."""
    touching = np.zeros(ids.shape, bool)
    for axis in range(ids.ndim):
        lines = np.moveaxis(ids, axis, 0)
        meet = (lines[1:] != lines[:-1]) & (lines[1:] > 0) & (lines[:-1] > 0)
        view = np.moveaxis(touching, axis, 0)
        view[1:] |= meet
        view[:-1] |= meet
    return touching
