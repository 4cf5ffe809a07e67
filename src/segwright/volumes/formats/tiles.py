"""PyTorch Connectomics' JSON list of sections, each a 2D image or a grid of tiles. It has no voxel size."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt

from segwright.errors import InputError, format_shape
from segwright.storage.text import read_json_as
from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import read_file
from segwright.volumes.formats.header import decode_colours, get_header
from segwright.volumes.formats.names import format_name
from segwright.volumes.resampling import Resize

_LARGE_GRID_TILES = 10_000


class _Tiles(BaseModel):
    image: list[str]
    depth: PositiveInt
    height: PositiveInt
    width: PositiveInt
    tile_size: PositiveInt | tuple[PositiveInt, PositiveInt]
    tile_st: tuple[int, int] = (0, 0)
    tile_ratio: PositiveFloat | tuple[PositiveFloat, PositiveFloat] = 1
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64", "float32"] = "uint8"
    allow_missing: bool = False
    _folder: Path
    _is_label: bool

    def grid(self, section: int) -> Blocks:
        plane = (self.height, self.width)
        size = self.tile_size if "{row}" in self.image[section] else plane
        return Blocks(plane, (size, size) if isinstance(size, int) else size)

    def file(self, section: int, index: Shape) -> Path:
        """Return a tile's path. A relative path starts at the JSON file's folder."""
        row = str(index[0] + self.tile_st[0])
        column = str(index[1] + self.tile_st[1])
        return self._folder / self.image[section].replace("{row}", row).replace("{column}", column)

    def read_box(self, key: tuple[slice, ...]) -> Array:
        sections = range(self.depth)[key[1]]
        wanted = Box.from_key(key[2:], (self.height, self.width))
        result = np.zeros((1, len(sections), *wanted.shape), self.dtype)  # takes no memory until a tile fits
        for plane, section in zip(result[0], sections, strict=True):
            grid = self.grid(section)
            for index in grid.touching(wanted):
                box = grid.box(index)
                shared = box & wanted
                file = self.file(section, index)
                if file.is_file():
                    plane[shared.within(wanted).slices] = self._read_tile(file, box, grid)[shared.within(box).slices]
                elif self.allow_missing:
                    plane[shared.within(wanted).slices] = 0 if self._is_label else 128
                else:
                    raise InputError(
                        f'its tile {file} is missing. Restore it, or add "allow_missing": true to this list, which '
                        "makes such a tile grey in an image, and 0 in a label."
                    )
        return result[key[0]]

    def _read_tile(self, file: Path, box: Box, grid: Blocks) -> Array:
        volume = None if format_name(file) == "tiles" else read_file(file, label=self._is_label)
        if volume is None or len(volume.shape) != 2:
            raise InputError(f"its tile {file} is not a 2D picture. List one for each tile of each section.")
        array = volume.array if self._is_label else decode_colours(volume.array, get_header(volume), file)
        tile = array[0]
        if len(array) >= 3 and self._is_label:
            tile = np.tensordot([65536, 256, 1], array[:3], 1)
        elif len(array) >= 3 and (array[1:3] != tile).any():
            raise InputError(f"its tile {file} is in colour. Save the image's tiles in grey.")
        dtype = np.dtype(self.dtype)
        if dtype.kind != "f" and tile.max() > np.iinfo(dtype).max:
            raise InputError(f"its tile {file} holds {tile.max()}, too large for {dtype}. Set a wider dtype.")
        shape = tuple(np.rint(np.multiply(tile.shape, self.tile_ratio)).astype(int).tolist())
        if shape != tile.shape:
            tile = Resize(tile.shape, shape).resample(tile, "nearest" if self._is_label else "linear")
            tile = tile.round() if dtype.kind != "f" else tile
        is_too_large = len(grid) > 1 and any(n > size for n, size in zip(tile.shape, grid.block, strict=True))
        if is_too_large or any(n < needed for n, needed in zip(tile.shape, box.shape, strict=True)):
            cause = f"its tile {file} gives {format_shape(tile.shape)} pixels, where {format_shape(box.shape)} belong"
            raise InputError(f"{cause}. Check tile_size, tile_ratio, height and width.")
        return tile


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the volume that a list of tiles describes."""
    tiles = _read_listing(path, label=label)
    shape = (1, tiles.depth, *tiles.grid(0).shape)
    grain = 4 * math.prod(tiles.grid(0).block)
    return BaseVolume.from_spacing(LazyVoxels(shape, np.dtype(tiles.dtype), tiles.read_box, grain))


def companions(path: Path) -> Iterator[Path]:
    """Return the tiles that the list names."""
    tiles = _read_listing(path, label=False)
    return (tiles.file(section, index) for section in range(tiles.depth) for index in tiles.grid(section))


def _read_listing(path: Path, *, label: bool) -> _Tiles:
    tiles: _Tiles = read_json_as(path, _Tiles, "Correct that key.")
    if len(tiles.image) != tiles.depth:
        raise InputError(f"lists {len(tiles.image)} sections, but its depth is {tiles.depth}. Correct one of them.")
    for name in tiles.image:
        if ("{row}" in name) != ("{column}" in name):
            raise InputError(f"{name} needs both {{row}} and {{column}}, or neither. Correct it.")
    tiles._folder = path.parent
    tiles._is_label = label
    grid = tiles.grid(0)
    last = tiles.file(0, tuple(count - 1 for count in grid.counts))
    if len(grid) > _LARGE_GRID_TILES and not tiles.allow_missing and not last.is_file():
        cause = f"declares {len(grid):,} tiles a section, but the last, {last}, is missing"
        raise InputError(f"{cause}. Check height and width.")
    return tiles
