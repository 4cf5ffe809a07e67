"""Read, check and renumber a mask's values: classes, colours, the ids of objects, or the levels of a soft label."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from segwright.data.description import MAX_CLASSES
from segwright.data.images.grids import NAME_THE_AXES
from segwright.data.images.loading import drop_opaque_alpha, is_grey
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array, Box
from segwright.volumes.ids import compact_ids, count_voxels, label_components
from segwright.volumes.reading import read_label
from segwright.volumes.volume import Volume

COLOUR = 1 << 24  # a colour is COLOUR + 0xRRGGBB. A grey keeps its level, and so is the same label in any file
THRESHOLD = "--set threshold=VALUE"
_BLOCK_VOXELS = 1 << 22
OPAQUE = 254  # a soft label's level where all is foreground. 255 stays free for what counts for nothing
IGNORED_ID = -1  # the id of voxels that count for nothing: the ignore label, and padding
FILLED_SHARE = 0.9  # objects that hold more than this share of an image fill it, as neurons do
_SMOOTHED_VALUES = 6
_SMOOTHED_CHORD = 2.0


def read_mask(path: Path, *, threshold: float | None = None, remedy: str = THRESHOLD) -> Volume:
    """Return the mask in a file as one channel of integers, which are 1 above any `threshold` and 0 elsewhere."""
    return decode_mask(read_label(path), path, threshold, None, remedy)


def decode_mask(volume: Volume, path: Path, threshold: float | None, ignore: int | None, remedy: str) -> Volume:
    """Return a mask as one channel of integers. A threshold spares `ignore`, and `remedy` says how to set one."""
    if getattr(volume.header, "may_be_slices", False):
        raise InputError(f"{path}: its {volume.channels} planes may be slices or colours. {NAME_THE_AXES}")
    array = drop_opaque_alpha(volume.array)
    if len(array) == 4 and array.dtype == np.uint8:  # drawn on a transparent layer
        array = array[:3] * (array[3] > 0) if array[:3].any() else array[3:]
    if len(array) == 3 and array.dtype == np.uint8:
        array = _pack_colours(array) if threshold is None else array.max(0, keepdims=True)
    if len(array) != 1:
        slices = f" If they are slices: {NAME_THE_AXES}" if len(volume.shape) == 2 else ""
        raise InputError(f"{path}: has {len(array)} channels. Save the mask as one channel of label values.{slices}")
    if threshold is not None:
        above = (array > threshold).view(np.uint8)
        return volume.holding(above if ignore is None else np.where(array == ignore, np.int32(ignore), above))
    if array.dtype.kind == "f":
        array = np.nan_to_num(array, posinf=0, neginf=0)
        whole = np.rint(array)
        error = np.abs(array - whole)
        if error.max() > 0.01:  # scaled integers are a little off
            raise InputError(
                f"{path}: holds values that are not whole numbers, such as {array.flat[error.argmax()]:.4g}. "
                f"If it is one class, make all above a value foreground: {remedy}."
            )
        array = whole.astype(smallest_type(int(whole.min()), int(whole.max())))
    return volume.holding(array)


def value_name(value: int) -> str:
    """Return a label value as the user knows it: a number, or a colour such as `#ff0000`."""
    return f"#{value - COLOUR:06x}" if COLOUR <= value < 2 * COLOUR else str(value)


def smallest_type(low: int, high: int) -> np.dtype[np.integer]:
    """Return the smallest integer type that holds both values."""
    kinds = (np.uint8, np.uint16, np.int16, np.int32)
    return np.dtype(next((k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max), np.int64))


def unique_values(mask: Array) -> list[int]:
    """Return the values in a mask, in order. Every value starts a run, so only those voxels need sorting."""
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
    """Return the mask with each value replaced by its entry in the table, which must have them all."""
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
    return rgb[:1] if grey.all() else np.where(grey, red, COLOUR + (red << 16) + (green << 8) + blue)[None]


def renumber_values(mask: Array, values: dict[int, int], path: Path) -> Array:
    """Return the mask with each value replaced by its new one. A value that has none is refused."""
    unnamed = [value for value in unique_values(mask) if value not in values]
    if unnamed:
        raise InputError(f"{path}: holds the value {unnamed[0]}, which has no name. Give it one in dataset.json.")
    return map_values(mask, values, smallest_type(min(values.values()), max(values.values())))


def read_matte(path: Path, box: Box | None = None) -> Volume:
    """Return a grey image or an alpha channel as levels up to `OPAQUE`. Integers span their type, floats 0 to 1."""
    volume = read_label(path).cropped(box)
    array = drop_opaque_alpha(volume.array)
    if len(array) not in (1, 2, 4) and not is_grey(array):
        raise InputError(f"{path}: is in colour, with no alpha channel. Save the matte in grey.")
    alpha = array[-1:] / np.float32(np.iinfo(array.dtype).max if array.dtype.kind == "u" and array.max() > 1 else 1)
    if not -0.01 <= alpha.min() <= alpha.max() <= 1.01:
        raise InputError(f"{path}: holds {array.min():g} to {array.max():g}. Save a matte as 0 to 1, uint8 or uint16.")
    return volume.holding(np.rint(alpha.clip(0, 1) * OPAQUE).astype(np.uint8))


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


def require_sharp(
    mask: Array, declared: Collection[int], where: object, *, remedy: str = THRESHOLD, are_classes: bool = False
) -> None:
    """Refuse a mask that was interpolated or saved as JPEG, which leaves many values in specks and thin lines."""
    values = unique_values(mask)
    if are_classes:
        require_few_values(where, values, remedy=remedy)
    between = [value for value in values[1:-1] if value not in declared and value]
    if len(between) < _SMOOTHED_VALUES:
        return
    ids, indices = compact_ids(mask.squeeze())
    voxels = count_voxels(indices)
    thin = (measure_chords(indices, voxels)[np.searchsorted(ids[1:], between) + 1].min(1) < _SMOOTHED_CHORD).sum()
    # A smoothed mask keeps most of its voxels at its two ends. Tiny objects do not, and classes may not be tiny.
    has_bulk = len(values) < 256 or np.sort(voxels)[-2] > 20 * np.median(voxels)
    if (are_classes or has_bulk) and thin >= max(_SMOOTHED_VALUES, 0.8 * len(between)):
        raise InputError(
            f"{where}: looks smoothed or JPEG-compressed: it holds {len(values)} values up to "
            f"{value_name(values[-1])}, most in thin traces. Name the classes in dataset.json, or if it is one class, "
            f"make all above a value foreground: {remedy.replace('VALUE', str(min(values[-1], 255) // 2))}."
        )


def require_few_values(where: object, values: Collection[int], *, remedy: str = THRESHOLD) -> None:
    """Refuse more label values than there may be classes."""
    if len(values) > MAX_CLASSES + 1:
        kind = "colours, each one label" if COLOUR <= max(values) < 2 * COLOUR else "label values"
        raise InputError(
            f"{where}: holds {len(values)} different {kind} ({format_list(map(value_name, sorted(values)), 3)}), and "
            f"the limit is {MAX_CLASSES} classes. If they number objects, give --task instances. If the mask was "
            f"smoothed, make all above a value one class: {remedy}."
        )


def measure_chords(indices: Array, voxels: Array) -> Array:
    """Return the mean length of each index's runs, shaped (indices, axes). `voxels` counts each index."""
    runs = []
    for axis in range(indices.ndim):
        lines = np.moveaxis(indices, axis, 0)
        starts = np.concatenate([lines[0].ravel(), lines[1:][lines[1:] != lines[:-1]]])
        runs.append(np.bincount(starts, minlength=len(voxels)))
    return voxels[:, None] / np.maximum(np.transpose(runs), 1)
