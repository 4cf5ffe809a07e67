"""A folder of numbered 2D files as one volume, with axes (z, y, x). It has no voxel size."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError, format_list, format_shape
from segwright.logs import log
from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import read_file
from segwright.volumes.formats.header import get_header
from segwright.volumes.formats.names import (
    READABLE_FORMATS,
    format_name,
    image_files,
    innermost_folder,
    is_collection,
    stem,
)

_NOT_DEPTH = dict.fromkeys(["t", "tp", "time", "timepoint"], "time points") | {"ch": "channels", "channel": "channels"}
_COUNTER = re.compile(r"([a-z]*)[ _-]?(\d+)")
_2D_HINT = "If they are separate pictures, they need a 2D model."


def slice_files(path: Path) -> list[Path]:
    """Return a folder's files, in the order in which they are stacked."""
    return sorted(image_files(innermost_folder(path)), key=parse_name_numbers)


def slice_numbers(path: Path) -> list[int]:
    """Return the numbers that order a folder of slices, ascending. For anything else, the list is empty."""
    return _parse_slice_numbers(slice_files(path)) if is_collection(path) and format_name(path) == "slices" else []


def parse_name_numbers(file: Path) -> list[int]:
    """Return the numbers in a file's name."""
    return [int(number) for number in re.findall(r"\d+", stem(file))]


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the stack of a folder's slices."""
    files = slice_files(path)
    if not files:
        raise InputError(f"holds no {READABLE_FORMATS} file. Give an image, or a folder of its slices.")
    if not label:  # a label's slices may be named after its image's DICOM files
        _warn_of_names(path, files)
    slices = [read_file(file, label=label) for file in files]
    first = slices[0]
    headers = [get_header(volume) for volume in slices]
    palettes = [np.ravel(() if header.palette is None else header.palette) for header in headers]
    longest = max(range(len(files)), key=lambda index: len(palettes[index]))
    for file, volume, palette in zip(files, slices, palettes, strict=True):
        unlike = f"is not a stack of like 2D slices: {file.name} has"
        if len(volume.shape) != 2 or volume.voxels.shape != first.voxels.shape or volume.order != first.order:
            shapes = f"{format_shape(volume.voxels.shape)} and {files[0].name} {format_shape(first.voxels.shape)}"
            raise InputError(f"{unlike} shape {shapes}, channels first. Give one file, or fix that slice. {_2D_HINT}")
        if volume.unit == first.unit == "mm" and not np.allclose(volume.spacing, first.spacing, 0.02, 0):
            sizes = f"{format_shape(volume.spacing)} mm and {files[0].name} of {format_shape(first.spacing)} mm"
            raise InputError(f"{unlike} pixels of {sizes}. {_2D_HINT}")
        if not np.array_equal(palette, palettes[longest][: len(palette) or None]):
            raise InputError(f"{file.name} and {files[longest].name} have different palettes. Save them all alike.")
    if not label and len({(header.encoding, header.coefficients) for header in headers}) > 1:
        raise InputError("its slices store their values in different ways, such as white-is-zero. Save them all alike.")
    if first.unit == "mm" and not label:
        log.info("%s: its slices state a pixel size, but not their distance, so it has no voxel size.", path)
    dtype = np.result_type(*{volume.voxels.dtype for volume in slices})
    plane = first.shape if first.order == "zyx" else first.shape[::-1]
    shape = (first.channels, len(files), *plane)
    voxels = LazyVoxels(shape, dtype, partial(_read_box, files, label, shape, dtype), math.prod(first.voxels.shape))
    header = replace(headers[longest], scales=(), former_spacing=None)  # a slice's spacing is not the stack's
    return replace(BaseVolume.from_spacing(voxels), header=header)


def _read_box(files: list[Path], label: bool, shape: Shape, dtype: np.dtype[Any], key: tuple[slice, ...]) -> Array:
    result = np.empty(Box.from_key(key, shape).shape, dtype)
    for index, file in enumerate(files[key[1]]):
        result[:, index] = read_file(file, label=label).in_order("zyx").array[key[0], *key[2:]]
    return result


def _warn_of_names(path: Path, files: Sequence[Path]) -> None:
    gaps = np.diff(_parse_slice_numbers(files)).tolist()
    if len(set(gaps)) > 1:
        after = files[gaps.index(max(gaps))].name
        log.warning("%s: slices seem to be missing after %s. The others are stacked with no gap.", path, after)
    first = _COUNTER.findall(stem(files[0]).lower())
    last = _COUNTER.findall(stem(files[-1]).lower())
    counter = next((word for (word, number), (_, other) in zip(first, last, strict=True) if number != other), "")
    if counter in _NOT_DEPTH:
        log.warning("%s: its files seem to be %s by their names, but are stacked as slices.", path, _NOT_DEPTH[counter])


def is_numbered(files: Sequence[Path]) -> bool:
    """Return whether the files' names differ only in their numbers."""
    patterns = {re.sub(r"\d+", "0", stem(file).lower()) for file in files}
    return len(patterns) == 1 and "0" in patterns.pop()


def _parse_slice_numbers(files: Sequence[Path]) -> list[int]:
    """Return the one number that differs between the names of sorted files."""
    if not is_numbered(files):
        cause = f"is not one volume: it holds {format_list(file.name for file in files)}"
        raise InputError(f"{files[0].parent}: {cause}. Slices have names that differ only in their numbers.")
    varying = [column for column in zip(*map(parse_name_numbers, files), strict=True) if len(set(column)) > 1]
    if len(varying) > 1:
        raise InputError(
            f"{files[0].parent}: the names of its slices differ in several numbers ({files[0].name}, "
            f"{files[-1].name}), so they have no order. If they count channels or time points, give each of those a "
            "folder. If they are the masks of a DICOM series, give each the name of its DICOM file, and keep the "
            "series in images/ beside labels/."
        )
    for first, second in pairwise(files):
        if parse_name_numbers(first) == parse_name_numbers(second):
            raise InputError(f"{first.parent}: {first.name} and {second.name} have the same number. Remove one.")
    return list(varying[0]) if varying else [0]
