"""Read a mask of any kind as one label: values, a channel or a file for each class, segments, contours or outlines."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path

import numpy as np

from segwright.data.description import Description, spelling_key
from segwright.data.images.grids import NAME_AXES_REMEDY, match_grid
from segwright.data.labels.cropping import enclosing_grid, paste_on_grid
from segwright.data.labels.named_masks import list_mask_files, name_class_files, needs_grid, read_class_names
from segwright.data.labels.outlines import Canvas
from segwright.data.labels.values import (
    THRESHOLD_REMEDY,
    decode_mask,
    map_values,
    palette_values,
    read_mask,
    smallest_type,
    unique_values,
)
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.names import format_name, outline_format
from segwright.volumes.reading import read, read_label
from segwright.volumes.structure_sets import draw_structures, is_structure_set, read_structure_set
from segwright.volumes.volume import Volume

BINARY_VALUES = frozenset({1, 255, 65535})  # what programs write for "true" in a binary mask
_MAX_MASK_BITS = 24
_IGNORED_BITS = -1  # the ignore label's value in a mask that has one bit per class
_Masks = Iterable[tuple[int, Array]]  # each class's label value, with its boolean mask
_MAX_BORDER_OVERLAP = 0.02  # a fraction of the smaller mask. Separately annotated neighbours overlap a little
_MIN_FRAME_DICE = 0.5


def read_label_header(path: Path, image: Volume | None = None) -> Volume:
    """Return the label's header. For a 2D `image`, a folder of numbered 2D files is read as masks, not slices.

    An RTSTRUCT, a DICOM-SEG or an annotation file has the header of the `image` that it is drawn on.
    """
    if image and needs_grid(path):
        return image
    files = list_mask_files(path, even_slices=image is not None and len(image.shape) == 2)
    return read(files[0]) if files else read_label(path)


def read_label_file(
    path: Path,
    description: Description,
    *,
    threshold: float | None,
    remedy: str = THRESHOLD_REMEDY,
    box: Box | None = None,
) -> Volume:
    """Return the label as one channel of integers, ignored outside its valid mask. May raise `OverlapFound`."""
    label = _read_values(path, description, threshold, remedy, box)
    if description.scribbles and description.scribbles.holds(path):
        label = description.scribbles.decode(label)
    valid = description.valid.get(path)
    if valid is None:
        return label
    valid_mask = decode_mask(read_label(valid).cropped(box), valid, 0, None, remedy)
    valid_mask = match_grid(valid_mask, label, (valid, path), trust_grid="")
    assert description.ignore is not None
    return _fill(label, valid_mask.array == 0, description.ignore)


def _read_values(path: Path, description: Description, threshold: float | None, remedy: str, box: Box | None) -> Volume:
    files = list_mask_files(path, even_slices=description.object_masks)
    if files:
        grid = enclosing_grid([read(file) for file in files])
        masks = _read_mask_files(files, grid, description, threshold, remedy)
    elif outline_format(path):
        canvas = Canvas(path, description, box)
        if description.outlined_objects:
            return canvas.draw_objects()
        grid = canvas.grid
        masks = canvas.draw_classes()
    elif is_structure_set(path):
        grid = read(description.grids.get(path, path))
        masks = _draw_structure_set(path, grid, description)
    elif read_class_names(path):
        grid = read(path)
        masks = _read_segments(path, grid, description)
    else:
        grid = read_label(path).cropped(box)
        if grid.channels > 1 and not getattr(grid.header, "in_colour", grid.looks_like_colours):
            if description.renumbered is not None:
                raise InputError(f"{path}: has a channel for each class, so structures cannot select among them.")
            masks = _read_channels(path, grid, description, threshold)
        else:
            palette = getattr(grid.header, "palette", None)
            if description.by_colour and palette is not None:
                grid = grid.holding(palette_values(palette).take(grid.array, mode="clip"))
            grid = decode_mask(grid, path, threshold, description.ignore, remedy)
            if description.renumbered is not None:
                grid = grid.holding(_select_values(grid.array, description.renumbered))
            if not description.overlap:
                return grid if threshold is not None else _unify_foreground(grid, description, path)
            masks = ((value, grid.array[0] == value) for value in unique_values(grid.array))
    if threshold is not None:
        masks = ((value if value in (0, description.ignore) else 1, mask) for value, mask in masks)
    join = _join_as_bits if description.overlap else _join_as_values
    skipped = {0, *description.skipped.get(path, ())}
    joined = join(path, ((value, mask) for value, mask in masks if value not in skipped), description, grid.shape)
    label = grid.holding(joined.astype(smallest_type(int(joined.min()), int(joined.max())))[None])
    return label.cropped(box) if (files and description.object_masks) or is_structure_set(path) else label


def _select_values(mask: Array, renumbered: dict[int, int]) -> Array:
    table = {value: renumbered.get(value, 0) for value in unique_values(mask)}
    return map_values(mask, table, smallest_type(min(table.values()), max(table.values())))


def _draw_structure_set(path: Path, grid: Volume, description: Description) -> _Masks:
    structures = read_structure_set(path).structures
    values = {number: description.named[spelling_key(each.name)] for number, each in structures.items()}
    values = {number: value for number, value in values.items() if value}
    return zip(values.values(), draw_structures(path, values, grid), strict=True)


def _unify_foreground(label: Volume, description: Description, path: Path) -> Volume:
    """Return a binary mask with the same foreground value as the data set's other masks."""
    shared = description.foreground
    if shared is None or (description.scribbles and description.scribbles.holds(path)):
        return label
    values = set(unique_values(label.array)) - {0, description.ignore}
    if len(values) != 1 or values == {shared} or not values <= BINARY_VALUES:
        return label
    value = values.pop()
    log.info("%s marks its class with %d, which is read as the other masks' %d.", path, value, shared)
    return _fill(label, label.array == value, shared)


