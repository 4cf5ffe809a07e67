"""OME-Zarr 0.1 to 0.5 (the finest level of the first image) and plain Zarr, with axes (y, x) or (z, y, x)."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from segwright.errors import InputError
from segwright.volumes.base import BaseVolume
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Box, Shape
from segwright.volumes.formats.attributes import add_channels_and_calibration, read_scales
from segwright.volumes.formats.axes import CHUNK_SIDE, ArrayWriter, ChannelsFirst, arrange_axes
from segwright.volumes.formats.guards import chunk_sizes, require_chunks
from segwright.volumes.formats.header import ImageHeader, make_volume
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.formats.scales import MM, Scale, former_spacing
from segwright.volumes.formats.zarr_images import AXIS_TYPES, find_image

ORDER = "zyx"
_LENGTH_UNITS = {
    MM[unit]: unit for unit in ("meter", "centimeter", "millimeter", "micrometer", "nanometer", "angstrom", "picometer")
}
_TIME_UNITS = re.compile(r"(milli|micro|nano|pico|femto)?second|minute|hour|day")


@dataclass(frozen=True)
class ZarrHeader(ImageHeader):
    """The Zarr version and the axes of an image, which its mask takes too."""

    zarr_format: Any = 2
    axes: dict[str, Scale] = field(default_factory=dict)
    """Each axis's scale, by letter, in the stored order. They are empty for an array without OME's metadata."""
    depth: str = "Z"


class Level(ArrayWriter):
    """One level of an image from `create`. Several processes may put boxes at once, if those share no chunk."""

    def chunk_files(self, box: Box) -> Iterator[str]:
        """Yield the paths, within the level, of the chunks that a box touches. An empty chunk has no file."""
        spans = dict(zip(self.spatial, zip(box.start, box.stop, strict=True), strict=True))
        ends = (spans.get(letter, (0, length)) for letter, length in zip(self.letters, self.array.shape, strict=True))
        indices = Blocks(self.array.shape, self.array.chunks).touching(Box(*zip(*ends, strict=True)))
        return map(self.array.metadata.encode_chunk_key, indices)


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the array at the path, or else the finest level of the group's image or label."""
    image = find_image(path, label=label)
    array = image.array
    if any("pickle" in repr(codec).lower() for codec in (*array.filters, *array.compressors)):
        raise InputError("is stored with pickle, which can execute code. Save it with another codec.")
    require_chunks(array, array.chunks, chunk_sizes(image.folder), label=label or image.is_mask)
    voxels = ChannelsFirst(array, "".join(image.axes), array.chunks, partial(_name_chunk, array))
    letters = [voxels.axes[index] for index in voxels.spatial]
    scales = tuple(image.axes[letter] for letter in letters)
    former = former_spacing(scales) if scales[-2].mm else ()
    if not any(scale.is_stated for scale in scales):
        scales = read_scales(array.attrs, voxels, path)
    axes = image.axes | dict(zip(letters, scales, strict=False))
    header = ZarrHeader(
        array.metadata.zarr_format,
        axes,
        voxels.depth,
        plane_kind=voxels.plane_kind,
        scales=scales,
        former_spacing=former,
    )
    header = add_channels_and_calibration(header, array.attrs)
    if image.channel_names:
        header = replace(header, channel_names=image.channel_names)
    return make_volume(voxels, header, path, label=label)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume as an image of one level."""
    create(path, volume, volume.channels, volume.voxels.dtype)
    open_level(path / "0").put(Box.of(volume.shape), volume.array)
    zarr.open_group(path, mode="r+").attrs["software"] = SOFTWARE


def create(
    path: Path, like: BaseVolume, channels: int, dtype: np.dtype[Any], chunk: Shape = (), steps: Sequence[Shape] = ()
) -> None:
    """Create an empty image on a grid. Each of `steps` adds a level that takes every so many voxels of the first."""
    header = like.header if isinstance(like.header, ZarrHeader) else ZarrHeader()
    dims = len(like.shape)
    spatial = f"{header.depth}YX"[-dims:]
    letters = arrange_axes(np.zeros((channels, *[1] * dims)), "".join(header.axes), spatial)[1]
    sizes = zip("XYZ", like.spacing[::-1], strict=False) if like.unit == "mm" else ()
    known = {letter: Scale(size * 1e3, "micrometer") for letter, size in sizes} | header.axes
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
            {"name": letter.lower(), "type": AXIS_TYPES.get(letter, "space")} | _unit_entry(axis)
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


def open_level(path: Path) -> Level:
    """Open a level of an image from `create` for writing."""
    spatial = str(zarr.open_group(path.parent, mode="r").attrs["spatial_axes"])
    return Level(zarr.open_array(path, mode="r+"), "".join(find_image(path, label=False).axes), spatial)


def _unit_entry(axis: Scale) -> dict[str, str]:
    """Return the axis's entry `unit` in OME's spelling. Other text from an image is not copied to its mask."""
    length = MM.get(axis.unit.strip().lower())
    if length:
        return {"unit": _LENGTH_UNITS[length]}
    return {"unit": axis.unit} if _TIME_UNITS.fullmatch(axis.unit) else {}


def _name_chunk(array: Any, index: Shape) -> str:
    sizes = zip(index, array.chunks, array.shards or array.chunks, strict=True)
    key = array.metadata.encode_chunk_key(tuple(i * size // shard for i, size, shard in sizes))
    return f"{array.path}/{key}".lstrip("/")
