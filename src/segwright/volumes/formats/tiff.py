"""TIFF, ImageJ TIFF and OME-TIFF (the first image that is no preview), with axes (y, x) or (z, y, x)."""

import logging
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from segwright.errors import InputError
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import Arranged, stored_as
from segwright.volumes.formats.colours import require_label_values
from segwright.volumes.formats.guards import capture_log, naming_errors
from segwright.volumes.formats.header import described, header_of
from segwright.volumes.formats.scales import Scale
from segwright.volumes.formats.tiff_header import ORIENTATION, TiffHeader, tiff_header
from segwright.volumes.formats.tiff_imagej import SIGNED_OFFSET, escaped
from segwright.volumes.formats.tiff_ome import ome_image
from segwright.volumes.formats.tiff_series import Outline, main_image, require_pages
from segwright.volumes.formats.upright import inverse, turned_volume
from segwright.volumes.volume import DecodedOnce, Volume

ORDER = "zyx"
_IMAGEJ_TYPES, _MOST_FOR_IMAGEJ = (np.uint8, np.uint16, np.float32), 2**32 - 2**26
_TILE, _AT_ONCE = 256, 2**22
_LOSS = "page offset|offset to page|corrupted (tag list|file)|TiffTag 270 .* offset|are zeroed|failed to read"
log = logging.getLogger(__name__)


@contextmanager
def _whole() -> Iterator[None]:
    """Refuse a file whose pages are cut off or missing. tifffile only logs that, and returns the rest."""
    logger = logging.getLogger("tifffile")
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))  # a program may have silenced it
    with capture_log(logger, _LOSS) as losses:
        yield
    if losses:
        raise InputError("is cut short, or lacks some of its pages. Copy or export it again, as one file.")


@dataclass(frozen=True)
class _Stored:
    """A box costs only the tiles or strips that it touches."""

    open: Callable[[], tifffile.TiffFile]
    index: int
    """Of the series."""
    pages: list[list[int]]
    """Where several series make up one stack: the pages of each of its slices."""
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    @_whole()
    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        with self.open() as file:
            if self.pages:
                slices = (np.array([file.pages[page].asarray() for page in pages]) for pages in self.pages[key[0]])
                return np.stack([values.reshape(self.shape[1:])[key[1:]] for values in slices])
            series = file.series[self.index]
            if all(len(range(n)[span]) == n for n, span in zip(self.shape, key, strict=True)):
                return series.asarray().reshape(self.shape)
            if series.dataoffset is not None:  # stored as it is, perhaps as one strip a plane
                holder = series.keyframe.parent
                dtype = self.dtype.newbyteorder(holder.byteorder)
                return _copied_from(np.memmap(holder.filehandle.path, dtype, "r", series.dataoffset, self.shape), key)
            with series.aszarr(level=0) as store:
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
def read(path: Path, *, label: bool = False) -> Volume:
    opener = partial(tifffile.TiffFile, path)
    with ExitStack() as stack:
        file = stack.enter_context(opener())
        ome = ome_image(path, file.ome_metadata)
        if ome:  # Micro-Manager's own index would join the stage positions of all files into one stack
            opener = partial(opener, omexml=ome.xml, is_mmstack=False)
            file = stack.enter_context(opener())
        series, voxels = _main_series(file, opener, path)
        header = tiff_header(file, series, ome, voxels, path)
        lacks_spacing = header.is_imagej and len(voxels.spatial) == 3 and "spacing" not in (file.imagej_metadata or {})
    if lacks_spacing and not header.stacked and not label:
        log.info("%s states no spacing along z, which in ImageJ means a step of 1 %s.", path, header.scales[0].unit)
    if header.turn != 1:
        log.info("%s is turned upright by its Orientation tag.", path)
    volume = turned_volume(described(voxels, header, path, label=label), header.turn)
    return _as_label(volume) if label else volume


def companions(path: Path) -> list[Path]:
    """Return the other files that hold planes of an OME-TIFF's image, or its XML."""
    with naming_errors(path), tifffile.TiffFile(path) as file:
        ome = ome_image(path, file.ome_metadata)
    return ome.files if ome else []