def _fill(label: Volume, where: Array, value: int) -> Volume:
    kind = np.result_type(label.array.dtype, smallest_type(value, value))
    array = label.array.astype(np.int64 if kind.kind == "f" else kind)
    array[where] = value
    return label.holding(array)


def _read_mask_files(
    files: list[Path], grid: Volume, description: Description, threshold: float | None, remedy: str
) -> _Masks:
    ids = (value for value in count(1) if value != description.ignore)
    for file, name in name_class_files(files).items():
        if description.named.get(spelling_key(name)) == 0:
            continue
        mask = paste_on_grid(read_mask(file, threshold=threshold, remedy=remedy), grid)
        mask = match_grid(mask, grid, (file, files[0]), trust_grid="")
        values = set(unique_values(mask.array)) - {0}
        if len(values) > 1:
            raise InputError(
                f"{file}: holds the values {format_list(sorted(values))}, but each file in a folder of masks is one "
                "class. Save it with 0 and one other value, or name it after its case and put it beside the others."
            )
        yield next(ids) if description.object_masks else description.named[spelling_key(name)], mask.array[0] != 0


def _read_segments(path: Path, file: Volume, description: Description) -> _Masks:
    for layer, values in enumerate(file.array):
        segments = [segment for segment in file.header.segments if segment.layer == layer]
        stray = set(unique_values(values)) - {0, *(segment.value for segment in segments)}
        if stray:
            raise InputError(f"{path}: holds the value {min(stray)}, which none of its segments has. Export it again.")
        yield from ((description.named[spelling_key(segment.name)], values == segment.value) for segment in segments)


class OverlapFound(Exception):
    """Raised if masks overlap while `Description.overlap` is None. The caller sets it and reads them again."""


