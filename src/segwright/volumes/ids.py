"""Functions on instance masks (0 is background). Ids may be huge; `labels` are 0..N, as `compact_ids` returns them."""

import numpy as np

from segwright.volumes.box import Array, Shape

_CHUNK_VOXELS = 2**20


def compact_ids(mask: Array) -> tuple[Array, Array]:
    """Return the sorted ids, starting with 0, and the mask relabelled 0..N, like `np.unique(return_inverse=True)`."""
    flat = np.ascontiguousarray(mask).ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    runs = flat[starts]  # run-length encoded, since sorting runs is faster than sorting voxels
    object_ids = np.unique(runs[runs != 0])
    indices = np.where(runs == 0, 0, np.searchsorted(object_ids, runs) + 1).astype(np.int32)
    return np.insert(object_ids, 0, 0), np.repeat(indices, np.diff(starts, append=len(flat))).reshape(mask.shape)


def id_type(largest: int) -> np.dtype[np.unsignedinteger]:
    """Return the dtype of a mask with ids up to `largest`."""
    return np.promote_types(np.min_scalar_type(largest), np.uint16)


def label_components(mask: Array, *, corners: bool = True) -> Array:
    """Label the connected regions of equal value: 26-connected in 3D, or 6-connected without `corners`."""
    from bioimage_cpp.segmentation import label

    return label(mask, connectivity=mask.ndim if corners else 1).astype(np.int32)


def count_voxels(labels: Array) -> Array:
    """Return the voxel count of each label, from 0 to the largest."""
    flat = labels.ravel()
    length = int(labels.max()) + 1
    step = 8 * _CHUNK_VOXELS
    return np.sum([np.bincount(flat[i : i + step], minlength=length) for i in range(0, flat.size, step)], axis=0)


def compute_moments(labels: Array, origin: Shape | None = None) -> Array:
    """Return each object's voxel count and coordinate sums, with shape (N + 1, 1 + ndim). Row 0 is zero.

    `origin` is the block's offset in the whole volume, so that the blocks' rows add up to the volume's rows.
    """
    flat = labels.ravel()
    result = np.zeros((int(labels.max()) + 1, 1 + labels.ndim))
    for first in range(0, flat.size, _CHUNK_VOXELS):
        foreground = first + np.flatnonzero(flat[first : first + _CHUNK_VOXELS])
        object_ids = flat[foreground].astype(np.intp)
        for column, weights in enumerate((None, *np.unravel_index(foreground, labels.shape))):
            result[:, column] += np.bincount(object_ids, weights, len(result))
    result[:, 1:] += result[:, :1] * (origin or 0)
    return result


def find_touching_voxels(ids: Array) -> Array:
    """Return a mask of the voxels that share a face with another object."""
    touching = np.zeros(ids.shape, bool)
    for axis in range(ids.ndim):
        lines = np.moveaxis(ids, axis, 0)
        is_boundary = (lines[1:] != lines[:-1]) & (lines[1:] > 0) & (lines[:-1] > 0)
        view = np.moveaxis(touching, axis, 0)
        view[1:] |= is_boundary
        view[:-1] |= is_boundary
    return touching
