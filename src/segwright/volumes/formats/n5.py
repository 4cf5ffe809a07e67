"""N5, which lists its axes from x. The voxel size is `resolution` with `units`, or `pixelResolution`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from segwright.errors import InputError
from segwright.storage.text import read_json
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.axes import (
    MM,
    Arranged,
    chosen_array,
    chunks_for,
    named_axes,
    stored_by_box,
)
from segwright.volumes.formats.names import container
from segwright.volumes.volume import Volume

ORDER = "zyx"
_DEEPEST = 4


@dataclass(frozen=True)
class N5Header:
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
    store, stated = _open(array).T, _attributes(array.parent) * (array.name == "s0") + _attributes(array)
    keys = {key: value for attributes in stated for key, value in attributes.items()}
    stored = _Stored(store, store.shape, store.dtype.numpy_dtype, store.chunk_layout.read_chunk.shape)
    voxels = Arranged(stored, named_axes(store.shape, list(keys.get("axes", ()))[::-1]))
    sizes = _sizes(keys, store.ndim)
    spacing = [sizes[axis] for axis in voxels.spatial]
    volume = Volume.from_spacing(voxels, spacing if all(spacing) else None)
    return replace(volume, header=N5Header(array.relative_to(container(path)).as_posix()))


def write(volume: Volume, path: Path, signature: str) -> None:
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
    try:
        store = _open(path / name, metadata).T
        for place, part in parts:
            store[place] = part
    except InputError:
        raise
    except ValueError as error:  # tensorstore's word for a full disk
        raise RuntimeError(str(error).partition(" [")[0]) from error
    (root,) = _attributes(path) or [{}]
    (path / "attributes.json").write_text(json.dumps(root | {"n5": "2.0.0", "software": signature}), encoding="utf-8")


def writer(path: Path) -> str:
    is_ours = len(list(_arrays(path, path))) == 1  # the user may have added arrays
    return "".join(str(attributes.get("software", "")) for attributes in _attributes(path)) * is_ours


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


def _sizes(keys: dict[str, Any], count: int) -> list[float]:
    """In mm, from the slowest axis, and 0 where none is stated."""
    sizes, units = keys.get("resolution", ()), keys.get("units", ())
    if isinstance(viewer := keys.get("pixelResolution"), dict):
        sizes, units = viewer.get("dimensions", ()), [viewer.get("unit", "")] * count
    factors = [*keys.get("downsamplingFactors", ()), *[1] * count] if viewer else [1] * count
    found = [size * n * MM.get(str(unit).lower(), 0) for size, unit, n in zip(sizes, units, factors, strict=False)]
    return [*found, *[0.0] * count][:count][::-1]
