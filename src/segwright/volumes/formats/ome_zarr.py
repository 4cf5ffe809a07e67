"""OME-Zarr 0.1 to 0.5 (the finest level of the first image) and plain Zarr, with axes (y, x) or (z, y, x)."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.volumes.base import BaseVolume
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Box, Shape
from segwright.volumes.formats.axes import (
    CHUNK_SIDE,
    ArrayWriter,
    ChannelsFirst,
    arrange_axes,
    axis_letter,
    find_axes,
    unfold_time,
)
from segwright.volumes.formats.containers import choose_array, complete_header, read_scales
from segwright.volumes.formats.guards import chunk_sizes, require_chunks
from segwright.volumes.formats.header import MM_PER_UNIT, ImageHeader, Scale, former_spacing, get_header, make_volume
from segwright.volumes.formats.names import SOFTWARE, is_zarr

ORDER = "zyx"
_LENGTH_UNITS = ("meter", "centimeter", "millimeter", "micrometer", "nanometer", "angstrom", "picometer")
_TIME_UNITS = re.compile(r"(milli|micro|nano|pico|femto)?second|minute|hour|day")
_AXIS_TYPES = {"T": "time", "C": "channel"}


@dataclass(frozen=True)
class ZarrHeader(ImageHeader):
    """An image's Zarr version and its scales, by axis letter in stored order. Both are reused for its mask."""

    zarr_format: Any = 2
    axes: dict[str, Scale] = field(default_factory=dict)
    depth: str = "Z"
    is_mask: bool = False  # Segwright's masks have no chunks where they are empty


