"""Renumber the object ids in an instance mask."""

import numpy as np

from segwright.volumes.box import Array
from segwright.volumes.ids import compact_ids, label_components

IGNORED_ID = -1  # the id of ignored voxels: the ignore label and padding
FILLED_FRACTION = 0.9  # objects that cover more than this fraction of an image fill it, as neurons do


def renumber_objects(mask: Array, ignore: int | None, *, cut: bool = False) -> Array:
    """Return the mask with small ids. Parity is kept, because it distinguishes the two sides of a synapse."""
    values, indices = compact_ids(mask)
    skipped = (values == ignore) & (values != 0)
    is_odd = (values % 2).astype(np.int32)
    # In a binary mask, or a mask cut from a larger volume, each connected component is an object.
    if cut or np.count_nonzero(~skipped) == 2:
        components = label_components(indices)
        ids = 2 * components - is_odd[indices]
    else:
        ids = (2 * np.arange(len(values), dtype=np.int32) - is_odd)[indices]
    if ignore is not None:
        ids[mask == ignore] = IGNORED_ID
    return ids
