"""Files by their ending. Each format is a module with `read`, `write` and `writer`, imported on first use."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.storage.atomic import replacing
from segwright.volumes.box import Array, Shape
from segwright.volumes.volume import SIGNATURE, Volume, Voxels

ENDINGS = {
    ".nii.gz": "nifti",
    ".nii": "nifti",
    ".png": "picture",
    ".jpg": "picture",
    ".jpeg": "picture",
    ".ome.tif": "tiff",
    ".ome.tiff": "tiff",
    ".tif": "tiff",
    ".tiff": "tiff",
}
READABLE = "NIfTI (.nii, .nii.gz), PNG, JPEG or TIFF"


def ending(path: Path) -> str:
    """The ending that names the format, in the file's own letter case. Empty if no format has it."""
    return next((path.name[-len(known) :] for known in ENDINGS if path.name.lower().endswith(known)), "")


def stem(path: Path) -> str:
    return path.name.removesuffix(ending(path))


def mask_ending(image: Path, values: Collection[int]) -> str:
    """The image's own ending, or the nearest one that holds a mask of those values without loss."""
    own = ending(image)
    if _format_name(image) != "picture":
        return own
    if min(values) < 0 or max(values) > 65535:
        return ".tif"
    return own if own.lower() == ".png" else ".png"


def read(path: str | os.PathLike[str]) -> Volume:
    """Opens an image or a mask. The header is read now, and the voxels when they are first used."""
    path = Path(path)
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path}: {cause}. Give the path of a {READABLE} file.")
    module = _format(path)
    with _blaming(path):
        volume = module.read(path)
        return replace(volume, voxels=_FileVoxels(path, volume.voxels))


def write(volume: Volume, path: Path) -> None:
    """Writes a mask with one channel, or three of 8 bits for colours."""
    module = _format(path)
    if volume.channels != 1 and not (volume.channels == 3 and volume.array.dtype == "uint8"):
        raise InputError(f"{path}: only masks can be saved, and this volume has {volume.channels} channels.")
    with replacing(path) as aside:
        module.write(volume, aside)


def is_own_mask(path: Path) -> bool:
    """True if `write` made the file."""
    try:
        with _blaming(path):
            return _format(path).writer(path) == SIGNATURE
    except InputError:
        return False


def _format(path: Path) -> ModuleType:
    return import_module(f"{__name__}.{_format_name(path)}")


def _format_name(path: Path) -> str:
    if not ending(path):
        raise InputError(f"{path}: has an ending that Segwright does not read. Convert it to {READABLE}.")
    return ENDINGS[ending(path).lower()]


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # each decoder has its own ways to fail on a damaged file
        raise InputError(f"{path}: cannot be read ({error}). Copy or export it again.") from error


@dataclass(frozen=True)
class _FileVoxels:
    """Names the file when damage shows only as the voxels are decoded."""

    path: Path
    voxels: Voxels

    @property
    def shape(self) -> Shape:
        return self.voxels.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.voxels.dtype.newbyteorder("=")

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        with _blaming(self.path):
            array = self.voxels[key]
            if array.dtype.kind not in "buif":
                raise InputError(f"holds {array.dtype} values. Export it with one real number a voxel and channel.")
            return array.astype(array.dtype.newbyteorder("="), copy=False)
