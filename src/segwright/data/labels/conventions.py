"""Detect undeclared mask conventions: 1 or 255 as foreground, reordered palettes, and unannotated regions."""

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
from segwright.logs import log
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.names import file_extension
from segwright.volumes.ids import label_components
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_MAX_SAMPLED_LABELS = 12
LabelParts = Sequence[tuple[Path, Box | None]]  # each label's path and box. None is the whole label
_VOID = 255
_UNANNOTATED_NAME = re.compile("(un|not|non)(label+ed|annotated|drawn)|ignored|void")
_CLASS_VALUE_LIMIT = 25  # larger values are grey levels, and 255 is then an ordinary level
_DOMINANT_FRACTION = 0.8
_MIN_STROKE_ELONGATION = 30  # perimeter squared over area: 20 for a disc, 29 for a 5:1 bar
_MAX_STROKE_WIDTH_FRACTION = 0.04
_PEN_WIDTH_VOXELS = 3


@dataclass(frozen=True)
class SampledLabel:
    """A decoded mask and its unique values."""

    path: Path
    volume: Volume
    values: frozenset[int]


def sample_labels(labels: LabelParts, description: Description) -> list[SampledLabel]:
    """Return a random sample of up to twelve labels, or fewer if they are large."""
    sample: list[SampledLabel] = []
    voxels = 0
    for index in np.random.default_rng(0).permutation(len(labels))[:_MAX_SAMPLED_LABELS]:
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
    """Return the description with `by_colour` set, if the labels' colours are consistent but their indices are not."""
    # Most palettes are only for display. A palette built from each image's colours changes the classes' indices.
    by_palette = {}
    plain = []
    for path in labels:
        if file_extension(path).lower() in (".png", ".gif", ".bmp", ".tif", ".tiff"):
            with suppress(InputError):  # here and below, a damaged file is reported when its case is read
                palette = getattr(read(path).header, "palette", None)
                if palette is None:
                    plain.append(path)
                else:
                    by_palette[palette.tobytes()] = (path, palette)
    if not by_palette or (len(by_palette) == 1 and not plain):
        return description
    colours = {}
    for path, palette in list(by_palette.values())[:_MAX_SAMPLED_LABELS]:
        with suppress(InputError):
            indices = unique_values(read(path).array)
            colours[path] = dict(zip(indices, palette_values(palette).take(indices, mode="clip").tolist(), strict=True))
    plain_values: set[int] = set()
    for path in plain[:_MAX_SAMPLED_LABELS]:
        with suppress(InputError):
            plain_values.update(unique_values(read_mask(path).array))
    if not _are_meant_as_colours(colours, plain_values, description):
        return description
    log.info("The labels' indices differ from file to file, so their palettes' colours are taken as the classes.")
    return replace(description, by_colour=True)


