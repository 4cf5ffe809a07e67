"""Sparse labels: how a file in `scribbles/` becomes a label with 0 for background and an ignore value for the rest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import scipy
from pydantic import BaseModel

from segwright.storage.text import read_json_as
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

FOLDER = "scribbles"
IGNORED = -1  # what the undrawn value becomes
_RIM_VOXELS = 3
_MIN_SLICE_VOXELS = 30


class ScribbleKeys(BaseModel, defer_build=True):
    """What `dataset.json` may declare beside `scribbles/`."""

    image_folder: str | None = None  # in place of `images/`
    objects: bool = False  # whether the values number objects
    whole: Literal["slices", "regions"] | None = None  # what is drawn completely, if no background is drawn


def read_scribble_keys(root: Path) -> ScribbleKeys:
    """Return what a data folder declares of its scribbles."""
    path = root / "dataset.json"
    remedy = "image_folder is a path, objects is true or false, and whole is slices or regions."
    return read_json_as(path, ScribbleKeys, remedy) if path.exists() else ScribbleKeys()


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

    def holds(self, label: Path) -> bool:
        """Return whether a label is one of these, and not a dense one beside them."""
        return self.folder in label.parents

    def decode(self, label: Volume) -> Volume:
        """Return a file's values as a label."""
        stored = label.array[0]
        is_drawn = (stored != self.undrawn) & (stored != IGNORED)
        is_foreground = is_drawn & (stored != self.background)
        is_known = is_drawn.copy()
        if self.whole_slices and is_drawn.any():
            is_known |= _find_drawn_slices(is_drawn)
        if self.whole_objects:
            is_known |= scipy.ndimage.maximum_filter(is_foreground, 2 * _RIM_VOXELS + 1, axes=find_plane(is_drawn))
        values = stored.astype(np.promote_types(stored.dtype, np.int8)) * is_foreground
        values[~is_known] = IGNORED
        return label.holding(values[None])


def _find_drawn_slices(is_drawn: Array) -> Array:
    """Return the voxels of the slices that are drawn on: single ones across any axes, or else all across one."""
    in_slices = np.zeros(is_drawn.shape, bool)
    for axis in range(3) if is_drawn.ndim == 3 else ():
        areas = np.moveaxis(is_drawn, axis, 0).sum((1, 2))
        beside = np.pad(areas, 1)
        is_single = (areas > 3 * np.maximum(beside[:-2], beside[2:])) & (areas >= _MIN_SLICE_VOXELS)
        np.moveaxis(in_slices, axis, 0)[is_single] = True
    if in_slices[is_drawn].all():
        return in_slices
    return np.broadcast_to(is_drawn.any(find_plane(is_drawn), keepdims=True), is_drawn.shape)


def find_plane(is_drawn: Array) -> tuple[int, ...]:
    """Return the two axes along which the drawing changes least, which span the slices that were drawn on."""
    changes = [np.count_nonzero(np.diff(is_drawn, axis=axis)) for axis in range(is_drawn.ndim)]
    lengthy = [axis for axis in np.argsort(changes).tolist() if is_drawn.shape[axis] > 1]
    return tuple(sorted(lengthy[:2]))


def find_nearest_values(label: Array, is_drawn: Array, spacing: tuple[float, ...]) -> Array:
    """Return for each voxel the value of the nearest drawn one."""
    return label[*scipy.ndimage.distance_transform_edt(~is_drawn, spacing, return_distances=False, return_indices=True)]
