"""Writing a 2D mask or map as a tiled pyramid. It is read once, and each empty tile costs next to nothing."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from segwright.volumes.base import BaseVolume
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import CHUNK_SIDE
from segwright.volumes.sparse import is_blank

_SIDE = CHUNK_SIDE[2]
_TILE = (_SIDE, _SIDE)
_HALF = (_SIDE // 2, _SIDE // 2)
_COMPRESSION_LEVEL = 3


def write_pyramid(volume: BaseVolume, path: Path, metadata: dict[str, Any], options: dict[str, Any]) -> None:
    """Write an OME-TIFF whose levels take every second pixel of the one before, down to a single tile."""
    count = max(math.ceil(math.log2(max(volume.shape) / _SIDE)), 1)
    channels = (volume.channels,) if volume.channels > 1 else ()
    options = options | {"dtype": volume.voxels.dtype, "tile": _TILE, "compression": "zlib"}
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as file, tempfile.TemporaryFile(dir=path.parent) as scratch:
        pyramid = _Pyramid(volume, scratch)
        for level in range(count + 1):
            shape = Blocks(volume.shape, (2**level,) * 2).counts
            tags: dict[str, Any] = {"subfiletype": 1} if level else {"subifds": count, "metadata": metadata}
            file.write(pyramid.encode_tiles(level, shape), shape=(*channels, *shape), **options, **tags)


class _Pyramid:
    """Encodes the levels in order. Each tile that is not empty leaves a halved copy in a scratch file for the next."""

    def __init__(self, volume: BaseVolume, scratch: IO[bytes]) -> None:
        self._volume = volume
        self._dtype = volume.voxels.dtype
        self._scratch = scratch
        self._offsets: dict[tuple[int, int, Shape], int] = {}

    def encode_tiles(self, level: int, shape: Shape) -> Iterator[bytes]:
        empty = _compress(np.zeros(_TILE, self._dtype))
        for channel in range(self._volume.channels):
            for index in Blocks(shape, _TILE):
                tile = self._join_halves(level, channel, index) if level else self._read(channel, index)
                if tile is None or not tile.any():
                    yield empty
                    continue
                self._offsets[level, channel, index] = self._scratch.seek(0, 2)
                self._scratch.write(tile[::2, ::2].tobytes())
                yield _compress(tile)

    def _read(self, channel: int, index: Shape) -> Array | None:
        box = Blocks(self._volume.shape, _TILE).box(index)
        if is_blank(self._volume, box):
            return None
        tile = np.zeros(_TILE, self._dtype)
        tile[Box.of(box.shape).slices] = self._volume.read(box)[channel]
        return tile

    def _join_halves(self, level: int, channel: int, index: Shape) -> Array | None:
        tile = None
        quarters = Blocks(_TILE, _HALF)
        for row, column in quarters:
            offset = self._offsets.pop((level - 1, channel, (2 * index[0] + row, 2 * index[1] + column)), None)
            if offset is not None:
                tile = np.zeros(_TILE, self._dtype) if tile is None else tile
                self._scratch.seek(offset)
                half = np.frombuffer(self._scratch.read(tile.nbytes // 4), self._dtype)
                tile[quarters.box((row, column)).slices] = half.reshape(_HALF)
        return tile


def _compress(tile: Array) -> bytes:
    import imagecodecs

    return bytes(imagecodecs.deflate_encode(tile.tobytes(), level=_COMPRESSION_LEVEL))
