"""Arrays that number objects, with 0 for none. No table here is as long as the largest id."""

import numpy as np

from segwright.volumes.box import Array, Shape

_AT_ONCE = 2**20


def compact(mask: Array) -> tuple[Array, Array]:
    """The ids in a mask, with 0 first and the others rising, and each voxel's place among them."""
    flat = np.ascontiguousarray(mask).ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    runs = flat[starts]
    others = np.unique(runs[runs != 0])
    places = np.where(runs == 0, 0, np.searchsorted(others, runs) + 1).astype(np.int32)
    return np.insert(others, 0, 0), np.repeat(places, np.diff(starts, append=len(flat))).reshape(mask.shape)


def components(mask: Array, *, corners: bool = True) -> Array:
    """Numbers each connected piece of one value. Without `corners`, only faces connect."""
    from bioimage_cpp.segmentation import label

    return label(mask, connectivity=mask.ndim if corners else 1).astype(np.int32)


def sizes(numbers: Array, count: int = 0) -> Array:
    """The voxels of each number from 0 to the largest, or to `count`."""
    flat, length = numbers.ravel(), max(count, int(numbers.max())) + 1
    return np.sum(
        [
            np.bincount(flat[first : first + 8 * _AT_ONCE], minlength=length)
            for first in range(0, flat.size, 8 * _AT_ONCE)
        ],
        axis=0,
    )


def moments(numbers: Array, origin: Shape | None = None) -> Array:
    """A row for each number from 0: its voxels, and the sum of their indices on each axis. Those of parts add up."""
    flat, result = numbers.ravel(), np.zeros((int(numbers.max()) + 1, 1 + numbers.ndim))
    for first in range(0, flat.size, _AT_ONCE):
        marked = first + np.flatnonzero(flat[first : first + _AT_ONCE])
        owners = flat[marked].astype(np.intp)
        for column, weights in enumerate((None, *np.unravel_index(marked, numbers.shape))):
            result[:, column] += np.bincount(owners, weights, len(result))
    result[:, 1:] += result[:, :1] * (origin or 0)
    return result


def between_objects(ids: Array) -> Array:
    """The voxels of an object that share a face with another."""
    found = np.zeros(ids.shape, bool)
    for axis in range(ids.ndim):
        lines, marks = np.moveaxis(ids, axis, 0), np.moveaxis(found, axis, 0)
        meet = (lines[1:] != lines[:-1]) & (lines[1:] > 0) & (lines[:-1] > 0)
        marks[1:] |= meet
        marks[:-1] |= meet
    return found
