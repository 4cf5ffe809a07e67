"""Renumber the object ids in an instance mask."""

import numpy as np

from segwright.volumes.box import Array
from segwright.volumes.ids import compact_ids, label_components

IGNORED_ID = -1  # the id of voxels that count for nothing: the ignore label, and padding
FILLED_SHARE = 0.9  # objects that hold more than this share of an image fill it, as neurons do


def renumber_objects(mask: Array, ignore: int | None, *, cut: bool = False) -> Array:
    """Return the mask with small ids, each odd or even as the user's was, which gives a synapse its sides."""
    values, indices = compact_ids(mask)
    skipped = (values == ignore) & (values != 0)
    is_odd = (values % 2).astype(np.int32)
    # A mask of one value, or one that was cut from a larger volume, has an object for each connected piece.
    if cut or np.count_nonzero(~skipped) == 2:
        pieces = label_components(indices)
        ids = 2 * pieces - is_odd[indices]
    else:
        ids = (2 * np.arange(len(values), dtype=np.int32) - is_odd)[indices]
    if ignore is not None:
        ids[mask == ignore] = IGNORED_ID
    return ids
