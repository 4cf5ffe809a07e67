"""HDF5, with axes (y, x) or (z, y, x). The voxel size is the attribute `element_size_um`, as in Fiji and PlantSeg."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from segwright.errors import InputError, some
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.axes import Arranged, chosen_array, chunks_for, named_axes, stored_by_box
from segwright.volumes.formats.names import container
from segwright.volumes.volume import Volume

ORDER = "zyx"


@dataclass(frozen=True)
class Hdf5Header:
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
        found: list[str] = []
        file.visititems(lambda name, item: found.append(name) if 2 <= getattr(item, "ndim", 0) <= 5 else None)
        name = chosen_array(found, source.name, label=label) if source == path else path.relative_to(source).as_posix()
        if not isinstance(array := file.get(name), h5py.Dataset):
            raise InputError(f"is not an array in that file, which holds {some(found, 10)}. Name one of those.")
        voxels = Arranged(_Stored(source, name, array.shape, array.dtype, array.chunks), _axes(array))
        sizes = np.ravel(array.attrs.get("element_size_um", [])).astype(float)[-len(voxels.spatial) :] / 1e3
    is_stated = len(sizes) == len(voxels.spatial) and (sizes > 0).all()
    volume = Volume.from_spacing(voxels, sizes.tolist() if is_stated else None)
    return replace(volume, header=Hdf5Header(name, voxels.axes, voxels.depth))


def write(volume: Volume, path: Path, signature: str) -> None:
    header = volume.header if isinstance(volume.header, Hdf5Header) else Hdf5Header("main", "")
    shape, axes, parts = stored_by_box(volume, header.axes.replace("C", "C" * (volume.channels > 1)), header.depth)
    chunks = chunks_for(shape, axes, header.depth, len(volume.shape))
    with h5py.File(path, "w", locking=False) as file:
        file.attrs["software"] = signature
        stored = file.create_dataset(header.name, shape, volume.voxels.dtype, chunks=chunks, compression="gzip")
        for place, part in parts:
            stored[place] = part
        for dimension, axis in zip(stored.dims, axes, strict=True):
            dimension.label = axis.lower()
        if volume.unit == "mm":
            stored.attrs["element_size_um"] = np.array(volume.spacing) * 1e3


def writer(path: Path) -> str:
    with _open(path) as file:
        arrays: list[str] = []
        file.visititems(lambda name, item: arrays.append(name) if isinstance(item, h5py.Dataset) else None)
        return str(file.attrs.get("software", "")) if len(file) == len(arrays) == 1 else ""  # the user may add some


def _open(path: Path) -> h5py.File:
    return h5py.File(path, "r", locking=False)  # clusters' file systems often have no locks


def _axes(array: h5py.Dataset) -> str:
    """From HDF5's own labels, ilastik's tags, or an attribute `axes`."""
    stated = array.attrs.get("axes", "")
    options = [[dimension.label for dimension in array.dims], stated.decode() if isinstance(stated, bytes) else stated]
    if "axistags" in array.attrs:
        options.insert(0, [axis["key"] for axis in json.loads(array.attrs["axistags"])["axes"]])
    return named_axes(array.shape, *options)
