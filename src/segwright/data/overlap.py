"""Several masks of one case as one label: by value if they keep apart, and with a bit for each if they overlap."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.description import Description
from segwright.data.grids import NAME_THE_AXES
from segwright.data.masks import smallest_type
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array, Shape
from segwright.volumes.volume import Volume

MAX_OVERLAPPING = 24
IGNORED_BITS = -1
"""The ignore label's value where the others are bits."""

_SLIGHT = 0.02  # of the smaller mask: neighbours that were drawn apart share some of their rims
log = logging.getLogger(__name__)


class OverlapFound(Exception):
    """The labels have to be read again, with `Description.overlap` set."""


def has_mask_channels(label: Volume) -> bool:
    """As opposed to one channel, or to colours."""
    if label.channels == 1 or getattr(label.header, "in_colour", False):
        return False
    return hasattr(label.header, "in_colour") or not label.looks_like_colours


def from_channels(
    path: Path, label: Volume, description: Description, threshold: float | None
) -> Iterator[tuple[int, Array]]:
    """The channels are the classes in the order of their values. A first one that is all the rest is the background."""
    masks = label.array > (threshold or 0)
    if threshold is None and (
        odd := [c for c, channel in enumerate(label.array) if len(np.unique(channel[masks[c]])) > 1]
    ):
        raise InputError(
            f"{path}: has {label.channels} channels, and channel {odd[0]} holds the values "
            f"{format_list(np.unique(label.array[odd[0]]))}. Each channel of a label is one mask, of 0 and one other value."
            + f" If they are slices: {NAME_THE_AXES}"
            * (len(label.shape) == 2)
        )
    values = sorted(description.values)
    is_one_hot = len(masks) != len(values) and np.array_equal(masks[0], ~masks[1:].any(0))
    if not values:
        _require_alike(path, is_one_hot, description.one_hot)
    masks = masks[int(is_one_hot) :]
    if values and len(masks) != len(values) and threshold is None:
        raise InputError(
            f"{path}: has {len(masks)} channels, but there are {len(values)} classes. Give each a channel."
        )
    return zip(values if len(values) == len(masks) else range(1, len(masks) + 1), masks, strict=True)


def _require_alike(path: Path, is_one_hot: bool, seen: dict[tuple[Path, bool], Path]) -> None:
    """Otherwise one channel would be another class from case to case."""
    seen.setdefault((path.parent, is_one_hot), path)
    if (path.parent, not is_one_hot) in seen:
        raise InputError(
            f"{seen[path.parent, True]}: its first channel is all that the others leave, as a background is, but not "
            f"so in {seen[path.parent, False]}. Name the classes in dataset.json, so that their number tells."
        )


def joined(path: Path, masks: Iterable[tuple[int, Array]], description: Description, shape: Shape) -> Array:
    """From each mask with its class's value."""
    marked = ((value, mask) for value, mask in masks if value)
    result = (_as_bits if description.overlap else _painted)(path, marked, description, shape)
    return result.astype(smallest_type(int(result.min()), int(result.max())))


def _as_bits(path: Path, masks: Iterable[tuple[int, Array]], description: Description, shape: Shape) -> Array:
    result, values = np.zeros(shape, np.int32), sorted(description.values)
    for value, mask in masks:
        if value == description.ignore or description.named.get("ignore") == value:
            result[mask] = IGNORED_BITS  # all bits, so that no later mask changes it
        elif (values and value not in values) or not 0 <= (
            bit := values.index(value) if values else value - 1
        ) < MAX_OVERLAPPING:
            raise InputError(
                f"{path}: the class {value} has no name, or is past the limit of {MAX_OVERLAPPING} masks that may "
                "overlap. Name the classes in dataset.json, or give --set overlap=false, so that the smaller mask wins."
            )
        else:
            result[mask] |= 1 << bit
    return result


def _painted(path: Path, masks: Iterable[tuple[int, Array]], description: Description, shape: Shape) -> Array:
    """The smaller wins, so that a lesion is not lost in its organ."""
    result, sizes = np.zeros(shape, np.int32), {}
    names = {values[0]: name for name, values in description.classes.items()}
    for value, mask in masks:
        sizes[value] = int(np.count_nonzero(mask))
        under = result[mask]
        new = np.full_like(under, value)
        for other, shared in zip(*np.unique(under[(under != 0) & (under != value)], return_counts=True), strict=True):
            small, large = sorted((value, int(other)), key=lambda v: (v != description.ignore, sizes[v]))
            new[under == other] = small
            if shared > _SLIGHT * sizes[small] and small != description.ignore:
                if description.overlap is None and description.paint is None and len(names) <= MAX_OVERLAPPING:
                    raise OverlapFound
                pair = (names.get(small, small), names.get(large, large))
                log.warning("%s: %s overlaps %s. A voxel has one class here, so the smaller takes those.", path, *pair)
        result[mask] = new
    return result


def with_overlap(description: Description) -> Description:
    named = description.named | ({} if description.ignore is None else {"ignore": description.ignore})
    return replace(description, overlap=True, named=named, ignore=None if description.ignore is None else IGNORED_BITS)
