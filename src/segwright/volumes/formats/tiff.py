"""TIFF, ImageJ TIFF and OME-TIFF (the first series), with axes (y, x) or (z, y, x)."""

import logging
import math
import mmap
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from segwright.errors import InputError
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import MM, Arranged, stored_as
from segwright.volumes.volume import Volume

ORDER = "zyx"
_IMAGEJ_TYPES, _MOST_FOR_IMAGEJ = (np.uint8, np.uint16, np.float32), 2**32 - 2**26
_TILE, _AT_ONCE = 256, 2**22
_LOSS = re.compile(
    "page offset|offset to page|corrupted (tag list|file)|TiffTag 270 .* offset|are zeroed|failed to read"
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TiffHeader:
    imagej_unit: str | None
    """The unit in which an ImageJ file gave its voxel size. A mask states its own in the same one."""
    may_be_slices: bool = False
    """Given no axes, tifffile tags a stack of three or four slices as planes of colour."""
    in_colour: bool = False


@contextmanager
def _whole() -> Iterator[None]:
    """Where pages are cut off or missing, tifffile only logs it, and gives the rest."""
    losses, thread, logger = [], threading.get_ident(), logging.getLogger("tifffile")

    def keeps(record: logging.LogRecord) -> bool:
        if is_loss := record.thread == thread and bool(_LOSS.search(record.getMessage())):
            losses.append(record)
        return not is_loss

    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))  # a program may have silenced it
    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)
    if losses:
        raise InputError("is cut short, or lacks some of its pages. Copy or export it again, as one file.")


@dataclass(frozen=True)
class _Stored:
    """A box costs only the tiles or strips that it touches."""

    path: Path
    pages: Any
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    @_whole()
    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        if all(len(range(n)[span]) == n for n, span in zip(self.shape, key, strict=True)):
            return tifffile.imread(self.path, key=self.pages).reshape(self.shape)
        with tifffile.TiffFile(self.path) as file:
            if self.pages is not None:
                return np.stack([series.asarray()[key[1:]] for series in file.series[key[0]]])
            if (offset := file.series[0].dataoffset) is not None:  # stored as it is, perhaps as one strip a plane
                mapped = np.memmap(self.path, self.dtype.newbyteorder(file.byteorder), "r", offset, self.shape)
                return _copied_from(mapped, key)
            with file.series[0].aszarr(level=0) as store:
                import zarr

                return np.asarray(zarr.open_array(store, mode="r")[key])


def _copied_from(mapped: Any, key: tuple[slice, ...]) -> Array:
    """Row by row along the first axis, so that the file's pages do not stay resident."""
    result = np.empty(mapped[key].shape, mapped.dtype)
    for target, row in zip(result, mapped[key], strict=True):
        target[...] = row
        if hasattr(mmap, "MADV_DONTNEED"):
            mapped.base.madvise(mmap.MADV_DONTNEED)
    return result


@_whole()
def read(path: Path) -> Volume:
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        axes, shape, dtype = series.axes, series.shape, series.dtype
        if len(file.series) > 1 and all(s.shape == shape and s.kind == "shaped" for s in file.series):
            key: Any = slice(None)  # a stack that was appended page by page
            axes, shape = "Z" + axes, (len(file.series), *shape)
        else:
            key = None
            if not file.is_ome and (rest := sum(s.shape[-2:] == shape[-2:] for s in file.series[1:])):
                log.warning("%s holds %d more image(s) like its first. Only the first is read.", path, rest)
        page = series.keyframe
        piece = dict(zip("YX", page.tile[-2:] if page.tile else (page.rowsperstrip, page.imagewidth), strict=True))
        chunks = tuple(
            min(piece.get(axis, n if axis == "S" else 1) or n, n) for axis, n in zip(axes, shape, strict=True)
        )
        unnamed = series.kind == "shaped" and "axes" not in (file.shaped_metadata or [{}])[0]
        unit = str((file.imagej_metadata or {}).get("unit", ""))
        sizes = _ome_sizes(file) if file.is_ome else _imagej_sizes(file, unit)
    voxels = Arranged(_Stored(path, key, shape, dtype, chunks), axes)
    volume = Volume.from_spacing(voxels, sizes and sizes[1 - len(voxels.shape) :])
    return replace(
        volume, header=TiffHeader(unit if unit.lower() in MM else None, unnamed and axes == "SYX", "S" in axes)
    )