def _read_channels(path: Path, label: Volume, description: Description, threshold: float | None) -> _Masks:
    """Return a mask for each class, in order. A first channel that is the complement of the rest is background."""
    masks = label.array > (threshold or 0)
    for index, channel in enumerate(label.array):
        if threshold is None and len(np.unique(channel[masks[index]])) > 1:
            slices = f" If they are slices: {NAME_AXES_REMEDY}" if len(label.shape) == 2 else ""
            raise InputError(
                f"{path}: has {label.channels} channels, and channel {index} holds the values "
                f"{format_list(np.unique(channel))}. Each channel is one mask, of 0 and one other value.{slices}"
            )
    values = sorted(description.values)
    is_one_hot = len(masks) != len(values) and np.array_equal(masks[0], ~masks[1:].any(0))
    if not values:  # a channel must not change its class between cases
        first_files = description.one_hot
        first_files.setdefault((path.parent, is_one_hot), path)
        if (path.parent, not is_one_hot) in first_files:
            raise InputError(
                f"{first_files[path.parent, True]}: its first channel is all that the others leave, as a background "
                f"is, but not so in {first_files[path.parent, False]}. Name the classes in dataset.json."
            )
    masks = masks[int(is_one_hot) :]
    if values and len(masks) != len(values) and threshold is None:
        raise InputError(f"{path}: has {len(masks)} channels, but there are {len(values)} classes. Save one per class.")
    return zip(values if len(values) == len(masks) else range(1, len(masks) + 1), masks, strict=True)


def _join_as_bits(path: Path, masks: _Masks, description: Description, shape: Shape) -> Array:
    result = np.zeros(shape, np.int32)
    values = sorted(description.values) or range(1, _MAX_MASK_BITS + 1)
    for value, mask in masks:
        if value == description.ignore or description.named.get("ignore") == value:
            result[mask] = _IGNORED_BITS  # all bits, so that no later mask changes it
        elif value not in values[:_MAX_MASK_BITS]:
            raise InputError(
                f"{path}: the class {value} has no name, or is past the limit of {_MAX_MASK_BITS} masks that may "
                "overlap. Name the classes in dataset.json, or give --set overlap=false, so that the smaller mask wins."
            )
        else:
            result[mask] |= 1 << values.index(value)
    return result


def _join_as_values(path: Path, masks: _Masks, description: Description, shape: Shape) -> Array:
    """Return the masks as one label map. The smaller mask wins an overlap, so a lesion is not lost in its organ."""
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
            if shared > _MAX_BORDER_OVERLAP * sizes[small] and small != description.ignore:
                if description.overlap is None and description.paint is None and len(names) <= _MAX_MASK_BITS:
                    raise OverlapFound
                pair = (names.get(small, small), names.get(large, large))
                log.warning("%s: %s overlaps %s. A voxel has one class here, so the smaller mask wins.", path, *pair)
        result[mask] = new
    return result


def enable_overlap(description: Description) -> Description:
    """Return the description with overlap enabled, so that each mask is stored as one bit."""
    named = description.named | ({} if description.ignore is None else {"ignore": description.ignore})
    return replace(description, overlap=True, named=named, ignore=None if description.ignore is None else _IGNORED_BITS)


def require_no_movie(image: Volume | None, path: Path, description: Description) -> None:
    """Refuse the label at `path` if its fourth axis contains the frames of the image, and not classes."""
    if (image and image.channels == 1) or format_name(path) not in ("nifti", "nrrd", "metaimage"):
        return
    label = read_label(path)
    image = image or label
    is_declared = len(description.values) in (label.channels, label.channels - 1)
    is_in_colour = getattr(label.header, "in_colour", False) or getattr(label.header, "segments", ())
    if not 1 < label.channels == image.channels or is_declared or is_in_colour:
        return
    if (np.count_nonzero(label.array, axis=0) == 1).all():  # one-hot
        return
    is_time = any(getattr(volume.header, "channels_are_time", False) for volume in (image, label))
    # In a time series, each non-empty mask overlaps the previous mask. The masks of different classes do not.
    frames = [frame != 0 for frame in label.array if frame.any()]
    are_alike = all(2 * np.sum(a & b) > _MIN_FRAME_DICE * (np.sum(a) + np.sum(b)) for a, b in pairwise(frames))
    if is_time or (are_alike and label.channels >= 4 and len(frames) > 1):
        raise InputError(
            f"{path}: its fourth axis {'is' if is_time else 'seems to be'} time, with a mask for each of the image's "
            f"{label.channels} frames. Save each frame as an image and a label of its own, as fslsplit does. If the "
            "masks are classes, name those in dataset.json."
        )
