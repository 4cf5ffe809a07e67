"""Reading the levels of a slide tile by tile. A level's index of tiles is parsed once, since it can list millions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.volumes.base import LazyVoxels
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import ChannelsFirst
from segwright.volumes.formats.guards import CUT_SHORT

_OPEN_LEVELS = 8


@dataclass(frozen=True)
class _Plane:
    """Where the tiles of one plane are, row by row, and how they are decoded."""

    path: Path
    offsets: Sequence[int]
    sizes: Sequence[int]
    decode: Callable[[bytes, int], Any]


def is_scan(file: Any) -> bool:
    """Return whether the file is an SVS or an NDPI. A patch that Aperio's viewer exported as a TIFF is neither."""
    return file.is_ndpi or (file.is_svs and (file.filename.lower().endswith(".svs") or file.series[0].is_pyramidal))


def list_levels(file: Any, series: Any) -> list[Any]:
    """Return the levels of a 2D series, finest first, if it is a scanner's slide or a tiled pyramid. Else none."""
    is_slide = is_scan(file) or (series.is_pyramidal and series.keyframe.is_tiled)
    is_flat = all(axis in "CSYX" or length == 1 for axis, length in zip(series.axes, series.shape, strict=True))
    return sorted(series.levels, key=lambda level: -level.keyframe.imagewidth) if is_slide and is_flat else []


def open_level(opener: Callable[[], Any], index: int, number: int, level: Any) -> ChannelsFirst:
    """Return the lazy voxels of `level`, which is that number of `list_levels` for the series at `index`."""
    page = level.keyframe
    separate, _, height, width, samples = page.shaped
    shape = (len(level) * separate, height, width, samples)
    tile = (page.tilelength, page.tilewidth) if page.is_tiled else (min(page.rowsperstrip, height), width)
    read = partial(_read_tiles, (opener, index, number), shape, tile, level.dtype)
    return ChannelsFirst(LazyVoxels(shape, level.dtype, read), "CYXS", (1, *tile, samples))


@lru_cache(_OPEN_LEVELS)
def _list_planes(opener: Callable[[], Any], index: int, number: int) -> list[_Plane]:
    planes = []
    with opener() as file:
        for page in list_levels(file, file.series[index])[number]:
            if page is None:
                raise InputError(f"lacks a plane of level {number}. {CUT_SHORT}")
            first = page.keyframe
            decode = partial(first.decode, jpegtables=page.jpegtables, jpegheader=first.jpegheader)
            path = Path(page.parent.filehandle.path)
            separate = first.shaped[0]
            offsets = np.reshape(page.dataoffsets, (separate, -1)).tolist()
            sizes = np.reshape(page.databytecounts, (separate, -1)).tolist()
            planes += [_Plane(path, *each, decode) for each in zip(offsets, sizes, strict=True)]
    return planes


def _read_tiles(level: tuple[Any, ...], shape: Shape, tile: Shape, dtype: Any, key: tuple[slice, ...]) -> Array:
    """Return a box of the array (plane, y, x, sample). A tile that the scanner left out is 0."""
    box = Box.from_key(key[1:3], shape[1:3])
    tiles = Blocks(shape[1:3], tile)
    planes = _list_planes(*level)[key[0]]
    result = np.zeros((len(planes), *box.shape, shape[3]), dtype)
    for plane, target in zip(planes, result, strict=True):
        with plane.path.open("rb") as stream:
            for row, column in tiles.touching(box):
                number = row * tiles.counts[1] + column
                if plane.offsets[number] and plane.sizes[number]:
                    stream.seek(plane.offsets[number])
                    data = stream.read(plane.sizes[number])
                    if len(data) < plane.sizes[number]:  # a JPEG decoder would make up the rest
                        raise EOFError("the file ends before it")
                    stored = tiles.box((row, column))
                    shared = stored & box
                    target[shared.within(box).slices] = plane.decode(data, number)[0][0][shared.within(stored).slices]
    return result[..., key[3]]