class Level(ArrayWriter):
    """One level of an image from `create`. Several processes may write at once, if their boxes share no chunk."""

    def stored_bytes(self, box: Box) -> int:
        """Return the size of the files of the chunks that a box touches. An empty chunk has no file."""
        stored = Box.from_key(self.make_key(box), self.array.shape)
        keys = map(self.array.metadata.encode_chunk_key, Blocks(self.array.shape, self.array.chunks).touching(stored))
        files = (self.array.store.root / key for key in keys)
        return sum(file.stat().st_size for file in files if file.exists())


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the array at the path, or else the finest level of the group's image or label."""
    folder, array, header = _find_image(path, label=label)
    array = _detect_nested_chunks(folder, array)
    if any("pickle" in repr(codec).lower() for codec in (*array.filters, *array.compressors)):
        raise InputError("is stored with pickle, which can execute code. Save it with another codec.")
    require_chunks(array, array.chunks, chunk_sizes(folder), label=label or header.is_mask)
    voxels = ChannelsFirst(array, "".join(header.axes), array.chunks, partial(_name_chunk, array), folds_time=True)
    letters = [voxels.axes[index] for index in voxels.spatial]
    scales = tuple(header.axes[letter] for letter in letters)
    former = former_spacing(scales) if scales[-2].mm else ()
    if not any(scale.is_stated for scale in scales):
        scales = read_scales(array.attrs, voxels, path)
    axes = header.axes | dict(zip(letters, scales, strict=False))
    header = replace(header, axes=axes, depth=voxels.depth, scales=scales, former_spacing=former)
    header = replace(header, interval=header.axes.get("T", Scale()))
    return make_volume(voxels, complete_header(header, voxels, array.attrs), path, label=label)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume as an image of one level."""
    create(path, volume, volume.channels, volume.voxels.dtype)
    level = open_level(path / "0")
    frames = get_header(volume).frames
    array = unfold_time(volume.array, frames) if frames > 1 else volume.array
    replace(level, spatial="TZYX" if frames > 1 else level.spatial).put(Box.of(array.shape[1:]), array)
    zarr.open_group(path, mode="r+").attrs["software"] = SOFTWARE


def create(
    path: Path, like: BaseVolume, channels: int, dtype: np.dtype[Any], chunk: Shape = (), steps: Sequence[Shape] = ()
) -> None:
    """Create an empty image on the grid of `like`. Each of `steps` adds a pyramid level with that stride per axis."""
    header = like.header if isinstance(like.header, ZarrHeader) else ZarrHeader()
    dims = len(like.shape)
    spatial = f"{header.depth}YX"[-dims:]
    letters = arrange_axes(np.zeros((channels, *[1] * dims)), "".join(header.axes), spatial)[1]
    sizes = zip("XYZ", like.spacing[::-1], strict=False) if like.unit == "mm" else ()
    known = {letter: Scale(size * 1e3, "micrometer") for letter, size in sizes} | header.axes
    axes = {letter: known.get(letter, Scale()) for letter in letters}

    def stored(values: Iterable[int], for_channels: int = 1, frames: int = 1) -> Shape:
        by_letter = {"T": frames, "C": for_channels} | dict(zip(spatial, values, strict=True))
        return tuple(by_letter.get(letter, 1) for letter in letters)

    def transforms(step: Shape) -> list[dict[str, Any]]:
        return [
            {"type": "scale", "scale": [(a.size or 1.0) * n for a, n in zip(axes.values(), stored(step), strict=True)]},
            {"type": "translation", "translation": [axis.origin for axis in axes.values()]},
        ]

    steps = [(1,) * dims, *steps]
    image: dict[str, Any] = {
        "axes": [_describe_axis(letter, axis) for letter, axis in axes.items()],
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
        shape = (shape[0] // header.frames, *shape[1:])
        chunks = stored(map(min, shape, chunk or (CHUNK_SIDE[dims],) * dims))
        lengths = stored(shape, channels, header.frames)
        group.create_array(str(number), shape=lengths, dtype=dtype, chunks=chunks, **options)
    group.attrs["spatial_axes"] = spatial


def open_level(path: Path) -> Level:
    """Open a level of an image from `create` for writing."""
    spatial = str(zarr.open_group(path.parent, mode="r").attrs["spatial_axes"])
    _, _, header = _find_image(path, label=False)
    return Level(zarr.open_array(path, mode="r+"), "".join(header.axes), spatial)


def _describe_axis(letter: str, axis: Scale) -> dict[str, str]:
    """Return OME's entry for an axis. An unknown unit is free text, so it is not copied from image to mask."""
    entry = {"name": letter.lower(), "type": _AXIS_TYPES.get(letter, "space")}
    length = MM_PER_UNIT.get(axis.unit.strip().lower())
    if length:
        return entry | {"unit": next(unit for unit in _LENGTH_UNITS if MM_PER_UNIT[unit] == length)}
    return entry | {"unit": axis.unit} if _TIME_UNITS.fullmatch(axis.unit) else entry


