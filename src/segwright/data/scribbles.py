"""Sparse labels: how a file in `scribbles/` becomes a label with 0 for background and an ignore value for the rest."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy

from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

FOLDER = "scribbles"
IGNORED = -1  # what the undrawn value becomes
_RIM_VOXELS = 3
_MIN_SLICE_VOXELS = 30


@dataclass(frozen=True)
class Scribbles:
    """The conventions of one folder of sparse labels."""

    folder: Path
    undrawn: int
    background: int = 0
    """The value with which background is drawn."""
    whole_slices: bool = False
    """Whether a slice that is drawn on is drawn completely, so that its undrawn voxels are background."""
    whole_objects: bool = False
    """Whether an object that is drawn is drawn completely, so that a rim around it is background."""
    are_objects: bool = False
    """Whether the values number objects."""

    def decode(self, label: Volume) -> Volume:
        """Return a file's values as a label."""
        stored = label.array[0]
        is_drawn = stored != self.undrawn
        is_foreground = is_drawn & (stored != self.background)
        is_known = is_drawn.copy()
        for axis in range(3) if self.whole_slices and stored.ndim == 3 else ():
            np.moveaxis(is_known, axis, 0)[find_drawn_slices(is_drawn, axis)] = True
        if self.whole_objects:
            is_known |= scipy.ndimage.maximum_filter(is_foreground, 2 * _RIM_VOXELS + 1, axes=_find_plane(is_drawn))
        values = stored.astype(np.promote_types(stored.dtype, np.int8)) * is_foreground
        values[~is_known] = IGNORED
        return label.holding(values[None])


def find_drawn_slices(is_drawn: Array, axis: int) -> Array:
    """Return the indices of the slices across an axis on which far more is drawn than on their neighbours."""
    areas = np.moveaxis(is_drawn, axis, 0).sum((1, 2))
    beside = np.pad(areas, 1)
    return np.flatnonzero((areas > 3 * np.maximum(beside[:-2], beside[2:])) & (areas >= _MIN_SLICE_VOXELS))


def _find_plane(is_drawn: Array) -> tuple[int, ...]:
    """Return the two axes along which the drawing changes least, which span the slices that were drawn on."""
    changes = [np.count_nonzero(np.diff(is_drawn, axis=axis)) for axis in range(is_drawn.ndim)]
    lengthy = [axis for axis in np.argsort(changes).tolist() if is_drawn.shape[axis] > 1]
    return tuple(sorted(lengthy[:2]))


def find_nearest_values(label: Array, is_drawn: Array, spacing: tuple[float, ...]) -> Array:
    """Return for each voxel the value of the nearest drawn one."""
    return label[*scipy.ndimage.distance_transform_edt(~is_drawn, spacing, return_distances=False, return_indices=True)]
