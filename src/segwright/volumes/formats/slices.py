"""A folder of numbered 2D files as one volume, with axes (z, y, x). It states no voxel size."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import Faults, InputError, format_list, format_shape
from segwright.volumes import formats
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.header import header_of
from segwright.volumes.formats.names import READABLE, format_name, image_files, innermost, is_collection, stem
from segwright.volumes.volume import Volume

_NOT_DEPTH = dict.fromkeys(["t", "tp", "time", "timepoint"], "time points") | dict.fromkeys(
    ["ch", "channel"], "channels"
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stack:
    paths: Sequence[Path]
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[Path], Volume]

    @property
    def grain(self) -> int:
        return math.prod(self.shape) // self.shape[1]

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        result = np.empty([len(range(n)[span]) for n, span in zip(self.shape, key, strict=True)], self.dtype)
        for index, path in enumerate(self.paths[key[1]]):
            result[:, index] = self.read(path).in_order("zyx").array[key[0], *key[2:]]
        return result


def is_stack(path: Path) -> bool:
    """True for a folder of single DICOM slices, or of 2D files that are named as slices are."""
    if not is_collection(path) or not (files := image_files(innermost(path))):
        return False
    is_series = format_name(path) == "dicom"
    if not is_series and not _is_numbered(files) and not _is_named_after_series(path, files):
        return False
    shapes = []
    for file in dict.fromkeys((*files[:2], files[len(files) // 2], files[-1])):
        with Faults().noting():  # it is met again when it is read
            shapes.append(formats.read(file).shape)
    return any(min(shape) == 1 for shape in shapes) if is_series else {len(shape) for shape in shapes} == {2}


def is_picture_stack(path: Path) -> bool:
    """True for a stack of slices that is no DICOM series, so that only its names give its order."""
    return is_collection(path) and format_name(path) == "slices" and is_stack(path)


def slice_files(path: Path) -> list[Path]:
    """A folder's files, in the order in which they are stacked."""
    return sorted(image_files(innermost(path)), key=numbers_in)


def slice_numbers(path: Path) -> list[int]:
    """The numbers that order a folder of slices, rising. Empty for anything else."""
    if not is_collection(path) or format_name(path) != "slices":
        return []
    return _counted(slice_files(path))


def numbers_in(file: Path) -> list[int]:
    """The numbers in a file's name."""
    return [int(number) for number in re.findall(r"\d+", stem(file))]


def read(path: Path, *, label: bool = False) -> Volume:
    """A label's names are not checked here, since they may be those of its image's DICOM files."""
    if not (files := slice_files(path)):
        raise InputError(f"holds no {READABLE} file. Give an image, or a folder of its slices.")
    if not label:
        _warn_of_names(path, files)
    read_slice = formats.read_label if label else formats.read
    slices = [read_slice(file) for file in files]
    palettes = [_flat_palette(volume) for volume in slices]
    longest = max(range(len(files)), key=lambda index: len(palettes[index]))
    for file, volume, palette in zip(files, slices, palettes, strict=True):
        if len(volume.shape) != 2 or volume.voxels.shape != slices[0].voxels.shape or volume.order != slices[0].order:
            raise InputError(
                f"is not a stack of like 2D slices: {file.name} has shape {format_shape(volume.voxels.shape)} and "
                f"{files[0].name} {format_shape(slices[0].voxels.shape)}, channels first. Give one file, or mend that slice. "
                "If they are separate pictures, they need a 2D model."
            )
        if volume.unit == slices[0].unit == "mm" and not np.allclose(volume.spacing, slices[0].spacing, 0.02, 0):
            raise InputError(
                f"is not a stack of like 2D slices: {file.name} has pixels of {format_shape(volume.spacing)} mm and "
                f"{files[0].name} of {format_shape(slices[0].spacing)} mm. If they are separate pictures, they need a 2D model."
            )
        if not np.array_equal(palette, palettes[longest][: len(palette) or None]):
            raise InputError(f"{file.name} and {files[longest].name} have different palettes. Save them all alike.")
    if not label and len({(header_of(volume).encoding, header_of(volume).coefficients) for volume in slices}) > 1:
        raise InputError("its slices store their values in different ways, such as white-is-zero. Save them all alike.")
    if slices[0].unit == "mm" and not label:
        log.info("%s: its slices state a pixel size, but not their distance, so it has no voxel size.", path)
    dtype = np.result_type(*{volume.voxels.dtype for volume in slices})
    plane = slices[0].shape if slices[0].order == "zyx" else slices[0].shape[::-1]
    volume = Volume.from_spacing(_Stack(files, (slices[0].channels, len(files), *plane), dtype, read_slice))
    # A slice's geometry is not the stack's.
    header = replace(header_of(slices[longest]), scales=(), former_spacing=None)
    return replace(volume, header=header)


def _flat_palette(volume: Volume) -> Array:
    palette = header_of(volume).palette
    return np.ravel(() if palette is None else palette)


def _warn_of_names(path: Path, files: Sequence[Path]) -> None:
    gaps = np.diff(_counted(files)).tolist()
    if len(set(gaps)) > 1:
        after = files[gaps.index(max(gaps))].name
        log.warning("%s: slices seem to be missing after %s. The others are stacked with no gap.", path, after)
    first, last = (re.findall(r"([a-z]*)[ _-]?(\d+)", stem(file).lower()) for file in (files[0], files[-1]))
    counter = next((word for (word, number), (_, other) in zip(first, last, strict=True) if number != other), "")
    if counter in _NOT_DEPTH:
        log.warning("%s: its files seem to be %s by their names, but are stacked as slices.", path, _NOT_DEPTH[counter])


def _is_numbered(files: Sequence[Path]) -> bool:
    patterns = {re.sub(r"\d+", "0", stem(file).lower()) for file in files}
    return len(patterns) == 1 and "0" in patterns.pop()


def _is_named_after_series(folder: Path, files: Sequence[Path]) -> bool:
    """Whether a folder in `labels/` holds pictures with the names of its case's DICOM files in `images/`."""
    if format_name(files[0]) not in ("picture", "tiff"):
        return False
    root = folder.absolute().parent.parent
    series = (root / images / folder.name for images in ("images", "imagesTr", "imagesTs", "Images"))
    dicom = next((path for path in series if is_collection(path) and format_name(path) == "dicom"), None)
    names = [stem(file) for file in image_files(innermost(dicom))] if dicom else []
    return len(names) > 1 and any(name in stem(files[0]) for name in names)


def _counted(files: Sequence[Path]) -> list[int]:
    """The one number that differs between the names, which are in order."""
    if not _is_numbered(files):
        raise InputError(
            f"{files[0].parent}: is not one volume: it holds {format_list(file.name for file in files)}. "
            "Slices have names that differ only in their numbers."
        )
    varying = [column for column in zip(*map(numbers_in, files), strict=True) if len(set(column)) > 1]
    if len(varying) > 1:
        raise InputError(
            f"{files[0].parent}: the names of its slices differ in several numbers ({files[0].name}, "
            f"{files[-1].name}), so they have no order. If they count channels or time points, give each of those a "
            "folder. If they are the masks of a DICOM series, give each the name of its DICOM file, and keep the "
            "series in images/ beside labels/."
        )
    for first, second in pairwise(files):
        if numbers_in(first) == numbers_in(second):
            raise InputError(f"{first.parent}: {first.name} and {second.name} have one number. Remove one.")
    return list(varying[0]) if varying else [0]
