"""Join a case's mask files or channels into one label: by value if they keep apart, or by bits if they overlap."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from segwright.data.description import Description
from segwright.data.images.grids import NAME_THE_AXES
from segwright.data.labels.values import smallest_type
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read_label
from segwright.volumes.volume import Volume

MAX_OVERLAPPING = 24
IGNORED_BITS = -1  # the ignore label's value where the others are bits
ValuedMasks = Iterable[tuple[int, Array]]  # each class's label value, with its boolean mask
_SLIGHT = 0.02  # of the smaller mask: neighbours that were drawn apart share some of their rims
_FORMATS_WITH_A_FOURTH_AXIS = ("nifti", "nrrd", "metaimage")
_ALIKE_DICE = 0.5
log = logging.getLogger(__name__)


class OverlapFound(Exception):
    """Masks overlap, and `Description.overlap` is undecided. They have to be read again, with it set."""


def has_mask_channels(label: Volume) -> bool:
    """Return whether the label has a channel for each mask, and not one channel or colours."""
    if label.channels == 1 or getattr(label.header, "in_colour", False):
        return False
    return hasattr(label.header, "in_colour") or not label.looks_like_colours


def read_mask_channels(path: Path, label: Volume, description: Description, threshold: float | None) -> ValuedMasks:
    """Return a mask for each class, in order. A first channel that marks all that the others leave is background."""
    masks = label.array > (threshold or 0)
    for index, channel in enumerate(label.array):
        if threshold is None and len(np.unique(channel[masks[index]])) > 1:
            slices = f" If they are slices: {NAME_THE_AXES}" if len(label.shape) == 2 else ""
            raise InputError(
                f"{path}: has {label.channels} channels, and channel {index} holds the values "
                f"{format_list(np.unique(channel))}. Each channel is one mask, of 0 and one other value.{slices}"
            )
    values = sorted(description.values)
    is_one_hot = len(masks) != len(values) and np.array_equal(masks[0], ~masks[1:].any(0))
    first_files = description.one_hot
    if not values:
        first_files.setdefault((path.parent, is_one_hot), path)
    if not values and (path.parent, not is_one_hot) in first_files:  # a channel would change its class between cases
        raise InputError(
            f"{first_files[path.parent, True]}: its first channel is all that the others leave, as a background is, "
            f"but not so in {first_files[path.parent, False]}. Name the classes in dataset.json."
        )
    masks = masks[int(is_one_hot) :]
    if values and len(masks) != len(values) and threshold is None:
        raise InputError(f"{path}: has {len(masks)} channels, but there are {len(values)} classes. Give each one.")
    return zip(values if len(values) == len(masks) else range(1, len(masks) + 1), masks, strict=True)


def join_masks(path: Path, masks: ValuedMasks, description: Description, shape: Shape) -> Array:
    """Return one array of label values, from each class's value and its mask."""
    marked = ((value, mask) for value, mask in masks if value)
    result = (_join_as_bits if description.overlap else _join_as_values)(path, marked, description, shape)
    return result.astype(smallest_type(int(result.min()), int(result.max())))


def _join_as_bits(path: Path, masks: ValuedMasks, description: Description, shape: Shape) -> Array:
    result = np.zeros(shape, np.int32)
    values = sorted(description.values) or range(1, MAX_OVERLAPPING + 1)
    for value, mask in masks:
        if value == description.ignore or description.named.get("ignore") == value:
            result[mask] = IGNORED_BITS  # all bits, so that no later mask changes it
        elif value not in values[:MAX_OVERLAPPING]:
            raise InputError(
                f"{path}: the class {value} has no name, or is past the limit of {MAX_OVERLAPPING} masks that may "
                "overlap. Name the classes in dataset.json, or give --set overlap=false, so that the smaller mask wins."
            )
        else:
            result[mask] |= 1 << values.index(value)
    return result


def _join_as_values(path: Path, masks: ValuedMasks, description: Description, shape: Shape) -> Array:
    """Where masks overlap the smaller wins, so that a lesion is not lost in its organ."""
    result = np.zeros(shape, np.int32)
    sizes = {}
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


def enable_overlap(description: Description) -> Description:
    """Return the description by which masks keep their overlap, each as one bit."""
    named = description.named | ({} if description.ignore is None else {"ignore": description.ignore})
    return replace(description, overlap=True, named=named, ignore=None if description.ignore is None else IGNORED_BITS)


def require_no_movie(image: Volume | None, path: Path, description: Description) -> None:
    """Refuse the label at `path` if its fourth axis holds the frames of the image, and not classes."""
    if (image and image.channels == 1) or format_name(path) not in _FORMATS_WITH_A_FOURTH_AXIS:
        return
    label = read_label(path)
    image = image or label
    is_declared = len(description.values) in (label.channels, label.channels - 1)
    is_in_colour = getattr(label.header, "in_colour", False) or getattr(label.header, "segments", ())
    if not 1 < label.channels == image.channels or is_declared or is_in_colour:
        return
    if (np.count_nonzero(label.array, axis=0) == 1).all():  # one-hot
        return
    is_stated = any(getattr(volume.header, "channels_are_time", False) for volume in (image, label))
    # In a movie each mask that is drawn lies where the one before it does, as in no list of classes.
    drawn = [frame != 0 for frame in label.array if frame.any()]
    are_alike = all(2 * np.sum(a & b) > _ALIKE_DICE * (np.sum(a) + np.sum(b)) for a, b in pairwise(drawn))
    if is_stated or (are_alike and label.channels >= 4 and len(drawn) > 1):
        raise InputError(
            f"{path}: its fourth axis {'is' if is_stated else 'seems to be'} time, with a mask for each of the image's "
            f"{label.channels} frames. Save each frame as an image and a label of its own, as fslsplit does. If the "
            "masks are classes, name those in dataset.json."
        )