def _name_chunk(array: Any, index: Shape) -> str:
    sizes = zip(index, array.chunks, array.shards or array.chunks, strict=True)
    key = array.metadata.encode_chunk_key(tuple(i * size // shard for i, size, shard in sizes))
    return f"{array.path}/{key}".lstrip("/")


def _find_image(path: Path, *, label: bool) -> tuple[Path, Any, ZarrHeader]:
    """Return the folder, array and header at the path: in a group, the finest level of its image or of its label."""
    node: Any = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        return _array_image(path, node)
    metadata = _metadata(node)
    labels = _metadata(node["labels"]).get("labels") if label and "labels" in node else None
    if labels:
        chosen = choose_array([f"labels/{name}" for name in labels], path.name, label=True)
        return _find_image(path / chosen, label=True)
    if metadata.get("multiscales"):
        first, *others = metadata["multiscales"]
        finest = first["datasets"][0]
        _warn_of_unread_images(path, sorted({image["datasets"][0]["path"] for image in others} - {finest["path"]}))
        return _level_image(path, node, first, finest)
    if "plate" in metadata or "well" in metadata:
        fields = _list_fields(path, metadata)
        if len(fields) != 1:
            remedy = f"Give each as a case, as {path.name}/{min(fields, default='A/1/0')}, in a table of cases."
            raise InputError(f"is a plate or a well with {len(fields)} fields of view: {format_list(fields)}. {remedy}")
        return _find_image(path / fields[0], label=label)
    if "bioformats2raw.layout" in metadata:
        _warn_of_unread_images(path, sorted(name for name in node if name.isdecimal() and name != "0"))
        return _find_image(path / "0", label=label)
    names = [name for name, item in node.members(max_depth=3) if 2 <= getattr(item, "ndim", 0) <= 5]
    return _find_image(path / choose_array(names, path.name, label=label), label=label)


def _array_image(path: Path, array: Any) -> tuple[Path, Any, ZarrHeader]:
    """Return the array as a level of the pyramid that lists it, or else as a plain array."""
    for parent in filter(is_zarr, path.parents[:2]):
        group = zarr.open(parent, mode="r")
        for image in _metadata(group).get("multiscales", []):
            for level in image["datasets"]:
                if parent / level["path"] == path:
                    return _level_image(parent, group, image, level)
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS") or ()
    axes = dict.fromkeys(find_axes(array.shape, names, array.attrs.get("axis_names") or ()), Scale())
    return path, array, ZarrHeader(array.metadata.zarr_format, axes)


def _level_image(path: Path, group: Any, image: dict[str, Any], level: dict[str, Any]) -> tuple[Path, Any, ZarrHeader]:
    array = group[level["path"]]
    channels = (_metadata(group).get("omero") or {}).get("channels") or ()
    names = tuple(str(channel.get("label") or "") for channel in channels)
    axes = _ome_axes(image, level, array.ndim)
    header = ZarrHeader(array.metadata.zarr_format, axes, is_mask="spatial_axes" in group.attrs, channel_names=names)
    return path / level["path"], array, header


def _detect_nested_chunks(folder: Path, array: Any) -> Any:
    """Return the array, set to read nested chunk folders if it has them. From OME-Zarr 0.2 these may be undeclared."""
    if array.metadata.zarr_format == 2 and array.metadata.dimension_separator != "/":
        first = next((part for part in folder.iterdir() if part.name[0].isdecimal()), None)
        if first and first.is_dir():
            return zarr.Array(zarr.AsyncArray(replace(array.metadata, dimension_separator="/"), array.store_path))
    return array


def _list_fields(path: Path, metadata: dict[str, Any]) -> list[str]:
    if "well" in metadata:
        return [image["path"] for image in metadata["well"]["images"]]
    wells = {well["path"]: _metadata(zarr.open(path / well["path"], mode="r")) for well in metadata["plate"]["wells"]}
    return [f"{well}/{name}" for well, keys in wells.items() for name in _list_fields(path, keys)]


def _warn_of_unread_images(path: Path, others: list[str]) -> None:
    if others:
        message = "%s holds %d more image(s). Only the first is read. A path names another, as in %s/%s."
        log.warning(message, path, len(others), path.name, others[0])


def _metadata(node: Any) -> dict[str, Any]:
    return dict(node.attrs.get("ome", node.attrs))


def _ome_axes(image: dict[str, Any], level: dict[str, Any], count: int) -> dict[str, Scale]:
    """Return each axis's scale: the level's transformations, followed by the pyramid's."""
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx"[-count:])]
    by_type = {kind: letter for letter, kind in _AXIS_TYPES.items()}
    letters = [by_type.get(axis.get("type", ""), axis_letter(axis["name"])) for axis in axes]
    if len(set(letters)) != count or len(letters) != count or not {"Y", "X"} <= set(letters) <= set("TCZYX"):
        names = ", ".join(axis["name"] for axis in axes)
        raise InputError(f"names the axes {names} for an array of {count}. Name each t, c, z, y or x.")
    scale = np.ones(count)
    shift = np.zeros(count)
    for step in (*level.get("coordinateTransformations", ()), *image.get("coordinateTransformations", ())):
        if "path" in step or step.get("type") not in ("scale", "translation", "identity", None):
            raise InputError("has a transformation other than a listed scale or translation. Export it without that.")
        scale = scale * step.get("scale", 1)
        shift = shift * step.get("scale", 1) + step.get("translation", 0)
    units = [str(axis.get("unit") or "") for axis in axes]
    return dict(zip(letters, map(Scale, scale.tolist(), units, shift.tolist()), strict=True))
