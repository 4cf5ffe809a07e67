"""Detect what masks leave unsaid: 1 or 255 for a class, palettes in another order, and parts that nobody drew."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segwright.data.description import Description, name_key
from segwright.data.labels.files import BINARY_VALUES, read_label_file
from segwright.data.labels.smoothing import require_sharp
from segwright.data.labels.values import palette_values, read_mask, unique_values, value_name
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.names import ending
from segwright.volumes.ids import label_components
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_MOST_LABELS = 12
LabelParts = Sequence[tuple[Path, Box | None]]  # each label's path, and a box in it unless all is meant
_VOID = 255
_UNDRAWN_NAME = re.compile("(un|not|non)(label+ed|annotated|drawn)|ignored|void")
_LARGEST_PLAIN_CLASS = 25  # larger values are grey levels, among which 255 is one more
_MOSTLY = 0.8
_STROKE_SHAPE = 30  # the squared outline over the area. A disc has 20, and a bar five times as long as wide 29
_STROKE_WIDTH = 0.04  # of the image's side
_PEN_WIDTH = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampledLabel:
    """A decoded mask, with the values that it holds."""

    path: Path
    volume: Volume
    values: frozenset[int]


def sample_labels(labels: LabelParts, description: Description) -> list[SampledLabel]:
    """Return up to twelve of the labels, and fewer if they are large."""
    sample: list[SampledLabel] = []
    voxels = 0
    for index in np.random.default_rng(0).permutation(len(labels))[:_MOST_LABELS]:
        if len(sample) >= 3 and voxels >= 2**24:
            break
        path, box = labels[index]
        with suppress(InputError):  # a damaged or smoothed label is reported when all are read
            volume = read_label_file(path, description, threshold=None, box=box)
            require_sharp(volume.array[0], description.values, path)
            sample.append(SampledLabel(path, volume, frozenset(unique_values(volume.array))))
            voxels += volume.array.size
    return sample


def detect_foreground(description: Description, sample: Sequence[SampledLabel]) -> Description:
    """Return the description with `foreground` set, if the labels are binary masks."""
    value_sets = [label.values - {0, description.ignore} for label in sample]
    counts = Counter(value for values in value_sets for value in values)
    declared = description.values | (description.learnt - {0})
    is_binary = counts and all(len(values) <= 1 for values in value_sets) and {*counts, *declared} <= BINARY_VALUES
    if not is_binary or len(declared) > 1 or description.named or description.overlap:
        return description
    return replace(description, foreground=min(declared) if declared else max(sorted(counts), key=counts.__getitem__))


def detect_palettes(description: Description, labels: Sequence[Path]) -> Description:
    """Return the description with `by_colour` set, if the labels agree in their colours and not in their indices."""
    # Most palettes are only for display. One that is built from each picture's colours changes the classes' indices.
    by_palette = {}
    plain = []
    for path in labels:
        if ending(path).lower() in (".png", ".gif", ".bmp", ".tif", ".tiff"):
            with suppress(InputError):  # here and below, a damaged file is reported when its case is read
                palette = getattr(read(path).header, "palette", None)
                if palette is None:
                    plain.append(path)
                else:
                    by_palette[palette.tobytes()] = (path, palette)
    if not by_palette or (len(by_palette) == 1 and not plain):
        return description
    colours = {}
    for path, palette in list(by_palette.values())[:_MOST_LABELS]:
        with suppress(InputError):
            indices = unique_values(read(path).array)
            colours[path] = dict(zip(indices, palette_values(palette).take(indices, mode="clip").tolist(), strict=True))
    plain_values: set[int] = set()
    for path in plain[:_MOST_LABELS]:
        with suppress(InputError):
            plain_values.update(unique_values(read_mask(path).array))
    if not _are_meant_as_colours(colours, plain_values, description):
        return description
    log.info("The labels' indices differ from file to file, so their palettes' colours are taken as the classes.")
    return replace(description, by_colour=True)


def _are_meant_as_colours(colours: dict[Path, dict[int, int]], plain: set[int], description: Description) -> bool:
    """`colours` gives each index's colour in some files with a palette, and `plain` the values of those without."""
    pairs = {pair for table in colours.values() for pair in table.items()}
    indices = {index for index, _ in pairs}
    shown = {colour for _, colour in pairs}
    if description.values and description.values <= indices:
        return False
    are_distinct = all(len(set(table.values())) == len(table) for table in colours.values())
    is_reordered = are_distinct and len(shown) < min(len(pairs), len(indices) + 1)
    if is_reordered or len(plain & shown) > len(plain & indices):
        return True
    if len(pairs) == len(indices) or len(indices) > 8 or description.classes:
        return False
    if len(shown) < len(pairs):
        return True
    index = next(index for index in sorted(indices) if sum(index == other for other, _ in pairs) > 1)
    first, second, *_ = {table[index]: path for path, table in colours.items() if index in table}.values()
    raise InputError(
        f"{first} and {second.name}: their palettes give the index {index} two colours. If the colours are the "
        'classes, save the masks as RGB. If the indices are, name them in dataset.json: {"labels": {"cell": 1}}.'
    )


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
    elif ignore is None and mask.min() == 0 and mask.max() > 1:
        filler = int(mask.max())
        is_filled = mask == filler
        if any(np.array_equal(is_filled.any(plane), is_filled.all(plane)) for plane in ((1, 2), (0, 2), (0, 1))):
            log.warning("%s: its slices either hold only the value %d, or none. %s", path, filler, _remedy(filler))


def _known_classes(description: Description) -> set[int]:
    """Return the values that the user has named as classes, or that a resumed run has learnt, but for 0."""
    named = [values for name, values in description.classes.items() if not _UNDRAWN_NAME.fullmatch(name_key(name))]
    return set().union(*named, description.learnt - {0})


def _remedy(value: int) -> str:
    """Nothing is taken for undrawn on a guess, so the user is told how to declare it."""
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
    left = np.concatenate([stack[..., :-1].ravel() for stack in stacks])
    right = np.concatenate([stack[..., 1:].ravel() for stack in stacks])
    edges = left != right
    return bool(np.count_nonzero(edges & (left != blank) & (right != blank)) > 0.002 * np.count_nonzero(edges))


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
