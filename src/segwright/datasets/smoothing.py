"""Telling a mask of classes from one that was smoothed, or that numbers objects."""

from collections.abc import Collection

import numpy as np

from segwright.datasets.labels import MAX_CLASSES
from segwright.datasets.masks import COLOUR, THRESHOLD, distinct, looked_up, value_name
from segwright.errors import InputError, some
from segwright.volumes.box import Array

_SMOOTHED_VALUES = 6
_SMOOTHED_CHORD = 2.0


def require_classes(mask: Array, declared: Collection[int], where: object, *, remedy: str = THRESHOLD) -> None:
    """Interpolation and JPEG leave many in-between values, nearly all in specks or lines one voxel thick."""
    values = distinct(mask)
    require_few(where, values, remedy=remedy)
    between = [index for index, value in enumerate(values[1:-1], 1) if value not in declared]
    if len(between) < _SMOOTHED_VALUES:
        return
    indices = looked_up(mask.squeeze(), {value: index for index, value in enumerate(values)})
    thin = (chords(indices, np.bincount(indices.ravel()))[between].min(1) < _SMOOTHED_CHORD).sum()
    if thin >= max(_SMOOTHED_VALUES, 0.8 * len(between)):
        raise InputError(
            f"{where}: looks smoothed or JPEG-compressed: it holds {len(values)} values up to "
            f"{value_name(values[-1])}, most of them in thin traces. If it is one class, make all above a value "
            f"foreground: {remedy.replace('VALUE', str(min(values[-1], 255) // 2))}. Or name the classes in "
            "dataset.json."
        )


def require_few(where: object, values: Collection[int], *, remedy: str = THRESHOLD) -> None:
    if len(values) > MAX_CLASSES + 1:
        kind = "colours, each one label" if COLOUR <= max(values) < 2 * COLOUR else "label values"
        raise InputError(
            f"{where}: holds {len(values)} different {kind} ({some(map(value_name, sorted(values)), 3)}), and the "
            f"limit is {MAX_CLASSES} classes. If they number the objects, or the mask was smoothed, make all above a "
            f"value one class: {remedy}."
        )


def chords(indices: Array, voxels: Array) -> Array:
    """Shape (indices, axes): the mean length of each index's runs. `voxels` counts each index."""
    runs = []
    for axis in range(indices.ndim):
        lines = np.moveaxis(indices, axis, 0)
        starts = np.concatenate([lines[0].ravel(), lines[1:][lines[1:] != lines[:-1]]])
        runs.append(np.bincount(starts, minlength=len(voxels)))
    return voxels[:, None] / np.transpose(runs)
