"""The file formats. Each is a module, imported on first use, that `names.format_name` picks for a path.

A format's module has:
- `read(path, *, label)`, which returns a lazy volume. With `label`, the file is read as a label.
- `write(volume, path)` and `ORDER`, the axis order that `write` expects, if masks can be saved in the format.
- `companions(path)`, which returns the other files that a header names, if the format has any.
- `count_images(path)`, if a file can hold several images. `read` then takes `FILE/N` too: see `names.choose_image`.
"""

import zlib
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from segwright.errors import InputError
from segwright.storage.atomic import atomic_write, atomic_write_files
from segwright.storage.origins import Origin, write_with_origin
from segwright.storage.paths import walk_files
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Box
from segwright.volumes.formats.guards import describe_error, guard_voxels, wrap_errors
from segwright.volumes.formats.names import (
    READABLE_FORMATS,
    container,
    file_extension,
    format_name,
    holds_several_images,
    image_files,
    innermost_folder,
    is_series_in_folder,
)

CONTAINER_FORMATS = ("hdf5", "ome_zarr", "n5")
_VENDOR_FORMATS = ("nd2", "lif", "czi")
_MULTI_FILE_EXTENSIONS = (".hdr", ".hdr.gz", ".img", ".img.gz", ".nhdr", ".mhd", ".zarr", ".n5")


def read_file(path: Path, *, label: bool = False) -> BaseVolume:
    """Return the lazy volume at a path, in any format. Errors name the file, also when the voxels are read later."""
    if not container(path).exists():
        raise InputError(f"{path}: does not exist. Give the path of a {READABLE_FORMATS} image.")
    module = _import_format(path)
    with wrap_errors(path):
        volume = module.read(path, label=label)
        return replace(volume, voxels=guard_voxels(path, volume.voxels))


def list_images(path: Path) -> list[Path]:
    """Return a path for each of a file's images, such as its stage positions, or else the path itself."""
    if not holds_several_images(path):
        return [path]
    with wrap_errors(path):
        count = _import_format(path).count_images(path)
    return [path / f"{number:0{len(str(count))}}" for number in range(1, count + 1)] if count > 1 else [path]


def is_read_by_box(path: Path) -> bool:
    """Return whether a box can be read without loading the whole volume. Such a volume has axes (z, y, x)."""
    if format_name(path) == "mrc":
        return path.suffix.lower() != ".gz"
    return format_name(path) in (*CONTAINER_FORMATS, *_VENDOR_FORMATS, "tiff", "tiles", "slices")


def write(volume: BaseVolume, path: Path, origin: Origin | None = None) -> None:
    """Write the volume, replacing any file at the path. With an `origin`, the file is recorded as Segwright's."""
    module = _import_format(path)
    if not hasattr(module, "write") or container(path) != path:
        raise InputError(f"{path}: a mask cannot be saved in this form. Give a file such as mask.nii.gz or mask.tif.")
    several_files = path.name.lower().endswith(_MULTI_FILE_EXTENSIONS)
    atomic = atomic_write_files if several_files else atomic_write
    with write_with_origin(path, origin, several_files=several_files) if origin else atomic(path) as temporary:
        try:
            if "%" in path.name and path.suffix.lower() in (".nhdr", ".mhd"):
                raise RuntimeError("other programs take the % in its voxel file's name for a pattern")
            module.write(volume.in_order(module.ORDER), temporary)
        except RuntimeError as error:  # also from ITK or HDF5
            remedy = "Check the free space there, or choose another name."
            raise InputError(f"{path}: could not be written ({describe_error(error)}). {remedy}") from error


def mask_extension(image: Path, values: Collection[int]) -> str:
    """Return the extension for an image's mask: the image's own, or the closest that stores `values` losslessly."""
    name = format_name(image)
    if name == "slices":
        return ".tif"
    if name == "tiles":
        return ".ome.zarr"
    if name == "mrc":  # a mask in colours has no values but 0
        return ".mrc" if 0 <= min(values) < max(values) <= 65535 else ".ome.tif"
    if name in _VENDOR_FORMATS or file_extension(image).lower() in (".svs", ".ndpi"):
        return ".ome.tif"
    if name == "dicom":
        volume = read_file(image)
        if volume.placed:
            return ".nii.gz"
        if volume.shape[2] > 1:
            return ".tif"
    elif name != "picture":
        return file_extension(image) or ".zarr"
    if min(values) < 0 or max(values) > 65535:
        return ".tif"
    return file_extension(image) if file_extension(image).lower() == ".png" else ".png"


def list_source_files(path: Path) -> list[Path]:
    """Return every file that a volume's voxels or geometry come from."""
    if format_name(path) in ("ome_zarr", "n5"):
        return sorted(walk_files(path))
    if path.is_dir():
        return [file for part in image_files(innermost_folder(path)) for file in list_source_files(part)]
    module = _import_format(path)
    if is_series_in_folder(path):
        return module.list_dicom_files(path)
    companions = module.companions(path) if hasattr(module, "companions") else ()
    return [container(path), *filter(Path.is_file, companions)]


def sample_checksum(path: Path, label: bool = False) -> str:
    """Return a checksum of the shape and of a few small boxes, for a volume that is too large to read in full."""
    volume = read_file(path, label=label)
    total = zlib.crc32(repr((volume.channels, volume.shape)).encode())
    for tenths in (1, 3, 5, 7, 9):
        corner = tuple(length * tenths // 10 for length in volume.shape)
        values = volume.read(Box.of((32,) * len(corner), corner).clipped(volume.shape))
        total = zlib.crc32(values.tobytes(), total)
    return f"{total:08x}"


def _import_format(path: Path) -> ModuleType:
    return import_module(f"{__name__}.{format_name(path)}")
