"""Read a mask of any kind: values, channels, a mask for each class, or Slicer's segments."""

import logging
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from segwright.data.description import Description, spelling_key
from segwright.data.images.grids import match_grid
from segwright.data.labels.cropping import enclosing_grid, paste_on_grid
from segwright.data.labels.named_masks import list_mask_files, name_class_files, read_class_names
from segwright.data.labels.overlap import ValuedMasks, has_mask_channels, join_masks, read_mask_channels
from segwright.data.labels.values import THRESHOLD, decode_mask, palette_values, read_mask, smallest_type, unique_values
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array, Box
from segwright.volumes.reading import read, read_label
from segwright.volumes.volume import Volume

BINARY_VALUES = frozenset({1, 255, 65535})  # what programs write for "true" in a binary mask
_NamedMasks = Iterator[tuple[str, Array]]
log = logging.getLogger(__name__)


def read_label_header(path: Path, image: Volume | None = None) -> Volume:
    """Return the label's header. For a 2D `image`, a folder of numbered pictures holds masks, and not slices."""
    files = list_mask_files(path, even_slices=image is not None and len(image.shape) == 2)
    return read(files[0]) if files else read_label(path)


def read_label_file(
    path: Path, description: Description, *, threshold: float | None, remedy: str = THRESHOLD, box: Box | None = None
) -> Volume:
    """Return the mask as one channel of integers, ignored outside its valid mask. It may raise `OverlapFound`."""
    label = _read_values(path, description, threshold, remedy, box)
    valid = description.valid.get(path)
    if valid is None:
        return label
    counted = decode_mask(read_label(valid).cropped(box), valid, 0, None, remedy)
    counted = match_grid(counted, label, (valid, path), trust_grid="")
    assert description.ignore is not None
    kind = np.result_type(label.array.dtype, smallest_type(description.ignore, description.ignore))
    result = label.array.astype(np.int64 if kind.kind == "f" else kind)
    result[counted.array == 0] = description.ignore
    return label.holding(result)


def _read_values(path: Path, description: Description, threshold: float | None, remedy: str, box: Box | None) -> Volume:
    masks: ValuedMasks
    files = list_mask_files(path, even_slices=description.object_masks)
    if files:
        grid = enclosing_grid([read(file) for file in files])
        ids = (value for value in count(1) if value != description.ignore)
        masks = (
            (next(ids) if description.object_masks else description.named[spelling_key(name)], mask)
            for name, mask in _read_mask_files(files, grid, threshold, remedy)
        )
    elif read_class_names(path):
        grid = read(path)
        masks = ((description.named[spelling_key(name)], mask) for name, mask in _read_segments(path, grid))
    else:
        grid = read_label(path).cropped(box)
        if has_mask_channels(grid):
            masks = read_mask_channels(path, grid, description, threshold)
        else:
            palette = getattr(grid.header, "palette", None)
            if description.by_colour and palette is not None:
                grid = grid.holding(palette_values(palette).take(grid.array, mode="clip"))
            grid = decode_mask(grid, path, threshold, description.ignore, remedy)
            if not description.overlap:
                return grid if threshold is not None else _unify_foreground(grid, description, path)
            masks = ((value, grid.array[0] == value) for value in unique_values(grid.array))
    if threshold is not None:
        masks = ((value if value in (0, description.ignore) else 1, mask) for value, mask in masks)
    label = grid.holding(join_masks(path, masks, description, grid.shape)[None])
    return label.cropped(box) if description.object_masks else label


def _unify_foreground(label: Volume, description: Description, path: Path) -> Volume:
    """Return a binary mask with the value that the data set's other masks have."""
    shared = description.foreground
    if shared is None:
        return label
    values = set(unique_values(label.array)) - {0, description.ignore}
    if len(values) != 1 or values == {shared} or not values <= BINARY_VALUES:
        return label
    value = values.pop()
    log.info("%s marks its class with %d, which is read as the other masks' %d.", path, value, shared)
    array = label.array.astype(np.result_type(label.array.dtype, smallest_type(0, shared)))
    array[label.array == value] = shared
    return label.holding(array)


def _read_mask_files(files: list[Path], grid: Volume, threshold: float | None, remedy: str) -> _NamedMasks:
    for file, name in name_class_files(files).items():
        mask = paste_on_grid(read_mask(file, threshold=threshold, remedy=remedy), grid)
        mask = match_grid(mask, grid, (file, files[0]), trust_grid="")
        values = set(unique_values(mask.array)) - {0}
        if len(values) > 1:
            raise InputError(
                f"{file}: holds the values {format_list(sorted(values))}, but each file in a folder of masks is one "
                "class. Save it with 0 and one other value, or name it after its case and put it beside the others."
            )
        yield name, mask.array[0] != 0


def _read_segments(path: Path, file: Volume) -> _NamedMasks:
    for layer, values in enumerate(file.array):
        segments = [segment for segment in file.header.segments if segment.layer == layer]
        stray = set(unique_values(values)) - {0, *(segment.value for segment in segments)}
        if stray:
            raise InputError(f"{path}: holds the value {min(stray)}, which none of its segments has. Export it again.")
        yield from ((segment.name, values == segment.value) for segment in segments)