def write(volume: Volume, path: Path, signature: str) -> None:
    is_held, axes = isinstance(volume.voxels, np.ndarray), "ZYX"[-len(volume.shape) :]
    colour = is_held and volume.looks_like_colours
    array, stored = stored_as(
        volume.array if is_held else np.broadcast_to(np.zeros((), volume.voxels.dtype), volume.voxels.shape),
        axes + "C" if colour else axes[:-2] + "C" * (volume.channels > 1) + "YX",
        "Z",
    )
    is_large = array.nbytes > _MOST_FOR_IMAGEJ
    metadata: dict[str, Any] = {"axes": stored.replace("C", "S") if colour else stored}
    options: dict[str, Any] = {"software": signature}
    if ".ome." in path.name.lower() or is_large or array.dtype not in _IMAGEJ_TYPES:
        options |= {"ome": True, "bigtiff": is_large}
        if volume.unit == "mm":
            metadata |= {f"PhysicalSize{axis}": size * 1e3 for axis, size in zip(axes, volume.spacing, strict=True)}
    else:
        options["imagej"] = True
        if volume.unit == "mm":
            unit = (volume.header.imagej_unit if isinstance(volume.header, TiffHeader) else None) or "um"
            sizes = [size / MM[unit.lower()] for size in volume.spacing]
            options["resolution"] = (1 / sizes[-1], 1 / sizes[-2])
            metadata["unit"] = unit if unit.isascii() else f"\\u{ord(unit[0]):04X}{unit[1:]}"
            if len(sizes) == 3:
                metadata["spacing"] = sizes[0]
    photometric = "rgb" if colour else "minisblack"
    if not is_held:
        options |= {"shape": array.shape, "dtype": array.dtype, "tile": (_TILE, _TILE), "buffersize": _AT_ONCE}
    data = array if is_held else _tiles(volume)
    tifffile.imwrite(path, data, photometric=photometric, compression="zlib", metadata=metadata, **options)


def _tiles(volume: Volume) -> Iterator[Array]:
    """In the file's order. Planes are read several at once while they are small, and otherwise tile by tile."""
    plane, depth = volume.shape[-2:], math.prod(volume.shape[:-2])
    tiles, at_once = Blocks(plane, (_TILE, _TILE)), _AT_ONCE // (volume.channels * math.prod(plane))

    def planes(first: int, count: int, box: Box) -> Array:
        whole = Box((first, *box.start), (min(first + count, depth), *box.stop))
        return volume.read(whole).swapaxes(0, 1) if len(volume.shape) == 3 else volume.read(box)[None]

    for first in range(0, depth, at_once or 1):
        if at_once:
            held = planes(first, at_once, Box.of(plane))
            yield from (page[box.slices] for page in held.reshape(-1, *plane) for box in tiles.boxes())
        else:
            yield from (planes(first, 1, box)[0, c] for c in range(volume.channels) for box in tiles.boxes())


def writer(path: Path) -> str:
    with tifffile.TiffFile(path) as file:
        return file.pages.first.software


def _imagej_sizes(file: tifffile.TiffFile, unit: str) -> tuple[float, ...] | None:
    """Sizes (z, y, x) in mm. Without an ImageJ unit, the resolution tags are taken to describe a print."""
    if unit.lower() not in MM:
        return None
    metadata = file.imagej_metadata or {}
    across, down = file.pages.first.resolution
    sizes = {"zunit": abs(metadata.get("spacing", 1)) or 1, "yunit": 1 / down, "unit": 1 / across}
    return tuple(size * MM.get(str(metadata.get(key, unit)).lower(), MM[unit.lower()]) for key, size in sizes.items())


def _ome_sizes(file: tifffile.TiffFile) -> tuple[float, ...] | None:
    pixels = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
    if pixels is None:
        return None
    stated = {
        axis: float(size) * MM[unit]
        for axis in "ZYX"
        if (size := pixels.get(f"PhysicalSize{axis}"))
        and (unit := pixels.get(f"PhysicalSize{axis}Unit", "um").lower()) in MM
    }
    return tuple(stated.get(axis, stated["X"]) for axis in "ZYX") if "X" in stated else None
