"""Detect masks that interpolation or JPEG compression has smoothed."""

from collections.abc import Collection

import numpy as np

from segwright.data.description import MAX_CLASSES
from segwright.data.labels.values import COLOUR_OFFSET, THRESHOLD_REMEDY, unique_values, value_name
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array
from segwright.volumes.ids import compact_ids, count_voxels

_MIN_SMOOTHED_VALUES = 6
_MAX_THIN_CHORD = 2.0


def require_sharp(
    mask: Array, declared: Collection[int], where: object, *, remedy: str = THRESHOLD_REMEDY, are_classes: bool = False
) -> None:
    """Refuse a mask that was interpolated or saved as JPEG, which leaves many values in specks and thin lines."""
    values = unique_values(mask)
    if are_classes:
        require_few_values(where, values, remedy=remedy)
    between = [value for value in values[1:-1] if value not in declared and value]
    if len(between) < _MIN_SMOOTHED_VALUES:
        return
    ids, indices = compact_ids(mask.squeeze())
    voxels = count_voxels(indices)
    chords = measure_chords(indices, voxels)[np.searchsorted(ids[1:], between) + 1]
    is_flat = (indices.ndim == 3) & (chords[:, 1:].min(1) >= 2 * _MAX_THIN_CHORD) & (not are_classes)  # in one frame
    thin = ((chords.min(1) < _MAX_THIN_CHORD) & ~is_flat).sum()
    # Unlike a mask of tiny objects, a smoothed mask is mostly its two extreme values. Classes may not be tiny.
    has_bulk = len(values) < 256 or np.sort(voxels)[-2] > 20 * np.median(voxels)
    if (are_classes or has_bulk) and thin >= max(_MIN_SMOOTHED_VALUES, 0.8 * len(between)):
        raise InputError(
            f"{where}: looks smoothed or JPEG-compressed: it holds {len(values)} values up to "
            f"{value_name(values[-1])}, most in thin traces. Name the classes in dataset.json, or if it is one class, "
            f"make all above a value foreground: {remedy.replace('VALUE', str(min(values[-1], 255) // 2))}."
        )


def require_few_values(where: object, values: Collection[int], *, remedy: str = THRESHOLD_REMEDY) -> None:
    """Refuse more label values than the maximum number of classes."""
    if len(values) > MAX_CLASSES + 1:
        kind = "colours, each one label" if COLOUR_OFFSET <= max(values) < 2 * COLOUR_OFFSET else "label values"
        raise InputError(
            f"{where}: holds {len(values)} different {kind} ({format_list(map(value_name, sorted(values)), 3)}), and "
            f"the limit is {MAX_CLASSES} classes. If they number objects, give --task instances. If the mask was "
            f"smoothed, make all above a value one class: {remedy}."
        )


def measure_chords(indices: Array, voxels: Array) -> Array:
    """Return the mean run length of each index, shaped (indices, axes). `voxels` is the voxel count of each index."""
    runs = []
    for axis in range(indices.ndim):
        lines = np.moveaxis(indices, axis, 0)
        starts = np.concatenate([lines[0].ravel(), lines[1:][lines[1:] != lines[:-1]]])
        runs.append(np.bincount(starts, minlength=len(voxels)))
    return voxels[:, None] / np.maximum(np.transpose(runs), 1)