def _main_series(file: tifffile.TiffFile, opener: Callable[[], tifffile.TiffFile], path: Path) -> tuple[Any, Arranged]:
    """Return the series that holds the image, and the image's voxels."""
    pages = _pages_of_a_stack(file.series)
    index = 0 if pages else main_image([_outline(series) for series in file.series], path)
    series = file.series[index]
    require_pages(series, path)
    layout = series.keyframe if pages and series.kind == "generic" else series
    axes = "Z" + layout.axes if pages else layout.axes
    shape = (len(pages), *layout.shape) if pages else layout.shape
    stored = _Stored(opener, index, pages, shape, series.dtype, _chunks(series.keyframe, axes, shape))
    return series, Arranged(stored, axes)


def _outline(series: Any) -> Outline:
    page = series.keyframe
    return Outline(page.imagelength, page.imagewidth, series.name, page.is_reduced or page.is_mask)


def _pages_of_a_stack(every: Sequence[Any]) -> list[list[int]]:
    """Return the pages of each slice, if tifffile has split one stack into several series.

    That is so where slices were appended one by one, or differ in their compression.
    """
    first = every[0]
    if len(every) == 1 or any(series.dtype != first.dtype or series.keyframe.is_subifd for series in every):
        return []
    if first.kind == "shaped" and all(series.shape == first.shape and not series.is_truncated for series in every):
        return [list(range(series.keyframe.index, series.keyframe.index + len(series))) for series in every]
    if first.kind == "generic" and all(series.keyframe.shape == first.keyframe.shape for series in every):
        return sorted([page.index] for series in every for page in series)
    return []


def _chunks(page: Any, axes: str, shape: Shape) -> Shape:
    """Return the shape of a tile or strip."""
    piece = dict(zip("YX", page.tile[-2:] if page.tile else (page.rowsperstrip, page.imagewidth), strict=True))
    return tuple(min(piece.get(axis, n if axis == "S" else 1) or n, n) for axis, n in zip(axes, shape, strict=True))


def _as_label(volume: Volume) -> Volume:
    """Return its stored values, but with ImageJ's signed 16-bit values signed."""
    require_label_values(volume.header)
    if volume.header.coefficients != SIGNED_OFFSET or volume.voxels.dtype != np.uint16:
        return volume
    signed = DecodedOnce(volume.voxels.shape, np.dtype(np.int16), lambda: (volume.array ^ 0x8000).view(np.int16))
    return replace(volume, voxels=signed)


def write(volume: Volume, path: Path, software: str) -> None:
    """Its rows are stored and tagged as its image's are, so that they fit in viewers that ignore the tag too."""
    header = volume.header if isinstance(volume.header, TiffHeader) else TiffHeader()
    volume = turned_volume(volume, inverse(header.turn))
    depth = "T" if header.stacked == "time points" else "Z"
    is_held, axes = isinstance(volume.voxels, np.ndarray), f"{depth}YX"[-len(volume.shape) :]
    stated = volume.spacing if volume.unit == "mm" else [scale.mm for scale in header_of(volume).scales]
    sizes = {axis: size for axis, size in zip(axes, stated, strict=False) if size and axis != "T"}
    lacks_a_size = 0 < len(sizes) < len(axes.strip("T"))  # which ImageJ would take for 1
    colour = is_held and volume.looks_like_colours
    array, stored = stored_as(
        volume.array if is_held else np.broadcast_to(np.zeros((), volume.voxels.dtype), volume.voxels.shape),
        axes + "C" if colour else axes[:-2] + "C" * (volume.channels > 1) + "YX",
        depth,
    )
    is_large = array.nbytes > _MOST_FOR_IMAGEJ
    metadata: dict[str, Any] = {"axes": stored.replace("C", "S") if colour else stored}
    options: dict[str, Any] = {"software": software}
    if header.turn != 1:
        options["extratags"] = [(ORIENTATION, "H", 1, header.turn, False)]
    if ".ome." in path.name.lower() or lacks_a_size or is_large or array.dtype not in _IMAGEJ_TYPES:
        options |= {"ome": True, "bigtiff": is_large}
        metadata |= {f"PhysicalSize{axis}": size * 1e3 for axis, size in sizes.items()}
    else:
        options["imagej"] = True
        if sizes:
            unit = header.scales[-1].unit if header.is_imagej else "um"
            unit_mm = Scale(1, unit).mm
            options["resolution"] = (unit_mm / sizes["X"], unit_mm / sizes["Y"])
            metadata["unit"] = escaped(unit)
            if "Z" in sizes:
                metadata["spacing"] = sizes["Z"] / unit_mm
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
