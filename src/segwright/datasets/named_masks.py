"""Labels that name their classes: a folder with a mask for each, or a 3D Slicer segmentation.

They are matched by name from case to case, since Slicer numbers the segments in the order that they were drawn.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from segwright.datasets.description import Description, read_description
from segwright.datasets.grids import on_grid
from segwright.datasets.labels import LabelScheme
from segwright.datasets.masks import THRESHOLD, distinct, read_mask, smallest_type
from segwright.errors import Faults, InputError, some
from segwright.storage.atomic import write_text
from segwright.volumes.box import Array
from segwright.volumes.formats import read, read_label
from segwright.volumes.formats.names import ending, image_files, innermost, is_collection, stem
from segwright.volumes.formats.slices import is_stack
from segwright.volumes.volume import Volume

FORMAT = 1
_VALUES = "label_values.json"
_SLIGHT_OVERLAP = 0.02  # of the smaller mask: neighbours that were drawn apart share some of their rims
log = logging.getLogger(__name__)


def with_named_classes(description: Description, labels: Iterable[Path], faults: Faults) -> Description:
    """A class takes its value from `dataset.json`, else the one that it has in every file, else the next free one."""
    own: dict[str, set[int]] = defaultdict(set)
    spelt: dict[str, str] = {}
    plain = []
    for path in labels:
        with Faults().noting():  # a damaged file is met again when it is read
            plain += [] if (names := _names_in(path)) else [path]
            for name, value in names:
                own[_key(name)].add(value)
                spelt.setdefault(_key(name), name)
    declared = {_key(name): values[0] for name, values in description.classes.items() if len(values) == 1}
    declared |= {"background": 0} | ({} if description.ignore is None else {"ignore": description.ignore})
    named = {key: declared[key] for key in own if key in declared}
    for key in own:
        if key not in named and len(own[key]) == 1 and (value := min(own[key])) not in (0, *named.values()):
            named[key] = value
    if plain and (unsure := [spelt[key] for key in own if key not in named]):
        faults.append(
            f"{plain[0]}: has label values, but other labels have names, and nothing says which value is "
            f"{some(unsure)}. Give the values in dataset.json."
        )
    taken = {description.ignore, *description.values, *named.values()}
    free = (value for value in count(1) if value not in taken)
    named |= {key: next(free) for key in sorted(own, key=_naturally) if key not in named}
    known = {0, description.ignore, *description.values}
    added = {spelt[key]: (named[key],) for key in sorted(named, key=named.__getitem__) if named[key] not in known}
    return replace(description, classes=description.classes | added, named=description.named | named)


def write_values(folder: Path, labels: LabelScheme) -> None:
    """Says beside some predictions which value each name has. Their truth may number the names otherwise."""
    values = {structure.name: structure.values[0] for structure in labels.structures}
    write_text(folder / _VALUES, json.dumps({"format": FORMAT, "labels": values}, indent=1) + "\n")


def read_values(folder: Path) -> dict[str, tuple[int, ...]]:
    return read_description(folder, _VALUES).classes


def label_outline(path: Path) -> Volume:
    """The label's header."""
    files = _class_files(path)
    return read(files[0]) if files else read_label(path)


def read_label_file(
    path: Path, description: Description, *, threshold: float | None, remedy: str = THRESHOLD
) -> Volume:
    """One channel of integers, from any kind of label."""
    if files := _class_files(path):
        grid = read(files[0])
        masks = _from_files(files, grid, threshold, remedy)
    elif _names_in(path):
        grid = read(path)
        masks = _from_segments(path, grid)
    else:
        return read_mask(path, threshold=threshold, ignore=description.ignore, remedy=remedy)
    values = description.named
    if threshold is not None:
        values = {key: value if value in (0, description.ignore) else 1 for key, value in values.items()}
    return grid.holding(_painted(path, masks, values, grid)[None])


def _key(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _naturally(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(9), name)


def _class_files(path: Path) -> list[Path]:
    return image_files(innermost(path)) if is_collection(path) and not is_stack(path) else []


def _names_in(path: Path) -> list[tuple[str, int]]:
    """Each name with its value in the file, or 0."""
    if ending(path).lower().endswith((".nrrd", ".nhdr")):
        return [(segment.name, segment.value) for segment in read(path).header.segments]
    return [(stem(file), 0) for file in _class_files(path)]


def _from_files(files: list[Path], grid: Volume, threshold: float | None, remedy: str) -> Iterator[tuple[str, Array]]:
    for file in files:
        mask = on_grid(read_mask(file, threshold=threshold, remedy=remedy), grid, (file, files[0]), trust_grid="")
        if len(values := set(distinct(mask.array)) - {0}) > 1:
            raise InputError(
                f"{file}: holds the values {some(sorted(values))}, but each file in a folder of masks is one class. "
                "Save it with 0 and one other value, or name it after its case and put it beside the other labels."
            )
        yield stem(file), mask.array[0] != 0


def _from_segments(path: Path, file: Volume) -> Iterator[tuple[str, Array]]:
    segments = file.header.segments
    for layer, values in enumerate(file.array):
        if stray := set(distinct(values)) - {0} - {segment.value for segment in segments if segment.layer == layer}:
            raise InputError(f"{path}: holds the value {min(stray)}, which none of its segments has. Export it again.")
        yield from ((segment.name, values == segment.value) for segment in segments if segment.layer == layer)


def _painted(path: Path, masks: Iterable[tuple[str, Array]], values: dict[str, int], grid: Volume) -> Array:
    """Where masks overlap, the smaller wins, so that a lesion is not lost in its organ."""
    result = np.zeros(grid.shape, smallest_type(min(values.values()), max(values.values())))
    painted: dict[int, tuple[int, str]] = {}
    for name, mask in masks:
        if not (value := values[_key(name)]) or not (size := int(np.count_nonzero(mask))):
            continue
        under = result[mask]
        new = np.full_like(under, value)
        for other, shared in zip(*np.unique(under[(under != 0) & (under != value)], return_counts=True), strict=True):
            (least, small), (_, large) = sorted([(size, name), painted[other]])
            new[under == other] = value if small == name else other
            if shared > _SLIGHT_OVERLAP * least:
                log.warning(
                    "%s: %s overlaps %s. A voxel has one class, so the smaller takes those.", path, small, large
                )
        result[mask] = new
        painted[value] = (size, name)
    return result
