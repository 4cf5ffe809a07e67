"""N5, which lists its axes from x. The voxel size is `resolution`, `pixelResolution` or COSEM's `transform`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tensorstore

from segwright.errors import InputError
from segwright.storage.text import read_json
from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import ArrayWriter, ChannelsFirst, choose_layout, find_axes
from segwright.volumes.formats.containers import choose_array, parse_numbers, parse_texts, read_scales
from segwright.volumes.formats.guards import chunk_sizes, require_chunks
from segwright.volumes.formats.header import ImageHeader, get_header, make_volume
from segwright.volumes.formats.names import SOFTWARE, container

ORDER = "zyx"
_MAX_GROUP_DEPTH = 4


@dataclass(frozen=True)
class N5Header(ImageHeader):
    """The name of an image's array, which is reused for its mask."""

    name: str


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the array at the path, or else the folder's image or label. For a pyramid, return the finest level."""
    if not path.is_dir():
        raise InputError("is not an array in that N5 folder. Check the name.")
    names = {name.removesuffix("/s0"): name for name in _list_arrays(path, path)}
    array = path / names[choose_array(names, path.name, label=label)]
    store: Any = tensorstore.open(_make_spec(array), read=True).result().T  # with its slowest axis first
    stored = LazyVoxels(store.shape, store.dtype.numpy_dtype, partial(_read_box, store))
    chunks = store.chunk_layout.read_chunk.shape
    require_chunks(stored, chunks, chunk_sizes(array), label=label)
    level = _read_attributes(array)
    keys = _read_attributes(array.parent) | level if re.fullmatch(r"s\d+", array.name) else level
    transform = keys["transform"] if isinstance(keys.get("transform"), dict) else {}
    axes = find_axes(store.shape, list(keys.get("axes", ()))[::-1], transform.get("axes", ()))
    voxels = ChannelsFirst(stored, axes, chunks, _name_chunk)
    scales = read_scales(_geometry(keys, level, transform), voxels, path)
    former_keys = keys if array.name == "s0" else level
    had_size = {"resolution", "units"} <= former_keys.keys() or isinstance(former_keys.get("pixelResolution"), dict)
    sizes = tuple(scale.mm for scale in scales)
    name = array.relative_to(container(path)).as_posix()
    former = sizes if had_size and all(sizes) else ()
    header = N5Header(name, plane_kind=voxels.plane_kind, scales=scales, former_spacing=former)
    return make_volume(voxels, header, path, label=label)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume as one array, named like its image's array."""
    name = volume.header.name if isinstance(volume.header, N5Header) else "main"
    dims = len(volume.shape)
    spatial = "ZYX"[-dims:]
    shape, letters, chunks = choose_layout(volume, "", spatial)
    metadata: dict[str, Any] = {
        "dimensions": shape[::-1],
        "blockSize": chunks[::-1],
        "dataType": volume.voxels.dtype.name,
        "compression": {"type": "gzip"},
        "axes": list(letters.lower()[::-1]),
    }
    other_axes = len(shape) - dims
    if volume.unit == "mm":
        metadata["resolution"] = [size * 1e6 for size in volume.spacing[::-1]] + [1] * other_axes
        metadata["units"] = ["nm"] * dims + [""] * other_axes
    elif get_header(volume).aspect:
        metadata["resolution"] = [scale.size for scale in get_header(volume).scales[::-1]] + [1] * other_axes
    try:
        store = tensorstore.open(_make_spec(path / name) | {"metadata": metadata}, create=True).result().T
        ArrayWriter(store, letters, spatial).copy_from(volume)
    except InputError:
        raise
    except ValueError as error:  # what tensorstore raises for a full disk
        raise RuntimeError(str(error).partition(" [")[0]) from error
    attributes = _read_attributes(path) | {"n5": "2.0.0", "software": SOFTWARE}
    (path / "attributes.json").write_text(json.dumps(attributes), encoding="utf-8")


def _make_spec(path: Path) -> dict[str, Any]:
    return {"driver": "n5", "kvstore": {"driver": "file", "path": f"{path.resolve()}/"}}


def _read_box(store: Any, key: tuple[slice, ...]) -> Array:
    return store[Box.from_key(key, store.shape).slices].read().result()


def _name_chunk(index: Shape) -> str:
    return "/".join(map(str, index[::-1]))


def _read_attributes(folder: Path) -> dict[str, Any]:
    file = folder / "attributes.json"
    return read_json(file) if file.is_file() else {}


def _list_arrays(folder: Path, root: Path) -> Iterator[str]:
    if "dimensions" in _read_attributes(folder):
        yield folder.relative_to(root).as_posix()
    elif len(folder.relative_to(root).parts) < _MAX_GROUP_DEPTH:
        subfolders = [folder / "s0"] if (folder / "s0").is_dir() else sorted(filter(Path.is_dir, folder.iterdir()))
        for subfolder in subfolders:
            yield from _list_arrays(subfolder, root)


def _geometry(keys: dict[str, Any], level: dict[str, Any], transform: dict[str, Any]) -> dict[str, Any]:
    """Return `resolution`, `units` and `offset`, slowest axis first. `keys` includes the pyramid's attributes."""
    viewer = keys.get("pixelResolution")
    if viewer is None and not {"resolution", "units"} <= keys.keys() and "scale" in transform:  # slowest axis first
        return {"resolution": transform["scale"], "units": transform.get("units"), "offset": transform.get("translate")}
    sizes = parse_numbers(keys.get("resolution", viewer))
    units = parse_texts(keys.get("units", keys.get("unit")))
    if isinstance(viewer, dict):
        sizes = parse_numbers(viewer.get("dimensions"))
        units = parse_texts(viewer.get("unit"))
    if not sizes:
        return {}
    if viewer is not None or "resolution" not in level:  # `sizes` is the finest level's spacing
        factors = [*parse_numbers(level.get("downsamplingFactors")), *[1] * len(sizes)]
        sizes = [size * factor for size, factor in zip(sizes, factors, strict=False)]
    return {"resolution": sizes[::-1], "units": units[::-1], "offset": parse_numbers(keys.get("offset"))[::-1]}
