"""Detect masks that were drawn only in part, without saying so: scribbles, a void value, or a few slices.

Nothing is taken for undrawn on a guess. The user is told how to declare it.
"""

import logging
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from segwright.data.description import Description, name_key
from segwright.data.labels.conventions import SampledLabel
from segwright.data.labels.values import value_name
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array
from segwright.volumes.ids import label_components
from segwright.volumes.volume import Volume

_VOID = 255
_UNDRAWN_NAME = re.compile("(un|not|non)(label+ed|annotated|drawn)|ignored|void")
_LARGEST_PLAIN_CLASS = 25  # larger values are grey levels, among which 255 is one more
_MOSTLY = 0.8
_STROKE_SHAPE = 30  # the squared outline over the area. A disc has 20, and a bar five times as long as wide 29
_STROKE_WIDTH = 0.04  # of the image's side
_PEN_WIDTH = 3
log = logging.getLogger(__name__)


def require_no_scribbles(sample: Sequence[SampledLabel], description: Description) -> None:
    """Refuse labels that are strokes on a value other than 0, and warn of those that may be strokes on 0."""
    drawn = [label for label in sample if len(label.values) > 1]
    found = frozenset().union(*(label.values for label in drawn))
    if description.ignore in found or description.named or description.overlap or len(found) < 3:
        return
    first = drawn[0].volume.array
    values, counts = np.unique(first.ravel("K")[:: 1 + first.size // 100_003], return_counts=True)
    commonest = int(values[counts.argmax()])
    shares = [np.mean(label.volume.array == commonest) for label in drawn]
    if commonest in _known_classes(description) or np.median(shares) < _MOSTLY:
        return
    stacks = [_fullest_slices(label.volume.array[0], commonest) for label in drawn]
    if not all(_are_strokes(stacks, value) for value in found - {commonest}):
        return
    share = math.floor(100 * np.median(shares))
    strokes = format_list(map(value_name, sorted(found - {commonest})))
    evidence = f"the value {value_name(commonest)} fills {share}% of the labels, and {strokes} are thin strokes"
    if commonest != 0 and 0 in found:
        raise InputError(f"{drawn[0].path}: {evidence}, as in scribbles. {_remedy(commonest)}")
    if not _touch(stacks, commonest):
        message = "%s: %s that never meet. If they are scribbles, give --set ignore=%d, or the rest is learnt as %s."
        log.warning(message, drawn[0].path, evidence, commonest, "background" if commonest == 0 else "a class")


def require_no_void(values: Collection[int], description: Description, path: Path, *, of_classes: bool) -> None:
    """Refuse a label with a value that by convention means "unlabelled": -1, or in one `of_classes` 255."""
    others = set(values) - {0, description.ignore}
    unnamed = others - _known_classes(description)
    if 0 not in values or description.overlap or description.named:
        return
    classes = others - {_VOID}
    if min(unnamed, default=0) < 0:
        void = min(unnamed)
    elif of_classes and _VOID in unnamed and classes and max(classes) < _LARGEST_PLAIN_CLASS:
        void = _VOID
    else:
        return
    beside = format_list(sorted(set(values) - {void}))
    raise InputError(f"{path}: holds {void} beside {beside}, and that often marks what is unlabelled. {_remedy(void)}")


def warn_of_undrawn_slices(label: Volume, ignore: int | None, path: Path) -> None:
    """Warn of a volume in which nearly all that is drawn lies in lone slices, along one axis or several."""
    mask = label.array[0]
    if mask.ndim < 3 or min(mask.shape) < 3 or ignore == 0:
        return
    drawn = mask != 0
    planes = [_lone_slices(drawn, axis, label.spacing) for axis in range(3)]
    in_planes = sum(int(np.count_nonzero(np.moveaxis(drawn, axis, 0)[spikes])) for axis, spikes in enumerate(planes))
    if in_planes and in_planes >= _MOSTLY * np.count_nonzero(drawn):
        log.warning(
            "%(path)s: seems to be drawn on only some slices (%(slices)s), and the others are learnt as background. If "
            "nobody drew them, fill them with %(void)d and give --set ignore=%(void)d, or give a valid mask.",
            {"path": path, "slices": format_list(np.concatenate(planes)), "void": _VOID if ignore is None else ignore},
        )
    elif ignore is None and _largest_value_fills_slices(mask):
        filler = int(mask.max())
        log.warning("%s: its slices either hold only the value %d, or none of it. %s", path, filler, _remedy(filler))


def _known_classes(description: Description) -> set[int]:
    """Return the values that the user has named as classes, or that a resumed run has learnt, but for 0."""
    named = [values for name, values in description.classes.items() if not _UNDRAWN_NAME.fullmatch(name_key(name))]
    return set().union(*named, description.learnt - {0})


def _remedy(value: int) -> str:
    return (
        f"If {value_name(value)} means that nobody drew there, give --set ignore={value}. If it is truly a class, name "
        f'it in dataset.json, beside the folders: {{"labels": {{"NAME": {value}}}}}.'
    )


def _fullest_slices(mask: Array, blank: int) -> Array:
    """Return the slices in which most is drawn, across the axis along which it changes most. Shape (slices, y, x)."""
    if mask.ndim == 2:
        return mask[None]
    drawn = mask != blank
    changes = [np.count_nonzero(np.diff(drawn, axis=axis)) for axis in range(3)]
    axis = mask.shape.index(1) if 1 in mask.shape else int(np.argmax(changes))
    fullest = np.argsort(-np.moveaxis(drawn, axis, 0).sum((1, 2)))[:8]
    return np.moveaxis(mask, axis, 0)[fullest]


def _are_strokes(stacks: Sequence[Array], value: int) -> bool:
    """Return whether the value's pieces are, on the whole, as thin as a pen, or narrow and long."""
    planes = [plane for stack in stacks for plane in stack == value]
    area = sum(int(np.count_nonzero(plane)) for plane in planes)
    if not area:
        return True
    outline = sum(int(np.count_nonzero(np.diff(np.pad(plane, 1), axis=axis))) for plane in planes for axis in (0, 1))
    pieces = sum(int(label_components(plane).max()) for plane in planes)
    width = 2 * area / outline
    side = np.median([max(stack.shape[1:]) for stack in stacks])
    is_long = outline**2 / (area * pieces) > _STROKE_SHAPE
    return bool(width < 1 or (is_long and width <= max(_PEN_WIDTH, _STROKE_WIDTH * side)))


def _touch(stacks: Sequence[Array], blank: int) -> bool:
    """Return whether the drawn values meet, as arteries and veins do where they cross."""
    meetings = 0
    edges = 0
    for stack in stacks:
        changes = stack[..., 1:] != stack[..., :-1]
        meetings += int(np.count_nonzero(changes & (stack[..., 1:] != blank) & (stack[..., :-1] != blank)))
        edges += int(np.count_nonzero(changes))
    return meetings > 0.002 * edges


def _lone_slices(drawn: Array, axis: int, spacing: Sequence[float]) -> Array:
    """Return the slices along the axis that hold far more than their neighbours, and are not just small objects."""
    slices = np.moveaxis(drawn, axis, 0)
    areas = slices.sum((1, 2), dtype=np.uint32).astype(np.int64)
    beside = np.pad(areas, 1)
    spikes = np.flatnonzero((areas > 3 * np.maximum(beside[:-2], beside[2:])) & (areas >= 30))
    if not len(spikes) or (len(spikes) > 3 and len(set(np.diff(spikes))) == 1):
        return spikes  # none, or evenly spaced
    lone = slices[spikes]
    if len(spikes) > 2 and np.count_nonzero(lone[1:] & lone[:-1]) > 0.3 * np.count_nonzero(lone[1:]):
        return spikes  # one structure continues from each to the next
    runs = np.count_nonzero(np.diff(lone, axis=2, prepend=False) & lone)
    width = np.count_nonzero(lone) / runs * np.delete(spacing, axis)[1]
    return spikes if width >= 4 * spacing[axis] else spikes[:0]


def _largest_value_fills_slices(mask: Array) -> bool:
    """Return whether the largest value fills some slices along an axis, and is in none of the others."""
    if mask.max() < 2 or mask.min() != 0:
        return False
    is_largest = mask == mask.max()
    return any(np.array_equal(is_largest.any(plane), is_largest.all(plane)) for plane in ((1, 2), (0, 2), (0, 1)))
