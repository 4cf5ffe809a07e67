"""Zeiss's CZI, read by Zeiss's pylibCZIrw. Each scene is an image, and a mosaic's tiles are laid side by side."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

import numpy as np

from segwright.errors import InputError, require_extra
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.czi_layout import check_layout
from segwright.volumes.formats.header import Scale
from segwright.volumes.formats.names import BIO_FORMATS, choose_image, container, image_number
from segwright.volumes.formats.planes import PlanarImage, Planes, check_plane_count

_PIXEL_TYPES = {
    "Gray8": ("u1", 1),
    "Gray16": ("u2", 1),
    "Gray32Float": ("f4", 1),
    "Bgr24": ("u1", 3),
    "Bgr48": ("u2", 3),
    "Bgr96Float": ("f4", 3),
}
"""The type of a value and the number of colours."""
_OTHER_AXES = {"R": "rotations", "I": "illuminations", "H": "phases", "V": "views", "B": "acquisition blocks"}
_DIMENSIONS = "Metadata/Information/Image/Dimensions"


@dataclass(frozen=True)
class _Tile:
    """A stored part of a plane, at full resolution. `box` is in pixels of the stage."""

    place: Mapping[str, int]
    box: Box
    pixel_type: str


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the scene that the path names, or else the first."""
    source = container(path)
    scenes = _list_scenes(source)
    with _open(source) as file:
        metadata = fromstring(file.raw_metadata)
    scene = sorted(scenes)[choose_image(source, image_number(path), len(scenes))]
    tiles = scenes[scene]
    types = {tile.pixel_type for tile in tiles}
    if len(types) > 1 or not types <= set(_PIXEL_TYPES):
        raise InputError(f"has pixels of type {' and '.join(sorted(types))}. Export it with one type for all channels.")
    dtype, colours = _PIXEL_TYPES[types.pop()]
    spans = {axis: _span([tile.place.get(axis, 0) for tile in tiles]) for axis in ("T", "Z", "C", *_OTHER_AXES)}
    stored = {tuple(tile.place.get(axis, 0) for axis in spans) for tile in tiles}
    check_plane_count(path, len(stored), math.prod(map(len, spans.values())))
    rows = _span([row for tile in tiles for row in (tile.box.start[0], tile.box.stop[0] - 1)])
    columns = _span([column for tile in tiles for column in (tile.box.start[1], tile.box.stop[1] - 1)])
    spans |= {"Y": rows, "X": columns}
    sizes = {_OTHER_AXES.get(axis, axis): len(span) for axis, span in spans.items()} | {"S": colours}
    names = [channel.get("Name", "") for channel in metadata.findall(f"{_DIMENSIONS}/Channels/Channel")]
    if len(names) > sizes["C"]:  # the scene has only some of the file's channels
        names = names[spans["C"].start : spans["C"].stop]
    reader = partial(_read_planes, source, scene if "S" in tiles[0].place else None, spans)
    tile = dict(zip("YX", tiles[0].box.shape, strict=True))
    image = PlanarImage(reader, np.dtype(dtype), sizes, _read_scales(metadata), names, tile)
    return image.make_volume(path, label=label)


def count_images(path: Path) -> int:
    """Return the number of scenes."""
    return len(_list_scenes(path))


def _open(path: Path) -> Any:
    require_extra("czi", "A CZI file", "pylibCZIrw")
    from pylibCZIrw.czi import open_czi

    return open_czi(str(path))


def _list_scenes(path: Path) -> dict[int, list[_Tile]]:
    scenes: dict[int, list[_Tile]] = {}

    def add(_: int, block: Any) -> bool:
        area = block.logicalRect
        tile = _Tile(block.coordinate.to_dict(), Box.of((area.h, area.w), (area.y, area.x)), block.pixelType.name)
        scenes.setdefault(tile.place.get("S", 0), []).append(tile)
        return True

    opener = _open(path)  # a missing extra is reported first
    check_layout(path)
    with opener as file:
        file.enumerate_subblocks_subset(add, only_layer0=True)
    if not scenes:
        raise InputError(f"holds no planes at the resolution that it declares. {BIO_FORMATS}")
    return scenes


def _span(indices: list[int]) -> range:
    return range(min(indices), max(indices) + 1)


def _read_scales(metadata: Element) -> dict[str, Scale]:
    distances = metadata.findall("Metadata/Scaling/Items/Distance")
    scales = {distance.get("Id", ""): Scale(float(distance.findtext("Value") or 0), "m") for distance in distances}
    times = [float(time) for time in metadata.findtext(f"{_DIMENSIONS}/T/Positions/List/Offsets", "").split()]
    increment = float(metadata.findtext(f"{_DIMENSIONS}/T/Positions/Interval/Increment") or 0)
    return scales | {"T": Scale(float(np.diff(times).mean()) if len(times) > 1 else increment, "s")}


def _read_planes(
    path: Path, scene: int | None, spans: Mapping[str, range], planes: Planes, box: Box
) -> Iterator[Array]:
    region = (spans["X"][box.start[1]], spans["Y"][box.start[0]], *box.shape[::-1])
    first = {axis: spans[axis].start for axis in _OTHER_AXES}
    with _open(path) as file:
        for time, depth in planes:
            place = first | {"T": spans["T"][time], "Z": spans["Z"][depth]}
            channels = [file.read(region, place | {"C": channel}, scene) for channel in spans["C"]]
            yield np.stack(channels)[..., ::-1]  # colours are stored as blue, green, red
