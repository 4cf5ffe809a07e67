"""A folder of numbered 2D files as one volume, with axes (z, y, x). It states no voxel size."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import Faults, InputError, by, some
from segwright.volumes import formats
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.names import READABLE, format_name, image_files, innermost, is_collection, stem
from segwright.volumes.volume import Volume

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stack:
    paths: Sequence[Path]
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def grain(self) -> int:
        return math.prod(self.shape) // self.shape[1]

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        result = np.empty([len(range(n)[span]) for n, span in zip(self.shape, key, strict=True)], self.dtype)
        for index, path in enumerate(self.paths[key[1]]):
            result[:, index] = formats.read(path).array[key[0], *key[2:]]
        return result


def is_stack(path: Path) -> bool:
    """True for a folder of single DICOM slices, or of 2D files whose names differ only in their numbers."""
    if not is_collection(path) or not (files := image_files(innermost(path))):
        return False
    is_series = format_name(path) == "dicom"
    if not is_series and not _is_numbered(files):
        return False
    shapes = []
    for file in dict.fromkeys((*files[:2], files[len(files) // 2], files[-1])):
        with Faults().noting():  # it is met again when it is read
            shapes.append(formats.read(file).shape)
    return any(min(shape) == 1 for shape in shapes) if is_series else {len(shape) for shape in shapes} == {2}


def slice_numbers(path: Path) -> list[int]:
    """The numbers that order a folder of slices, rising. Empty for anything else."""
    if (
        not is_collection(path)
        or format_name(path) != "slices"
        or not _is_numbered(files := image_files(innermost(path)))
    ):
        return []
    return _counted(sorted(files, key=_numbers))


def read(path: Path) -> Volume:
    if not (files := image_files(innermost(path))):
        raise InputError(f"holds no {READABLE} file. Give an image, or a folder of its slices.")
    if not _is_numbered(files):
        raise InputError(
            f"is not one volume: it holds {some(file.name for file in files)}. "
            "Slices have names that differ only in their numbers."
        )
    files.sort(key=_numbers)
    slices = [formats.read(file) for file in files]
    palettes = [np.ravel(() if (p := getattr(v.header, "palette", None)) is None else p) for v in slices]
    longest = max(range(len(files)), key=lambda index: len(palettes[index]))
    for file, volume, palette in zip(files, slices, palettes, strict=True):
        if len(volume.shape) != 2 or volume.voxels.shape != slices[0].voxels.shape:
            raise InputError(
                f"is not a stack of like 2D slices: {file.name} has shape {by(volume.voxels.shape)} and "
                f"{files[0].name} {by(slices[0].voxels.shape)}, channels first. Give one file, or mend that slice. "
                "If they are separate pictures, they need a 2D model."
            )
        if not np.array_equal(palette, palettes[longest][: len(palette) or None]):
            raise InputError(f"{file.name} and {files[longest].name} have different palettes. Save them all alike.")
    if len(set(gaps := np.diff(_counted(files)).tolist())) > 1:
        after = files[gaps.index(max(gaps))].name
        log.warning("%s: slices seem to be missing after %s. The others are stacked with no gap.", path, after)
    dtype = np.result_type(*{volume.voxels.dtype for volume in slices})
    volume = Volume.from_spacing(_Stack(files, (slices[0].channels, len(files), *slices[0].shape), dtype))
    return replace(volume, header=slices[longest].header)


def _is_numbered(files: Sequence[Path]) -> bool:
    patterns = {re.sub(r"\d+", "0", stem(file).lower()) for file in files}
    return len(patterns) == 1 and "0" in patterns.pop()


def _numbers(file: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", stem(file))]


def _counted(files: Sequence[Path]) -> list[int]:
    """The one number that differs between the names, which are in order."""
    varying = [column for column in zip(*map(_numbers, files), strict=True) if len(set(column)) > 1]
    if len(varying) > 1:
        raise InputError(
            f"the names of its slices differ in several numbers ({files[0].name}, {files[-1].name}), as with channels "
            "or time points. Give each of those a folder of its own."
        )
    for first, second in pairwise(files):
        if _numbers(first) == _numbers(second):
            raise InputError(f"{first.name} and {second.name} have one number. Remove one.")
    return list(varying[0]) if varying else [0]
