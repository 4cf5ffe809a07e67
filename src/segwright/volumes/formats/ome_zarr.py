"""OME-Zarr 0.1 to 0.5 (the finest level of the first image) and plain Zarr, with axes (y, x) or (z, y, x)."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from segwright.errors import InputError
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.attributes import stated_scales, with_values_and_channels
from segwright.volumes.formats.axes import CHUNK_SIDE, MM, Arranged, stored_as
from segwright.volumes.formats.guards import chunk_sizes, require_chunks
from segwright.volumes.formats.header import ImageHeader, described
from segwright.volumes.formats.scales import Scale
from segwright.volumes.formats.zarr_images import AXIS_TYPES, find_image
from segwright.volumes.volume import Volume

ORDER = "zyx"
_LENGTH_UNITS = {
    MM[unit]: unit for unit in ("meter", "centimeter", "millimeter", "micrometer", "nanometer", "angstrom", "picometer")
}
_TIME_UNITS = re.compile(r"(milli|micro|nano|pico|femto)?second|minute|hour|day")


@dataclass(frozen=True)
class ZarrHeader(ImageHeader):
    zarr_format: Any = 2
    axes: dict[str, Scale] = field(default_factory=dict)
    """By letter, in the stored order. Empty scales are those of an array without OME's metadata."""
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
    image = find_image(path, label=label)
    array = image.array
    if any("pickle" in repr(codec).lower() for codec in (*array.filters, *array.compressors)):
        raise InputError("is stored with pickle, which can execute code. Save it with another codec.")
    require_chunks(array, chunk_sizes(image.folder), label=label or image.is_mask)
    voxels = Arranged(_Stored(array, array.shape, array.dtype, array.chunks), "".join(image.axes))
    letters = [voxels.axes[index] for index in voxels.spatial]
    scales = tuple(image.axes[letter] for letter in letters)
    sizes = [scale.mm for scale in scales]
    former = tuple(size or sizes[-1] for size in sizes) if all(sizes[-2:]) else ()
    if not any(scale.is_stated for scale in scales):
        scales = stated_scales(array.attrs, voxels, path)
    axes = image.axes | dict(zip(letters, scales, strict=False))
    header = ZarrHeader(
        array.metadata.zarr_format, axes, voxels.depth, stacked=voxels.stacked, scales=scales, former_spacing=former
    )
    header = with_values_and_channels(header, array.attrs)
    if image.channel_names:
        header = replace(header, channel_names=image.channel_names)
    return described(voxels, header, path, label=label)


def write(volume: Volume, path: Path, software: str) -> None:
    create(path, volume, volume.channels, volume.voxels.dtype)
    level_of(path / "0").put(Box.of(volume.shape), volume.array)
    zarr.open_group(path, mode="r+").attrs["software"] = software


def create(
    path: Path, like: Volume, channels: int, dtype: np.dtype[Any], chunk: Shape = (), steps: Sequence[Shape] = ()
) -> None:
    """An empty image on that grid. Each of `steps` adds a level that takes every so many voxels of the first."""
    header, dims = like.header if isinstance(like.header, ZarrHeader) else ZarrHeader(), len(like.shape)
    spatial = f"{header.depth}YX"[-dims:]
    letters = stored_as(np.zeros((channels, *[1] * dims)), "".join(header.axes), header.depth)[1]
    own = zip("XYZ", like.spacing[::-1], strict=False) if like.unit == "mm" else ()
    known = {letter: Scale(size * 1e3, "micrometer") for letter, size in own} | header.axes
    axes = {letter: known.get(letter, Scale()) for letter in letters}

    def stored(values: Iterable[int], for_channels: int = 1) -> Shape:
        by_letter = dict(zip(spatial, values, strict=True)) | {"C": for_channels}
        return tuple(by_letter.get(letter, 1) for letter in letters)

    def transforms(step: Shape) -> list[dict[str, Any]]:
        return [
            {"type": "scale", "scale": [(a.size or 1.0) * n for a, n in zip(axes.values(), stored(step), strict=True)]},
            {"type": "translation", "translation": [axis.origin for axis in axes.values()]},
        ]

    steps = [(1,) * dims, *steps]
    image: dict[str, Any] = {
        "axes": [
            {"name": letter.lower(), "type": AXIS_TYPES.get(letter, "space")} | _unit(axis)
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
    return Level(zarr.open_array(path, mode="r+"), "".join(find_image(path, label=False).axes), spatial)


def _unit(axis: Scale) -> dict[str, str]:
    """Return the axis's entry `unit` in OME's spelling. Other text from an image is not copied to its mask."""
    length = MM.get(axis.unit.strip().lower())
    if length:
        return {"unit": _LENGTH_UNITS[length]}
    return {"unit": axis.unit} if _TIME_UNITS.fullmatch(axis.unit) else {}
