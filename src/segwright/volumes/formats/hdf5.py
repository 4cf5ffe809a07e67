"""HDF5, with axes (y, x) or (z, y, x). The voxel size is in the attributes of the array or of its groups."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from segwright.errors import InputError, format_list
from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.box import Array
from segwright.volumes.formats.axes import ArrayWriter, ChannelsFirst, choose_layout, find_axes
from segwright.volumes.formats.containers import choose_array, complete_header, parse_numbers, parse_texts, read_scales
from segwright.volumes.formats.guards import require_chunks
from segwright.volumes.formats.header import ImageHeader, Scale, make_volume
from segwright.volumes.formats.names import BIO_FORMATS, SOFTWARE, container

ORDER = "zyx"
_PYRAMID_PATTERNS = {
    "a BigDataViewer file": re.compile(r"t\d+/s\d+/\d+/cells"),
    "an Imaris file": re.compile(r"DataSet/ResolutionLevel \d+/TimePoint \d+/Channel \d+/Data"),
}
"""Array names of HDF5-based formats that store the voxel size, channels and true shape elsewhere."""


@dataclass(frozen=True)
class Hdf5Header(ImageHeader):
    """The name and the axes of an image's array, which are reused for its mask."""

    name: str = "main"
    axes: str = ""
    depth: str = "Z"


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the array that the path names, or else the file's image or label."""
    source = container(path)
    with h5py.File(source, "r", locking=False) as file:  # clusters' file systems often have no locks
        name = path.relative_to(source).as_posix()
        if source == path:
            arrays = _list_arrays(file)
            for kind, pattern in _PYRAMID_PATTERNS.items():
                if any(map(pattern.fullmatch, arrays)):
                    raise InputError(f"is {kind}, which Segwright does not read. {BIO_FORMATS}")
            name = choose_array(arrays, path.name, label=label)
        array = file.get(name)
        if not isinstance(array, h5py.Dataset):
            names = format_list(_list_arrays(file), 10)
            raise InputError(f"is not an array in that file, which holds {names}. Name one of those.")
        _require_stored(array, source, label=label)
        stored = LazyVoxels(array.shape, array.dtype, partial(_read_box, source, name))
        voxels = ChannelsFirst(stored, _read_axes(array), array.chunks)
        dims = len(voxels.spatial)
        microns = parse_numbers(array.attrs.get("element_size_um"))[-dims:]
        former = tuple(size / 1e3 for size in microns) if len(microns) == dims and min(microns) > 0 else ()
        scales = _find_scales(file, name, voxels, path)
        header = Hdf5Header(name, voxels.axes, voxels.depth, scales=scales, former_spacing=former)
        return make_volume(voxels, complete_header(header, voxels, array.attrs), path, label=label)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume as one array, with the name and the axes of its image."""
    header = volume.header if isinstance(volume.header, Hdf5Header) else Hdf5Header()
    spatial = f"{header.depth}YX"[-len(volume.shape) :]
    wanted = header.axes if volume.channels > 1 else header.axes.replace("C", "")
    shape, axes, chunks = choose_layout(volume, wanted, spatial)
    with h5py.File(path, "w", locking=False) as file:
        file.attrs["software"] = SOFTWARE
        stored = file.create_dataset(header.name, shape, volume.voxels.dtype, chunks=chunks, compression="gzip")
        ArrayWriter(stored, axes, spatial).copy_from(volume)
        for dimension, axis in zip(stored.dims, axes, strict=True):
            dimension.label = axis.lower()
        if volume.unit == "mm":
            stored.attrs["element_size_um"] = np.array(volume.spacing) * 1e3
        elif header.scales and all(scale.is_stated and not scale.mm for scale in header.scales):
            by_axis = dict(zip(spatial, header.scales, strict=True))
            stored.attrs["resolution"] = [by_axis.get(axis, Scale(1)).size for axis in axes]
            stored.attrs["offset"] = [by_axis.get(axis, Scale(1)).origin for axis in axes]


def _read_box(path: Path, name: str, key: tuple[slice, ...]) -> Array:
    with h5py.File(path, "r", locking=False) as file:  # reopened for each box, so that no file stays open
        return file[name][key]


def _list_arrays(file: h5py.File) -> list[str]:
    found: list[str] = []
    file.visititems(lambda name, item: found.append(name) if 2 <= getattr(item, "ndim", 0) <= 5 else None)
    return found


def _read_axes(array: h5py.Dataset) -> str:
    """Return the axes by ilastik's tags, HDF5's labels, or an attribute `axes`: `zyx`, `z, y, x` or a list."""
    words = re.findall("[A-Za-z]+", " ".join(parse_texts(array.attrs.get("axes"))))
    labels = [dimension.label for dimension in array.dims]
    return find_axes(array.shape, [tag["key"] for tag in _axis_tags(array)], labels, words, "".join(words))


def _axis_tags(array: h5py.Dataset) -> list[dict[str, Any]]:
    return json.loads(array.attrs["axistags"])["axes"] if "axistags" in array.attrs else []


def _find_scales(file: h5py.File, name: str, voxels: ChannelsFirst, path: Path) -> tuple[Scale, ...]:
    """Return the scales from the array's attributes, else from its nearest group's, else from ilastik's tags."""
    inside = PurePosixPath(name)
    for owner in (inside, *inside.parents):
        scales = read_scales(file[str(owner)].attrs, voxels, path)
        if scales:
            return scales
    sizes = [tag.get("resolution", 0) for tag in _axis_tags(file[name])]
    return read_scales({"resolution": sizes}, voxels, path) if any(sizes) else ()


def _require_stored(array: h5py.Dataset, file: Path, *, label: bool) -> None:
    """Refuse an array that lacks its voxels, for which HDF5 would return a fill value."""
    if array.is_virtual:
        for name in {source.file_name for source in array.virtual_sources()} - {"."}:
            if "%" not in name and not (file.parent / name).exists():
                raise InputError(f"its voxels lie in {name}, which is missing. Put that file beside it.")
    elif not array.external:
        require_chunks(array, array.chunks, [array.id.get_storage_size()], label=label)
