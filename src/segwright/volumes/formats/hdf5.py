"""HDF5, with axes (y, x) or (z, y, x). The voxel size is in the attributes of the array or of its groups."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from segwright.errors import InputError, format_list
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.attributes import numbers, stated_scales, texts, with_values_and_channels
from segwright.volumes.formats.axes import Arranged, chosen_array, chunks_for, named_axes, stored_by_box
from segwright.volumes.formats.guards import require_chunks
from segwright.volumes.formats.header import ImageHeader, described
from segwright.volumes.formats.names import BIO_FORMATS, container
from segwright.volumes.formats.scales import Scale
from segwright.volumes.volume import Volume

ORDER = "zyx"
_PYRAMIDS = {
    "a BigDataViewer file": re.compile(r"t\d+/s\d+/\d+/cells"),
    "an Imaris file": re.compile(r"DataSet/ResolutionLevel \d+/TimePoint \d+/Channel \d+/Data"),
}
"""By the names of their arrays. They keep the voxel size, the channels and the true shape or type elsewhere."""


@dataclass(frozen=True)
class Hdf5Header(ImageHeader):
    name: str
    axes: str
    depth: str = "Z"


@dataclass(frozen=True)
class _Stored:
    """Opened anew for each read, so that no file stays open."""

    file: Path
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        with _open(self.file) as file:
            return file[self.name][key]


def read(path: Path, *, label: bool) -> Volume:
    source = container(path)
    with _open(source) as file:
        if source == path:
            found = _arrays_in(file)
            _refuse_pyramids(found)
            name = chosen_array(found, source.name, label=label)
        else:
            name = path.relative_to(source).as_posix()
        array = file.get(name)
        if not isinstance(array, h5py.Dataset):
            held = format_list(_arrays_in(file), 10)
            raise InputError(f"is not an array in that file, which holds {held}. Name one of those.")
        _require_stored(array, source, label=label)
        voxels = Arranged(_Stored(source, name, array.shape, array.dtype, array.chunks), _axes(array))
        own = numbers(array.attrs.get("element_size_um"))[-len(voxels.spatial) :]
        header = Hdf5Header(
            name,
            voxels.axes,
            voxels.depth,
            stacked=voxels.stacked,
            scales=_scales(file, name, voxels, path),
            former_spacing=tuple(size / 1e3 for size in own)
            if len(own) == len(voxels.spatial) and min(own) > 0
            else (),
        )
        return described(voxels, with_values_and_channels(header, array.attrs), path, label=label)


def write(volume: Volume, path: Path, software: str) -> None:
    header = volume.header if isinstance(volume.header, Hdf5Header) else Hdf5Header("main", "")
    shape, axes, parts = stored_by_box(volume, header.axes.replace("C", "C" * (volume.channels > 1)), header.depth)
    chunks = chunks_for(shape, axes, header.depth, len(volume.shape))
    with h5py.File(path, "w", locking=False) as file:
        file.attrs["software"] = software
        stored = file.create_dataset(header.name, shape, volume.voxels.dtype, chunks=chunks, compression="gzip")
        for place, part in parts:
            stored[place] = part
        for dimension, axis in zip(stored.dims, axes, strict=True):
            dimension.label = axis.lower()
        if volume.unit == "mm":
            stored.attrs["element_size_um"] = np.array(volume.spacing) * 1e3
        elif header.scales and all(scale.is_stated and not scale.mm for scale in header.scales):
            by_axis = dict(zip(f"{header.depth}YX"[-len(volume.shape) :], header.scales, strict=True))
            stored.attrs["resolution"] = [by_axis.get(axis, Scale(1)).size for axis in axes]
            stored.attrs["offset"] = [by_axis.get(axis, Scale(1)).origin for axis in axes]


def _open(path: Path) -> h5py.File:
    return h5py.File(path, "r", locking=False)  # clusters' file systems often have no locks


def _arrays_in(file: h5py.File) -> list[str]:
    """Return the names of the arrays that may be images."""
    found: list[str] = []
    file.visititems(lambda name, item: found.append(name) if 2 <= getattr(item, "ndim", 0) <= 5 else None)
    return found


def _axes(array: h5py.Dataset) -> str:
    """From ilastik's tags, HDF5's own labels, or an attribute `axes`: `zyx`, `z, y, x` or a list."""
    words = re.findall("[A-Za-z]+", " ".join(texts(array.attrs.get("axes"))))
    labels = [dimension.label for dimension in array.dims]
    return named_axes(array.shape, [tag["key"] for tag in _axis_tags(array)], labels, words, "".join(words))


def _axis_tags(array: h5py.Dataset) -> list[dict[str, Any]]:
    return json.loads(array.attrs["axistags"])["axes"] if "axistags" in array.attrs else []


def _scales(file: h5py.File, name: str, voxels: Arranged, path: Path) -> tuple[Scale, ...]:
    """Return those that the array states, or else the nearest of its groups, or else ilastik's tags."""
    inside = PurePosixPath(name)
    for owner in (inside, *inside.parents):
        scales = stated_scales(file[str(owner)].attrs, voxels, path)
        if scales:
            return scales
    sizes = [tag.get("resolution", 0) for tag in _axis_tags(file[name])]
    return stated_scales({"resolution": sizes}, voxels, path) if any(sizes) else ()


def _refuse_pyramids(names: list[str]) -> None:
    for kind, pattern in _PYRAMIDS.items():
        if any(map(pattern.fullmatch, names)):
            raise InputError(f"is {kind}, which Segwright does not read. {BIO_FORMATS}")


def _require_stored(array: h5py.Dataset, file: Path, *, label: bool) -> None:
    """Refuse an array that lacks its voxels, for which HDF5 would give a fill value."""
    if array.is_virtual:
        for name in {source.file_name for source in array.virtual_sources()} - {"."}:
            if "%" not in name and not (file.parent / name).exists():
                raise InputError(f"its voxels lie in {name}, which is missing. Put that file beside it.")
    elif not array.external:
        require_chunks(array, [array.id.get_storage_size()], label=label)
