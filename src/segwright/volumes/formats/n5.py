"""N5, which lists its axes from x. The voxel size is `resolution`, `pixelResolution` or COSEM's `transform`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from segwright.errors import InputError
from segwright.storage.text import read_json
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.attributes import numbers, stated_scales, texts
from segwright.volumes.formats.axes import (
    Arranged,
    chosen_array,
    chunks_for,
    named_axes,
    stored_by_box,
)
from segwright.volumes.formats.guards import chunk_sizes, require_chunks
from segwright.volumes.formats.header import ImageHeader, described, header_of
from segwright.volumes.formats.names import container
from segwright.volumes.formats.scales import Scale
from segwright.volumes.volume import Volume

ORDER = "zyx"
_DEEPEST = 4


@dataclass(frozen=True)
class N5Header(ImageHeader):
    name: str


@dataclass(frozen=True)
class _Stored:
    store: Any
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        spans = (slice(*span.indices(length)) for span, length in zip(key, self.shape, strict=True))
        return self.store[tuple(spans)].read().result()

    def chunk_name(self, index: Shape) -> str:
        return "/".join(map(str, index[::-1]))


def read(path: Path, *, label: bool) -> Volume:
    if not path.is_dir():
        raise InputError("is not an array in that N5 folder. Check the name.")
    found = {name.removesuffix("/s0"): name for name in _arrays(path, path)}
    array = path / found[chosen_array(found, path.name, label=label)]
    store = _open(array).T
    stored = _Stored(store, store.shape, store.dtype.numpy_dtype, store.chunk_layout.read_chunk.shape)
    require_chunks(stored, chunk_sizes(array), label=label)
    (own,) = _attributes(array)
    (group,) = _attributes(array.parent) * bool(re.fullmatch(r"s\d+", array.name)) or [{}]
    keys = group | own
    transform = keys["transform"] if isinstance(keys.get("transform"), dict) else {}
    voxels = Arranged(stored, named_axes(store.shape, list(keys.get("axes", ()))[::-1], transform.get("axes", ())))
    scales = stated_scales(_geometry(keys, own, transform), voxels, path)
    header = N5Header(
        array.relative_to(container(path)).as_posix(),
        stacked=voxels.stacked,
        scales=scales,
        former_spacing=_former_spacing(keys if array.name == "s0" else own, scales),
    )
    return described(voxels, header, path, label=label)


def write(volume: Volume, path: Path, software: str) -> None:
    name, dims = volume.header.name if isinstance(volume.header, N5Header) else "main", len(volume.shape)
    shape, letters, parts = stored_by_box(volume, "", "Z")
    metadata: dict[str, Any] = {
        "dimensions": shape[::-1],
        "blockSize": chunks_for(shape, letters, "Z", dims)[::-1],
        "dataType": volume.voxels.dtype.name,
        "compression": {"type": "gzip"},
        "axes": list(letters.lower()[::-1]),
    }
    if volume.unit == "mm":
        rest = len(shape) - dims
        metadata |= {"resolution": [size * 1e6 for size in volume.spacing[::-1]] + [1] * rest}
        metadata |= {"units": ["nm"] * dims + [""] * rest}
    elif header_of(volume).aspect:
        metadata["resolution"] = [scale.size for scale in header_of(volume).scales[::-1]] + [1] * (len(shape) - dims)
    try:
        store = _open(path / name, metadata).T
        for place, part in parts:
            store[place] = part
    except InputError:
        raise
    except ValueError as error:  # tensorstore's word for a full disk
        raise RuntimeError(str(error).partition(" [")[0]) from error
    (root,) = _attributes(path) or [{}]
    (path / "attributes.json").write_text(json.dumps(root | {"n5": "2.0.0", "software": software}), encoding="utf-8")


def _open(path: Path, metadata: dict[str, Any] | None = None) -> Any:
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": f"{path.resolve()}/"}}
    if metadata is None:
        return tensorstore.open(spec, read=True).result()
    return tensorstore.open(spec | {"metadata": metadata}, create=True).result()


def _attributes(folder: Path) -> list[dict[str, Any]]:
    """One, or none."""
    return [read_json(file)] if (file := folder / "attributes.json").is_file() else []


def _arrays(folder: Path, root: Path) -> Iterator[str]:
    """Of a pyramid, only the finest level."""
    if any("dimensions" in attributes for attributes in _attributes(folder)):
        yield folder.relative_to(root).as_posix()
    elif len(folder.relative_to(root).parts) < _DEEPEST:
        for inner in [folder / "s0"] if (folder / "s0").is_dir() else sorted(filter(Path.is_dir, folder.iterdir())):
            yield from _arrays(inner, root)


def _geometry(keys: dict[str, Any], own: dict[str, Any], transform: dict[str, Any]) -> dict[str, Any]:
    """Return `resolution`, `units` and `offset` from the slowest axis. `keys` has the pyramid's attributes too."""
    viewer = keys.get("pixelResolution")
    if viewer is None and not {"resolution", "units"} <= keys.keys() and "scale" in transform:  # from the slowest
        return {"resolution": transform["scale"], "units": transform.get("units"), "offset": transform.get("translate")}
    sizes = numbers(keys.get("resolution", viewer))
    units = texts(keys.get("units", keys.get("unit")))
    if isinstance(viewer, dict):
        sizes = numbers(viewer.get("dimensions"))
        units = texts(viewer.get("unit"))
    if not sizes:
        return {}
    if viewer is not None or "resolution" not in own:  # that of the finest level
        factors = [*numbers(own.get("downsamplingFactors")), *[1] * len(sizes)]
        sizes = [size * factor for size, factor in zip(sizes, factors, strict=False)]
    return {"resolution": sizes[::-1], "units": units[::-1], "offset": numbers(keys.get("offset"))[::-1]}


def _former_spacing(keys: dict[str, Any], scales: tuple[Scale, ...]) -> tuple[float, ...]:
    sizes = tuple(scale.mm for scale in scales)
    was_stated = {"resolution", "units"} <= keys.keys() or isinstance(keys.get("pixelResolution"), dict)
    return sizes if was_stated and all(sizes) else ()
