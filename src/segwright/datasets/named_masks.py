"""Labels that name their classes: a folder with a mask for each, or a 3D Slicer segmentation.

They are matched by name from case to case, since Slicer numbers the segments in the order that they were drawn.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from segwright.datasets.description import Description, name_key, read_keys
from segwright.datasets.grids import on_grid
from segwright.datasets.labels import LabelScheme
from segwright.datasets.masks import THRESHOLD, distinct, read_mask, smallest_type
from segwright.datasets.overlap import from_channels, has_mask_channels, joined
from segwright.errors import Faults, InputError, some
from segwright.storage.atomic import write_text
from segwright.storage.formats import require_format
from segwright.storage.text import read_json
from segwright.volumes.box import Array, Box
from segwright.volumes.formats import read, read_label
from segwright.volumes.formats.names import ending, image_files, innermost, is_collection, stem
from segwright.volumes.formats.slices import is_stack
from segwright.volumes.volume import Volume

FORMAT = 1
_VALUES = "label_values.json"


def with_named_classes(description: Description, labels: Iterable[Path], faults: Faults) -> Description:
    """A class takes its value from `dataset.json`, else the one that it has in every file, else the next free one."""
    own: dict[str, set[int]] = defaultdict(set)
    spelt: dict[str, str] = {}
    plain = []
    for path in labels:
        with Faults().noting():  # a damaged file is met again when it is read
            plain += [] if (names := _names_in(path)) else [path]
            for name, value in names:
                own[name_key(name)].add(value)
                spelt.setdefault(name_key(name), name)
    declared = {name_key(name): values[0] for name, values in description.classes.items() if len(values) == 1}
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
    """Says beside some predictions which value, or channel, each name has. Their truth may differ in that."""
    if not labels.by_name:
        (folder / _VALUES).unlink(missing_ok=True)  # another model's
        return
    values = {s.name: s.values[0] if s.bit is None else s.bit + 1 for s in labels.structures}
    write_text(folder / _VALUES, json.dumps({"format": FORMAT, "labels": values}, indent=1) + "\n")


def read_values(folder: Path) -> dict[str, tuple[int, ...]]:
    if (path := folder / _VALUES).exists() and isinstance(stored := read_json(path), dict):
        require_format(path, stored.get("format", FORMAT), FORMAT)
    return read_keys(path).classes


def label_outline(path: Path) -> Volume:
    """The label's header."""
    files = _class_files(path)
    return read(files[0]) if files else read_label(path)


def read_label_file(
    path: Path, description: Description, *, threshold: float | None, remedy: str = THRESHOLD, box: Box | None = None
) -> Volume:
    """One channel of integers, from any kind of label. Raises `OverlapFound` if that is not yet decided, and shows."""
    label = _drawn(path, description, threshold, remedy, box)
    if (valid := description.valid.get(path)) is None:
        return label
    counted = on_grid(
        read_mask(valid, threshold=0, opened=read_label(valid).cropped(box)), label, (valid, path), trust_grid=""
    )
    assert description.ignore is not None
    kind = np.result_type(label.array.dtype, smallest_type(description.ignore, description.ignore))
    result = label.array.astype(np.int64 if kind.kind == "f" else kind)
    result[counted.array == 0] = description.ignore
    return label.holding(result)


def _drawn(path: Path, description: Description, threshold: float | None, remedy: str, box: Box | None) -> Volume:
    masks: Iterable[tuple[int, Array]]
    if files := _class_files(path):
        grid = read(files[0])
        masks = (
            (description.named[name_key(name)], mask) for name, mask in _from_files(files, grid, threshold, remedy)
        )
    elif _names_in(path):
        grid = read(path)
        masks = ((description.named[name_key(name)], mask) for name, mask in _from_segments(path, grid))
    elif has_mask_channels(grid := read_label(path).cropped(box)):
        masks = from_channels(path, grid, description, threshold)
    else:
        grid = read_mask(path, threshold=threshold, ignore=description.ignore, remedy=remedy, opened=grid)
        if not description.overlap:
            return grid
        masks = ((value, grid.array[0] == value) for value in distinct(grid.array))
    if threshold is not None:
        masks = ((value if value in (0, description.ignore) else 1, mask) for value, mask in masks)
    return grid.holding(joined(path, masks, description, grid.shape)[None])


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
