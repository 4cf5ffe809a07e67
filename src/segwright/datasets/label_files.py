"""Reading a label of any kind: values, channels, a mask for each class, or Slicer's segments."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from segwright.datasets.description import Description, name_key
from segwright.datasets.grids import on_grid
from segwright.datasets.masks import THRESHOLD, distinct, read_mask, smallest_type
from segwright.datasets.named_masks import class_files, names_in
from segwright.datasets.overlap import from_channels, has_mask_channels, joined
from segwright.errors import InputError, some
from segwright.volumes.box import Array, Box
from segwright.volumes.formats import read, read_label
from segwright.volumes.formats.names import stem
from segwright.volumes.volume import Volume


def label_outline(path: Path) -> Volume:
    """The label's header."""
    files = class_files(path)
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
    if files := class_files(path):
        grid = read(files[0])
        masks = (
            (description.named[name_key(name)], mask) for name, mask in _from_files(files, grid, threshold, remedy)
        )
    elif names_in(path):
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