def _are_meant_as_colours(colours: dict[Path, dict[int, int]], plain: set[int], description: Description) -> bool:
    """`colours` maps index to colour in each file with a palette. `plain` has the values of the other files."""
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
    """Refuse scribbles on a non-zero fill value, and warn of possible scribbles on 0."""
    annotated = [label for label in sample if len(label.values) > 1]
    found = frozenset().union(*(label.values for label in annotated))
    if description.ignore in found or description.named or description.overlap or len(found) < 3:
        return
    first = annotated[0].volume.array
    values, counts = np.unique(first.ravel("K")[:: 1 + first.size // 100_003], return_counts=True)
    commonest = int(values[counts.argmax()])
    fractions = [np.mean(label.volume.array == commonest) for label in annotated]
    if commonest in _known_classes(description) or np.median(fractions) < _DOMINANT_FRACTION:
        return
    stacks = [fullest_slices(label.volume.array[0], commonest) for label in annotated]
    if not all(are_strokes(stacks, value) for value in found - {commonest}):
        return
    percent = math.floor(100 * np.median(fractions))
    strokes = format_list(map(value_name, sorted(found - {commonest})))
    evidence = f"the value {value_name(commonest)} fills {percent}% of the labels, and {strokes} are thin strokes"
    if commonest != 0 and 0 in found:
        remedy = f"If so, rename their folder scribbles/. {_remedy(commonest)}"
        raise InputError(f"{annotated[0].path}: {evidence}, as in scribbles. {remedy}")
    if not _values_touch(stacks, commonest):
        message = "%s: %s that never meet. If they are scribbles, rename the folder scribbles/, or %d is learnt as %s."
        log.warning(message, annotated[0].path, evidence, commonest, "background" if commonest == 0 else "a class")


def require_no_void(values: Collection[int], description: Description, path: Path, *, of_classes: bool) -> None:
    """Refuse a label with a value that conventionally means "unlabelled": a negative, or 255 if `of_classes`."""
    others = set(values) - {0, description.ignore}
    unnamed = others - _known_classes(description)
    if 0 not in values or description.overlap or description.named:
        return
    classes = others - {_VOID}
    if min(unnamed, default=0) < 0:
        void = min(unnamed)
    elif of_classes and _VOID in unnamed and classes and max(classes) < _CLASS_VALUE_LIMIT:
        void = _VOID
    else:
        return
    beside = format_list(sorted(set(values) - {void}))
    raise InputError(f"{path}: holds {void} beside {beside}, and that often marks what is unlabelled. {_remedy(void)}")


def warn_of_unannotated_slices(label: Volume, ignore: int | None, path: Path) -> None:
    """Warn of a volume that seems to be annotated only on isolated slices, along one axis or several."""
    mask = label.array[0]
    if mask.ndim < 3 or min(mask.shape) < 3 or ignore == 0:
        return
    annotated = mask != 0
    planes = [_find_isolated_slices(annotated, axis, label.spacing) for axis in range(3)]
    in_planes = sum(int(np.count_nonzero(np.moveaxis(annotated, axis, 0)[lone])) for axis, lone in enumerate(planes))
    if in_planes and in_planes >= _DOMINANT_FRACTION * np.count_nonzero(annotated):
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
    """Return the non-zero values that the user named as classes, or that a resumed run has learnt."""
    named = [values for name, values in description.classes.items() if not _UNANNOTATED_NAME.fullmatch(name_key(name))]
    return set().union(*named, description.learnt - {0})


def _remedy(value: int) -> str:
    """Return the advice on declaring `value` as the ignore label, which is never assumed."""
    return (
        f"If {value_name(value)} means that nobody drew there, give --set ignore={value}. If it is truly a class, name "
        f'it in dataset.json, beside the folders: {{"labels": {{"NAME": {value}}}}}.'
    )


def fullest_slices(mask: Array, fill: int) -> Array:
    """Return the most annotated slices, shaped (slices, y, x), along the axis where the annotation changes most."""
    if mask.ndim == 2:
        return mask[None]
    annotated = mask != fill
    changes = [np.count_nonzero(np.diff(annotated, axis=axis)) for axis in range(3)]
    axis = mask.shape.index(1) if 1 in mask.shape else int(np.argmax(changes))
    fullest = np.argsort(-np.moveaxis(annotated, axis, 0).sum((1, 2)))[:8]
    return np.moveaxis(mask, axis, 0)[fullest]


def are_strokes(stacks: Sequence[Array], value: int) -> bool:
    """Return whether the value's components are, on average, very thin, or narrow and long."""
    planes = [plane for stack in stacks for plane in stack == value]
    area = sum(int(np.count_nonzero(plane)) for plane in planes)
    if not area:
        return True
    outline = sum(int(np.count_nonzero(np.diff(np.pad(plane, 1), axis=axis))) for plane in planes for axis in (0, 1))
    components = sum(int(label_components(plane).max()) for plane in planes)
    width = 2 * area / outline
    side = np.median([max(stack.shape[1:]) for stack in stacks])
    is_long = outline**2 / (area * components) > _MIN_STROKE_ELONGATION
    return bool(width < 1 or (is_long and width <= max(_PEN_WIDTH_VOXELS, _MAX_STROKE_WIDTH_FRACTION * side)))


def _values_touch(stacks: Sequence[Array], fill: int) -> bool:
    """Return whether different annotated values touch, as arteries and veins do where they cross."""
    left = np.concatenate([stack[..., :-1].ravel() for stack in stacks])
    right = np.concatenate([stack[..., 1:].ravel() for stack in stacks])
    edges = left != right
    return bool(np.count_nonzero(edges & (left != fill) & (right != fill)) > 0.002 * np.count_nonzero(edges))


def _find_isolated_slices(annotated: Array, axis: int, spacing: Sequence[float]) -> Array:
    """Return the indices of slices with far more foreground than their neighbours, unless due to small objects."""
    slices = np.moveaxis(annotated, axis, 0)
    areas = slices.sum((1, 2), dtype=np.uint32).astype(np.int64)
    beside = np.pad(areas, 1)
    spikes = np.flatnonzero((areas > 3 * np.maximum(beside[:-2], beside[2:])) & (areas >= 30))
    if not len(spikes) or (len(spikes) > 3 and len(set(np.diff(spikes))) == 1):
        return spikes  # none, or evenly spaced
    isolated = slices[spikes]
    if len(spikes) > 2 and np.count_nonzero(isolated[1:] & isolated[:-1]) > 0.3 * np.count_nonzero(isolated[1:]):
        return spikes  # the same structure continues from slice to slice
    runs = np.count_nonzero(np.diff(isolated, axis=2, prepend=False) & isolated)
    width = np.count_nonzero(isolated) / runs * np.delete(spacing, axis)[1]
    return spikes if width >= 4 * spacing[axis] else spikes[:0]
