"""The Orientation tag of TIFF and EXIF, which says how stored rows and columns are rotated or mirrored for display."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from segwright.volumes.base import AnyVolume, LazyVoxels, Voxels
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.header import get_header

ORIENTATIONS = range(2, 9)  # the tag's values that rotate or mirror an image
SWAPS_AXES = (5, 6, 7, 8)
_REVERSES_ROWS = (3, 4, 6, 7)
_REVERSES_COLUMNS = (2, 3, 7, 8)


def invert_orientation(orientation: int) -> int:
    """Return the tag's value that takes an upright image back to its stored order."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def orient_array(array: Array, orientation: int) -> Array:
    """Return a view with the last two axes rotated or mirrored as the tag specifies."""
    if orientation in _REVERSES_ROWS:
        array = array[..., ::-1, :]
    if orientation in _REVERSES_COLUMNS:
        array = array[..., ::-1]
    return array.swapaxes(-1, -2) if orientation in SWAPS_AXES else array


def _read_oriented(stored: Voxels, orientation: int, key: tuple[slice, ...]) -> Array:
    """Return a box of the reoriented planes, reading only the stored box that it comes from."""
    box = Box.from_key(_swap_last_two(key) if orientation in SWAPS_AXES else key, stored.shape)
    for axis, reversing in enumerate((_REVERSES_ROWS, _REVERSES_COLUMNS), start=len(key) - 2):
        if orientation in reversing:
            box = box.along(axis, stored.shape[axis] - box.stop[axis], stored.shape[axis] - box.start[axis])
    return np.ascontiguousarray(orient_array(stored[box.slices], orientation))


def orient_volume(volume: AnyVolume, orientation: int) -> AnyVolume:
    """Return a (z,) y, x volume with its planes reoriented, and its in-plane spacing swapped to match."""
    if orientation not in ORIENTATIONS:
        return volume
    stored = volume.voxels
    shape = _swap_last_two(stored.shape) if orientation in SWAPS_AXES else stored.shape
    lazy = LazyVoxels(shape, stored.dtype, partial(_read_oriented, stored, orientation), getattr(stored, "grain", 1))
    voxels = orient_array(stored, orientation) if isinstance(stored, np.ndarray) else lazy
    if orientation not in SWAPS_AXES:
        return replace(volume, voxels=voxels)
    header = get_header(volume)
    former = header.former_spacing and _swap_last_two(header.former_spacing)
    header = replace(header, scales=_swap_last_two(header.scales), former_spacing=former)
    spacing = _swap_last_two(volume.spacing) if volume.unit == "mm" else None
    return replace(volume.from_spacing(voxels, spacing), header=header)


def _swap_last_two(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*values[:-2], *values[:-3:-1])
