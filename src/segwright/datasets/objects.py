"""Labels that number objects, and how they are told from those that name classes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from segwright.datasets.description import Description
from segwright.datasets.labels import MAX_CLASSES
from segwright.datasets.masks import distinct
from segwright.volumes.box import Array
from segwright.volumes.ids import compact, components, moments, sizes

NOT_COUNTED = -1
"""The id of voxels that count for nothing: the ignore label, and padding."""

FILLED = 0.9
"""Objects that hold more than this share of an image fill it, as neurons do."""

_FIRST_CASES, _MOST_CASES = 3, 12
_SEVERAL, _MANY = 4, 20
_MOST_VOXELS = 2**23
_IN_ONE_PIECE = 0.85
_ALIKE = 4  # the upper quartile of the sizes over the lower
_WANDERING = 0.15  # of an image's side
_LARGEST_CLASS_VALUE = 2**16


def as_objects(mask: Array, ignore: int | None, *, cut: bool = False) -> Array:
    """Small ids that are odd or even as the user's were, which is what gives a synapse its sides.

    A mask of one value has an object for each connected piece. So has one that was `cut` from a larger volume.
    """
    values, places = compact(mask)
    skipped = (values == ignore) & (values != 0)
    is_odd = (values % 2).astype(np.int32)
    if cut or np.count_nonzero(~skipped) == 2:
        pieces = components(places)
        ids = 2 * pieces - is_odd[places]
    else:
        ids = (2 * np.arange(len(values), dtype=np.int32) - is_odd)[places]
    if ignore is not None:
        ids[mask == ignore] = NOT_COUNTED
    return ids


@dataclass(frozen=True)
class _Parts:
    """The values of one label."""

    values: Array
    centres: Array
    """From 0 to 1 along each axis."""
    voxels: Array
    whole: Array
    """Whether each is one piece, but for specks."""
    filled: float


def may_number_objects(description: Description) -> bool:
    """Labels whose values have names are classes."""
    return not (description.classes or description.named or description.drawn or description.overlap)


def numbers_objects(masks: Iterable[Array], ignore: int | None) -> bool:
    """Whether those labels clearly number objects. No more are taken from the iterable than it needs."""
    found = []
    for number, mask in enumerate(islice(masks, _MOST_CASES), 1):
        if (count := len(set(distinct(mask)) - {0, ignore})) > MAX_CLASSES:
            return True
        found += [_parts(mask, ignore)] if count >= _SEVERAL else []
        if number == _FIRST_CASES and not found:
            break
    if not found:
        return False
    most = max(found, key=lambda parts: len(parts.values))
    if len(most.values) >= _MANY and most.filled > FILLED and np.mean(most.whole) > 0.5:
        return True
    spread = np.median([np.divide(*np.percentile(parts.voxels, [75, 25])) for parts in found])
    if np.concatenate([parts.whole for parts in found]).mean() < _IN_ONE_PIECE:
        return False
    if len(most.values) >= _MANY and most.values.max() > _LARGEST_CLASS_VALUE:
        return True
    if len(found) < _FIRST_CASES:
        is_counted = most.values[-1] - most.values[0] < len(most.values) / _IN_ONE_PIECE
        return bool(len(most.values) >= _MANY and is_counted and spread < _ALIKE)
    return bool(len(most.values) >= 2 * _SEVERAL and spread < _ALIKE and _do_not_recur(found))


def _parts(mask: Array, ignore: int | None) -> _Parts:
    step = math.ceil((mask.size / _MOST_VOXELS) ** (1 / mask.ndim))
    mask = mask[(slice(None, None, step),) * mask.ndim]
    values, places = compact(mask)
    sums, pieces = moments(places), components(places)
    owners, largest = np.zeros(pieces.max() + 1, np.int32), np.zeros(len(values), np.int64)
    owners[pieces] = places
    np.maximum.at(largest, owners, sizes(pieces))
    kept = (values != 0) & (values != ignore)
    voxels, counted = sums[kept, 0], mask.size - sums[values == ignore, 0].sum()
    centres = sums[kept, 1:] / voxels[:, None] / mask.shape
    return _Parts(values[kept], centres, voxels, largest[kept] > 0.9 * voxels, voxels.sum() / max(counted, 1))


def _do_not_recur(found: list[_Parts]) -> bool:
    """Organs, teeth and vertebrae keep their place beside their neighbours in every case. Numbered cells do not."""
    steps: dict[tuple[int, int], list[Array]] = {}
    for parts in found:
        for first, second, step in zip(parts.values, parts.values[1:], np.diff(parts.centres, axis=0), strict=False):
            steps.setdefault((first, second), []).append(step[-2:])
    recurring = [np.std(each, axis=0, ddof=1).max() for each in steps.values() if len(each) > 1]
    if not recurring or len(recurring) < 0.1 * len(steps):
        return True
    return bool(np.median(recurring) > _WANDERING)
