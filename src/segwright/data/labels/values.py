"""Decode a mask's values or colours to integers, and renumber them."""

from pathlib import Path

import numpy as np

from segwright.data.images.grids import NAME_AXES_REMEDY
from segwright.data.images.loading import drop_opaque_alpha
from segwright.errors import InputError
from segwright.volumes.box import Array
from segwright.volumes.reading import read_label
from segwright.volumes.volume import Volume

COLOUR_OFFSET = 1 << 24  # a colour is COLOUR + 0xRRGGBB. A grey keeps its level, so it is the same value in any file
THRESHOLD_REMEDY = "--set threshold=VALUE"
_BLOCK_VOXELS = 1 << 22


def read_mask(path: Path, *, threshold: float | None = None, remedy: str = THRESHOLD_REMEDY) -> Volume:
    """Return the mask in a file as one channel of integers, binarised at `threshold` if that is set."""
    return decode_mask(read_label(path), path, threshold, None, remedy)


def decode_mask(volume: Volume, path: Path, threshold: float | None, ignore: int | None, remedy: str) -> Volume:
    """Return a mask as one channel of integers. Thresholding keeps `ignore`. `remedy` says how to set a threshold."""
    if getattr(volume.header, "may_be_slices", False):
        raise InputError(f"{path}: its {volume.channels} planes may be slices or colours. {NAME_AXES_REMEDY}")
    array = drop_opaque_alpha(volume.array)
    if len(array) == 4 and array.dtype == np.uint8:  # annotated on a transparent layer
        array = array[:3] * (array[3] > 0) if array[:3].any() else array[3:]
    if len(array) == 3 and array.dtype == np.uint8:
        array = _pack_colours(array) if threshold is None else array.max(0, keepdims=True)
    if len(array) != 1:
        slices = f" If they are slices: {NAME_AXES_REMEDY}" if len(volume.shape) == 2 else ""
        raise InputError(f"{path}: has {len(array)} channels. Save the mask as one channel of label values.{slices}")
    if threshold is not None:
        above = (array > threshold).view(np.uint8)
        return volume.holding(above if ignore is None else np.where(array == ignore, np.int32(ignore), above))
    if array.dtype.kind == "f":
        array = np.nan_to_num(array, posinf=0, neginf=0)
        rounded = np.rint(array)
        error = np.abs(array - rounded)
        if error.max() > 0.01:  # scaled integers are a little off
            raise InputError(
                f"{path}: holds values that are not whole numbers, such as {array.flat[error.argmax()]:.4g}. "
                f"If it is one class, make all above a value foreground: {remedy}."
            )
        array = rounded.astype(smallest_type(int(rounded.min()), int(rounded.max())))
    return volume.holding(array)


def value_name(value: int) -> str:
    """Return a label value as the user knows it: a number, or a colour such as `#ff0000`."""
    return f"#{value - COLOUR_OFFSET:06x}" if COLOUR_OFFSET <= value < 2 * COLOUR_OFFSET else str(value)


def smallest_type(low: int, high: int) -> np.dtype[np.integer]:
    """Return the smallest integer type that holds both values."""
    kinds = (np.uint8, np.uint16, np.int16, np.int32)
    return np.dtype(next((k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max), np.int64))


def unique_values(mask: Array) -> list[int]:
    """Return a mask's sorted unique values. For speed, only the first voxel of each run is sorted."""
    flat = mask.ravel("K")
    found = {int(flat[0])}
    for start in range(0, len(flat), _BLOCK_VOXELS):
        part = flat[start : start + _BLOCK_VOXELS + 1]
        found.update(np.unique(part[1:][part[1:] != part[:-1]]).tolist())
    return sorted(found)


def index_type(count: int) -> np.dtype[np.integer]:
    """Return the smallest type that PyTorch supports for `count` indices, with its largest value left free."""
    return np.dtype(next(kind for kind in (np.uint8, np.int16, np.int32) if count <= np.iinfo(kind).max))


def map_values(mask: Array, table: dict[int, int], dtype: np.dtype[np.integer] | None = None) -> Array:
    """Return the mask with each value replaced by its entry in `table`, which must cover every value."""
    dtype = dtype or index_type(len(table))
    if all(key == value for key, value in table.items()):
        return np.ascontiguousarray(mask, dtype)
    keys = np.array(sorted(table))
    values = np.array([table[key] for key in keys], dtype)
    result = np.empty(mask.shape, dtype)
    rows = max(_BLOCK_VOXELS // mask[0].size, 1)
    for start in range(0, len(mask), rows):
        result[start : start + rows] = values[np.searchsorted(keys, mask[start : start + rows])]
    return result


def palette_values(palette: Array) -> Array:
    """Return the label value of each colour in a palette of shape (entries, 3)."""
    return _pack_colours(palette[:, :3].T)[0]


def _pack_colours(rgb: Array) -> Array:
    red, green, blue = rgb.astype(np.int32)
    grey = (red == green) & (red == blue)
    return rgb[:1] if grey.all() else np.where(grey, red, COLOUR_OFFSET + (red << 16) + (green << 8) + blue)[None]


def renumber_values(mask: Array, values: dict[int, int], path: Path) -> Array:
    """Return the mask with its values mapped through `values`. Refuse a mask with a value that is not mapped."""
    unnamed = [value for value in unique_values(mask) if value not in values]
    if unnamed:
        raise InputError(f"{path}: holds the value {unnamed[0]}, which has no name. Give it one in dataset.json.")
    return map_values(mask, values, smallest_type(min(values.values()), max(values.values())))
