"""OME-Zarr 0.1 to 0.5 (the finest level of the first image) and plain Zarr, with axes (y, x) or (z, y, x)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from segwright.errors import InputError
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import CHUNK_SIDE, MM, Arranged, chosen_array, named_axes, stored_as
from segwright.volumes.formats.names import is_zarr
from segwright.volumes.volume import Volume

ORDER = "zyx"
_TYPES = {"T": "time", "C": "channel"}


@dataclass(frozen=True)
class _Axis:
    scale: float = 1.0
    translation: float = 0.0
    unit: str | None = None


@dataclass(frozen=True)
class ZarrHeader:
    zarr_format: Any = 2
    axes: dict[str, _Axis] = field(default_factory=dict)
    """By letter, in the stored order."""
    depth: str = "Z"


@dataclass(frozen=True)
class Level:
    """One level of an image that we made. Processes may put boxes at once, if those share no chunk."""

    array: Any
    letters: str
    spatial: str

    def put(self, box: Box, values: Array) -> None:
        """`values` are channels first."""
        spans = dict(zip(self.spatial, box.slices, strict=True))
        place = tuple(spans.get(letter, slice(None)) for letter in self.letters)
        self.array[place] = stored_as(values, self.letters, self.spatial[0])[0]

    def chunk_files(self, box: Box) -> Iterator[str]:
        """Their paths within the level. An empty chunk has none."""
        spans = dict(zip(self.spatial, zip(box.start, box.stop, strict=True), strict=True))
        ends = (spans.get(letter, (0, length)) for letter, length in zip(self.letters, self.array.shape, strict=True))
        indices = Blocks(self.array.shape, self.array.chunks).touching(Box(*zip(*ends, strict=True)))
        return map(self.array.metadata.encode_chunk_key, indices)


@dataclass(frozen=True)
class _Stored:
    array: Any
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        return self.array[key]

    def chunk_name(self, index: Shape) -> str:
        """Its file."""
        sizes = zip(index, self.chunks, self.array.shards or self.chunks, strict=True)
        key = self.array.metadata.encode_chunk_key(tuple(i * size // shard for i, size, shard in sizes))
        return f"{self.array.path}/{key}".lstrip("/")


def read(path: Path, *, label: bool) -> Volume:
    array, axes = _image(path, label=label)
    if any("pickle" in repr(codec).lower() for codec in (*array.filters, *array.compressors)):
        raise InputError("is stored with pickle, which can execute code. Save it with another codec.")
    voxels = Arranged(_Stored(array, array.shape, array.dtype, array.chunks), "".join(axes))
    spatial = [axes[voxels.axes[index]] for index in voxels.spatial]
    sizes = [axis.scale * MM.get(str(axis.unit).lower(), 0) for axis in spatial]
    if all(sizes[-2:]) and not sizes[0]:  # time, as in a TIFF
        sizes[0] = sizes[-1]
    volume = Volume.from_spacing(voxels, sizes if all(sizes) else None)
    return replace(volume, header=ZarrHeader(array.metadata.zarr_format, axes, voxels.depth))


def write(volume: Volume, path: Path, signature: str) -> None:
    create(path, volume, volume.channels, volume.voxels.dtype)
    level_of(path / "0").put(Box.of(volume.shape), volume.array)
    sign(path, signature)


def create(
    path: Path, like: Volume, channels: int, dtype: np.dtype[Any], chunk: Shape = (), steps: Sequence[Shape] = ()
) -> None:
    """An empty image on that grid. Each of `steps` adds a level that takes every so many voxels of the first."""
    header, dims = like.header if isinstance(like.header, ZarrHeader) else ZarrHeader(), len(like.shape)
    spatial = f"{header.depth}YX"[-dims:]
    letters = stored_as(np.zeros((channels, *[1] * dims)), "".join(header.axes), header.depth)[1]
    own = zip("XYZ", like.spacing[::-1], strict=False) if like.unit == "mm" else ()
    known = {letter: _Axis(size * 1e3, unit="micrometer") for letter, size in own} | header.axes
    axes = {letter: known.get(letter, _Axis()) for letter in letters}

    def stored(values: Iterable[int], for_channels: int = 1) -> Shape:
        by_letter = dict(zip(spatial, values, strict=True)) | {"C": for_channels}
        return tuple(by_letter.get(letter, 1) for letter in letters)

    def transforms(step: Shape) -> list[dict[str, Any]]:
        return [
            {"type": "scale", "scale": [a.scale * n for a, n in zip(axes.values(), stored(step), strict=True)]},
            {"type": "translation", "translation": [axis.translation for axis in axes.values()]},
        ]

    steps = [(1,) * dims, *steps]
    image: dict[str, Any] = {
        "axes": [
            {"name": letter.lower(), "type": _TYPES.get(letter, "space")} | ({"unit": axis.unit} if axis.unit else {})
            for letter, axis in axes.items()
        ],
        "datasets": [{"path": str(n), "coordinateTransformations": transforms(step)} for n, step in enumerate(steps)],
    }
    options: dict[str, Any]
    if header.zarr_format == 2:
        attributes: dict[str, Any] = {"multiscales": [image | {"version": "0.4"}]}
        options = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    else:
        attributes = {"ome": {"version": "0.5", "multiscales": [image]}}
        options = {"dimension_names": [letter.lower() for letter in letters]}
    group = zarr.create_group(path, zarr_format=header.zarr_format, attributes=attributes, overwrite=True)
    for number, step in enumerate(steps):
        shape = Blocks(like.shape, step).counts
        chunks = stored(map(min, shape, chunk or (CHUNK_SIDE[dims],) * dims))
        group.create_array(str(number), shape=stored(shape, channels), dtype=dtype, chunks=chunks, **options)
    group.attrs["spatial_axes"] = spatial


def level_of(path: Path) -> Level:
    spatial = str(zarr.open_group(path.parent, mode="r").attrs["spatial_axes"])
    return Level(zarr.open_array(path, mode="r+"), "".join(_image(path, label=False)[1]), spatial)


def sign(path: Path, signature: str) -> None:
    zarr.open_group(path, mode="r+").attrs["software"] = signature


def writer(path: Path) -> str:
    group = zarr.open_group(path, mode="r")
    is_ours = all(name.isdecimal() for name in group)  # the user may have added arrays
    return str(group.attrs.get("software", "")) if is_ours else ""


def _image(path: Path, *, label: bool) -> tuple[Any, dict[str, _Axis]]:
    node: Any = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        parent = _metadata(zarr.open(path.parent, mode="r")) if is_zarr(path.parent) else {}
        for image in parent.get("multiscales", []):  # one level of a pyramid
            if level := next((level for level in image["datasets"] if level["path"] == path.name), None):
                return node, _ome_axes(image, level)
        names: Any = getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS") or ()
        return node, dict.fromkeys(named_axes(node.shape, names), _Axis())
    metadata = _metadata(node)
    if label and "labels" in node and (listed := _metadata(node["labels"]).get("labels")):
        return _image(path / chosen_array([f"labels/{n}" for n in listed], path.name, label=True), label=False)
    if images := metadata.get("multiscales"):
        level = images[0]["datasets"][0]
        return node[level["path"]], _ome_axes(images[0], level)
    if "bioformats2raw.layout" in metadata:
        return _image(path / "0", label=label)
    names = [name for name, item in node.members(max_depth=3) if 2 <= getattr(item, "ndim", 0) <= 5]
    return _image(path / chosen_array(names, path.name, label=label), label=False)


def _metadata(node: Any) -> dict[str, Any]:
    return dict(node.attrs.get("ome", node.attrs))


def _ome_axes(image: dict[str, Any], level: dict[str, Any]) -> dict[str, _Axis]:
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
    scale, shift = np.ones(len(axes)), np.zeros(len(axes))
    for step in (*level.get("coordinateTransformations", ()), *image.get("coordinateTransformations", ())):
        scale, shift = scale * step.get("scale", 1), shift * step.get("scale", 1) + step.get("translation", 0)
    by_type = {kind: letter for letter, kind in _TYPES.items()}
    letters = [by_type.get(axis.get("type", ""), axis["name"].upper()) for axis in axes]
    if len(set(letters)) < len(letters) or not {"Y", "X"} <= set(letters) <= set("TCZYX"):
        raise InputError(f"has the axes {', '.join(axis['name'] for axis in axes)}. Name them t, c, z, y and x.")
    return {
        letter: _Axis(size, origin, axis.get("unit"))
        for letter, size, origin, axis in zip(letters, scale.tolist(), shift.tolist(), axes, strict=True)
    }
