"""Marks as a mask, so that the planner can measure them and patches can be placed on them."""

from collections.abc import Mapping

import numpy as np

from segwright.data.description import name_key
from segwright.data.marks import Marks
from segwright.data.masks import smallest_type
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_REACH = 32
_MOST_POINTS = 300


def boxes_painted(marks: Marks, image: Volume, classes: Mapping[str, tuple[int, ...]]) -> Array:
    """The smaller over the larger."""
    values = {name_key(name): own[0] for name, own in classes.items()}
    mask = np.zeros(image.shape, smallest_type(0, max(values.values(), default=0)))
    for index in np.argsort(-np.ptp(marks.ends, axis=1).prod(1)):
        low, high = np.floor(marks.ends[index, 0]).astype(int), np.ceil(marks.ends[index, 1]).astype(int)
        mask[tuple(map(slice, low, high))] = values[name_key(marks.names[index])]
    return mask


def points_painted(marks: Marks, image: Volume) -> Array:
    """As balls, as large as the things that the points lie on."""
    mask = np.zeros(image.shape, np.uint8)
    if not len(marks):
        return mask
    points, last = np.minimum(marks.centres.astype(int), np.array(image.shape) - 1), np.array(image.shape) - 1
    steps = np.where(last > 0, np.array(image.spacing), np.inf)
    steps /= steps.min()
    radius = _radius(points, image, steps)
    reach = (radius / steps).astype(int)
    offsets = np.argwhere(np.ones(2 * reach + 1)) - reach
    for offset in offsets[np.linalg.norm(offsets * np.nan_to_num(steps, posinf=0), axis=1) <= radius]:
        mask[tuple((points + offset).clip(0, last).T)] = 1
    return mask


def _radius(points: Array, image: Volume, steps: Array) -> float:
    """Where the mean image round a point has lost half its contrast, but within half the way to its neighbour."""
    from scipy.spatial import KDTree

    some, last = points[:: len(points) // _MOST_POINTS + 1], np.array(image.shape) - 1
    rays = np.eye(len(last), dtype=int)[steps < 1.5]
    places = some[:, None, None] + np.concatenate([rays, -rays])[:, None] * np.arange(_REACH)[:, None]
    profile = image.array[:, *np.moveaxis(places.clip(0, last), -1, 0)].mean((1, 2))
    contrast = np.linalg.norm(profile - profile[:, _REACH // 2 :].mean(1, keepdims=True), axis=0)
    radius = float(np.flatnonzero(contrast >= contrast[: _REACH // 2].max() / 2).clip(max=_REACH // 2).max() + 0.5)
    scaled = points * np.nan_to_num(steps, posinf=0)
    apart = np.median(KDTree(scaled).query(scaled, [2])[0]) if len(points) > 1 else np.inf
    return max(min(radius, apart / 2), 1)
