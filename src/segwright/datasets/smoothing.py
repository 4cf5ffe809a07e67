"""Telling a mask of classes from one that was smoothed, or that numbers objects."""

from collections.abc import Collection

import numpy as np

from segwright.datasets.labels import MAX_CLASSES
from segwright.datasets.masks import THRESHOLD, distinct, looked_up
from segwright.errors import InputError
from segwright.volumes.box import Array

_SMOOTHED_VALUES = 6
_SMOOTHED_CHORD = 2.0


def require_classes(mask: Array, declared: Collection[int], where: object, *, remedy: str = THRESHOLD) -> None:
    """Interpolation and JPEG leave many in-between values, nearly all in specks or lines one voxel thick."""
    values = distinct(mask)
    require_few(where, len(values), remedy=remedy)
    between = [index for index, value in enumerate(values[1:-1], 1) if value not in declared]
    if len(between) < _SMOOTHED_VALUES:
        return
    indices = looked_up(mask.squeeze(), {value: index for index, value in enumerate(values)})
    thin = (chords(indices, np.bincount(indices.ravel()))[between].min(1) < _SMOOTHED_CHORD).sum()
    if thin >= max(_SMOOTHED_VALUES, 0.8 * len(between)):
        raise InputError(
            f"{where}: looks smoothed or JPEG-compressed: it holds {len(values)} values from {values[0]} to "
            f"{values[-1]}, most of them in thin traces. If it is one class, make all above a value foreground: "
            f"{remedy.replace('VALUE', str(min(values[-1], 255) // 2))}. Or name the classes in dataset.json."
        )


def require_few(where: object, values: int, *, remedy: str = THRESHOLD) -> None:
    if values > MAX_CLASSES + 1:
        raise InputError(
            f"{where}: holds {values} different label values, and the limit is {MAX_CLASSES} classes. If they number "
            f"the objects, or the mask was smoothed, make all above a value one class: {remedy}."
        )


def chords(indices: Array, voxels: Array) -> Array:
    """Shape (indices, axes): the mean length of each index's runs. `voxels` counts each index."""
    runs = []
    for axis in range(indices.ndim):
        lines = np.moveaxis(indices, axis, 0)
        starts = np.concatenate([lines[0].ravel(), lines[1:][lines[1:] != lines[:-1]]])
        runs.append(np.bincount(starts, minlength=len(voxels)))
    return voxels[:, None] / np.transpose(runs)
