"""Reading and writing volumes. Each format is a module, imported on first use.

It has `read`; `write` and `ORDER` if masks can be saved in it; `companions` if it has files beside a header.
"""

import os
import zlib
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from segwright.errors import InputError
from segwright.storage.atomic import atomic_write, replacing_set
from segwright.storage.origins import Origin, write_with_origin
from segwright.volumes.box import Box
from segwright.volumes.formats.guards import FileVoxels, cause_of, naming_errors
from segwright.volumes.formats.names import READABLE, container, ending, exists, format_name, image_files, innermost
from segwright.volumes.volume import Volume

_OF_SEVERAL_FILES = (".hdr", ".hdr.gz", ".img", ".img.gz", ".nhdr", ".mhd", ".zarr", ".n5")
HOLDING_MANY_ARRAYS = ("hdf5", "ome_zarr", "n5")
_READ_BY_BOX = (*HOLDING_MANY_ARRAYS, "tiff", "tiles", "slices")
_READ_LABELS_APART = (*_READ_BY_BOX, "picture")
_SAMPLES, _SAMPLE_SIDE = 5, 32


def read(path: str | os.PathLike[str]) -> Volume:
    """Opens an image or a mask. The header is read now, and the voxels when they are first used.

    The path is a file, a folder of slices, a DICOM series, a Zarr, or an array inside a file: `cells.h5/raw`.
    """
    return _opened(Path(path), label=False)


def read_label(path: Path) -> Volume:
    """As `read`, but where a file holds both an image and its label, the label."""
    return _opened(path, label=True)


def is_read_by_box(path: Path) -> bool:
    """True if a part can be read without the rest. Such a volume's axes run (z, y, x)."""
    return format_name(path) in _READ_BY_BOX


def write(volume: Volume, path: Path, origin: Origin | None = None) -> None:
    """Writes it in place of whatever is there. With an `origin`, the file is recorded as Segwright's."""
    module = _format(path)
    if not hasattr(module, "write") or container(path) != path:
        raise InputError(f"{path}: a mask cannot be saved in this form. Give a file such as mask.nii.gz or mask.tif.")
    several_files = path.name.lower().endswith(_OF_SEVERAL_FILES)
    if origin:
        writing = write_with_origin(path, origin, several_files=several_files)
    else:
        writing = replacing_set(path) if several_files else atomic_write(path)
    with writing as aside:
        try:
            module.write(volume.in_order(module.ORDER), aside, "Segwright")
        except RuntimeError as error:  # from ITK or HDF5
            raise InputError(
                f"{path}: could not be written ({cause_of(error)}). Check the free space there, or choose another name."
            ) from error


def mask_ending(image: Path, values: Collection[int]) -> str:
    """The image's own ending, or the nearest one that holds a mask of those values without loss."""
    name, own = format_name(image), ending(image)
    if name == "slices":
        return ".tif"
    if name == "tiles":
        return ".ome.zarr"
    if name == "dicom":
        if (volume := read(image)).placed:
            return ".nii.gz"
        name = "picture" if volume.shape[2] == 1 else "tiff"
        own = ".tif"
    if name != "picture":
        return own or ".zarr"
    if min(values) < 0 or max(values) > 65535:
        return ".tif"
    return own if own.lower() == ".png" else ".png"


def files_of(path: Path) -> list[Path]:
    """Every file that the voxels or the geometry come from."""
    if format_name(path) == "tiles":
        return [path, *_format(path).companions(path)]
    if format_name(path) in ("ome_zarr", "n5"):
        return sorted(p for p in path.rglob("*") if p.is_file() and not p.name.startswith(("._", ".DS_Store")))
    if path.is_dir():
        return [file for part in image_files(innermost(path)) for file in files_of(part)]
    module = _format(path)
    return [container(path), *(module.companions(path) if hasattr(module, "companions") else ())]


def sample_mark(path: Path, label: bool = False) -> str:
    """A checksum of the shape and of a few small boxes, for a volume that is too large to read through."""
    volume = _opened(path, label=label)
    total = zlib.crc32(repr((volume.channels, volume.shape)).encode())
    for share in range(1, 2 * _SAMPLES, 2):
        corner = tuple(length * share // (2 * _SAMPLES) for length in volume.shape)
        values = volume.read(Box.of((_SAMPLE_SIDE,) * len(corner), corner).clipped(volume.shape))
        total = zlib.crc32(values.tobytes(), total)
    return f"{total:08x}"


def _opened(path: Path, *, label: bool) -> Volume:
    if not exists(path):
        raise InputError(f"{path}: does not exist. Give the path of a {READABLE} image.")
    module = import_module(f"{__name__}.{(name := format_name(path))}")
    with naming_errors(path):
        volume = module.read(path, label=label) if name in _READ_LABELS_APART else module.read(path)
        return replace(volume, voxels=FileVoxels(path, volume.voxels))


def _format(path: Path) -> ModuleType:
    return import_module(f"{__name__}.{format_name(path)}")
