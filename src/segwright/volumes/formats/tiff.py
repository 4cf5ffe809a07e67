"""TIFF, ImageJ TIFF and OME-TIFF (one of its images, by default the first), with axes (y, x) or (z, y, x)."""

import logging
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.base import BaseVolume, DecodedOnce, LazyVoxels
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import ChannelsFirst, arrange_axes, unfold_time
from segwright.volumes.formats.guards import capture_log, wrap_errors
from segwright.volumes.formats.header import Scale, get_header, make_volume
from segwright.volumes.formats.names import SOFTWARE, container, image_number
from segwright.volumes.formats.orientation_tag import SWAPS_AXES, invert_orientation, orient_volume
from segwright.volumes.formats.tiff_header import ORIENTATION_TAG, SIGNED_OFFSET, TiffHeader, read_header
from segwright.volumes.formats.tiff_images import (
    ImageSummary,
    choose_main_image,
    count_ome_images,
    find_ome_image,
    require_pages,
)
from segwright.volumes.formats.tiff_levels import is_scan, list_levels, open_level
from segwright.volumes.formats.tiff_pyramid import write_pyramid

ORDER = "zyx"
_Opener = Callable[[], tifffile.TiffFile]
_IMAGEJ_TYPES = (np.uint8, np.uint16, np.float32)
_MAX_IMAGEJ_BYTES = 2**32 - 2**26
_TILE = 256
_BUFFER_VALUES = 2**22
_LOST_PAGES = "page offset|offset to page|corrupted (tag list|file)|TiffTag 270 .* offset|are zeroed|failed to read"


@contextmanager
def _require_all_pages() -> Iterator[None]:
    """Refuse a file whose pages are cut off or missing. tifffile only logs that, and returns the rest."""
    logger = logging.getLogger("tifffile")
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))  # a program may have silenced it
    with capture_log(logger, _LOST_PAGES) as warnings:
        yield
    if warnings:
        raise InputError("is cut short, or lacks some of its pages. Copy or export it again, as one file.")


@_require_all_pages()
def _read_box(opener: _Opener, index: int, pages: list[list[int]], shape: Shape, key: tuple[slice, ...]) -> Array:
    """Read only the tiles or strips that a box touches: of one series, or of the slices that `pages` lists."""
    with opener() as file:
        if pages:
            slices = (np.array([file.pages[page].asarray() for page in slice_pages]) for slice_pages in pages[key[0]])
            return np.stack([values.reshape(shape[1:])[key[1:]] for values in slices])
        series = file.series[index]
        if Box.from_key(key, shape) == Box.of(shape):
            return series.asarray().reshape(shape)
        if series.dataoffset is not None:  # uncompressed and contiguous, perhaps as one strip per plane
            tiff = series.keyframe.parent
            dtype = series.dtype.newbyteorder(tiff.byteorder)
            return _copy_mapped(np.memmap(tiff.filehandle.path, dtype, "r", series.dataoffset, shape), key)
        with series.aszarr(level=0) as store:
            import zarr

            return np.asarray(zarr.open_array(store, mode="r")[key])


def _copy_mapped(mapped: Any, key: tuple[slice, ...]) -> Array:
    """Copy a box of a memory map row by row, so that the file's pages do not stay resident."""
    result = np.empty(mapped[key].shape, mapped.dtype)
    for target, row in zip(result, mapped[key], strict=True):
        target[...] = row
        if hasattr(mmap, "MADV_DONTNEED"):
            mapped.base.madvise(mmap.MADV_DONTNEED)
    return result


@_require_all_pages()
def read(path: Path, *, label: bool, level: int = 0) -> BaseVolume:
    """Return the file's main image, or that level of a slide, rotated upright by its Orientation tag."""
    number = image_number(path)
    path = container(path)
    opener = partial(tifffile.TiffFile, path)
    with ExitStack() as stack:
        file = stack.enter_context(opener())
        ome = find_ome_image(path, file.ome_metadata, number)
        if number and not ome:
            raise InputError("names one of several images, which only an OME-TIFF has. Give the file itself.")
        if ome:  # Micro-Manager's own index would join the stage positions of all files into one stack
            opener = partial(opener, omexml=ome.xml, is_mmstack=False)
            file = stack.enter_context(opener())
        series, voxels = _choose_series(file, opener, path)
        header = read_header(file, series, ome, voxels, path)
        levels = list_levels(file, series)
        if levels:
            voxels = open_level(opener, file.series.index(series), level, levels[level])
            step = -1 if header.orientation in SWAPS_AXES else 1
            header = replace(header, levels=tuple(each.keyframe.shaped[2:4][::step] for each in levels))
        lacks_spacing = header.is_imagej and len(voxels.spatial) == 3 and "spacing" not in (file.imagej_metadata or {})
    if lacks_spacing and not header.plane_kind and not label:
        log.info("%s states no spacing along z, which in ImageJ means a step of 1 %s.", path, header.scales[0].unit)
    if header.orientation != 1:
        log.info("%s is turned upright by its Orientation tag.", path)
    volume = orient_volume(make_volume(voxels, header, path, label=label), header.orientation)
    if label and header.coefficients == SIGNED_OFFSET and volume.voxels.dtype == np.uint16:  # a label is not calibrated
        signed = DecodedOnce(volume.voxels.shape, np.dtype(np.int16), lambda: (volume.array ^ 0x8000).view(np.int16))
        return replace(volume, voxels=signed)
    return volume


def companions(path: Path) -> list[Path]:
    """Return the other files that contain planes of an OME-TIFF's image, or its XML."""
    with wrap_errors(path), tifffile.TiffFile(container(path)) as file:
        ome = find_ome_image(container(path), file.ome_metadata, image_number(path))
    return ome.files if ome else []


def count_images(path: Path) -> int:
    """Return the number of images in the file, such as stage positions."""
    with tifffile.TiffFile(path) as file:
        return count_ome_images(path, file.ome_metadata)


def _choose_series(file: Any, opener: _Opener, path: Path) -> tuple[Any, ChannelsFirst]:
    pages = _find_split_stack(file.series)
    is_first = pages or is_scan(file)  # a slide comes before its label and other photos
    index = 0 if is_first else choose_main_image([_summarise(series) for series in file.series], path)
    series = file.series[index]
    require_pages(series, path)
    layout = series.keyframe if pages and series.kind == "generic" else series
    axes = "Z" + layout.axes if pages else layout.axes
    shape = (len(pages), *layout.shape) if pages else layout.shape
    page = series.keyframe
    tile = dict(zip("YX", page.tile[-2:] if page.tile else (page.rowsperstrip, page.imagewidth), strict=True))
    chunks = tuple(min(tile.get(axis, n if axis == "S" else 1) or n, n) for axis, n in zip(axes, shape, strict=True))
    stored = LazyVoxels(shape, series.dtype, partial(_read_box, opener, index, pages, shape))
    return series, ChannelsFirst(stored, axes, chunks, folds_time=True)


def _summarise(series: Any) -> ImageSummary:
    page = series.keyframe
    return ImageSummary(page.imagelength, page.imagewidth, series.name, page.is_reduced or page.is_mask)


def _find_split_stack(all_series: Sequence[Any]) -> list[list[int]]:
    """Return each slice's pages if tifffile split a stack, as when slices were appended or differ in compression."""
    first = all_series[0]
    if len(all_series) == 1 or any(series.dtype != first.dtype or series.keyframe.is_subifd for series in all_series):
        return []
    if first.kind == "shaped" and all(series.shape == first.shape and not series.is_truncated for series in all_series):
        return [list(range(series.keyframe.index, series.keyframe.index + len(series))) for series in all_series]
    if first.kind == "generic" and all(series.keyframe.shape == first.keyframe.shape for series in all_series):
        return sorted([page.index] for series in all_series for page in series)
    return []


def write(volume: BaseVolume, path: Path) -> None:
    """Write an ImageJ TIFF, or an OME-TIFF if the name asks for one or ImageJ's format cannot hold the volume.

    The mask of a slide is a pyramidal OME-TIFF.
    """
    # The mask is stored and tagged like its image, so that the two also align in viewers that ignore the tag.
    header = volume.header if isinstance(volume.header, TiffHeader) else TiffHeader()
    volume = orient_volume(volume, invert_orientation(header.orientation))
    source = get_header(volume)
    is_movie = source.plane_kind == "time points" and len(volume.shape) == 3
    spatial = ("TYX" if is_movie and source.frames == 1 else "ZYX")[-len(volume.shape) :]
    spacing = volume.spacing if volume.unit == "mm" else [scale.mm for scale in source.scales]
    sizes = {axis: size for axis, size in zip(spatial, spacing, strict=False) if size and axis != "T"}
    lacks_a_size = 0 < len(sizes) < len(spatial.strip("T"))  # ImageJ would read a missing size as 1
    in_memory = isinstance(volume.voxels, np.ndarray)
    is_rgb = in_memory and volume.looks_like_colours
    array = volume.array if in_memory else np.broadcast_to(np.zeros((), volume.voxels.dtype), volume.voxels.shape)
    if is_movie and source.frames > 1:
        array = unfold_time(array, source.frames)
        spatial = "TZYX"
    interval = source.interval if is_movie else Scale()
    channel = "C" if volume.channels > 1 else ""
    array, axes = arrange_axes(array, f"{spatial}C" if is_rgb else f"{spatial[:-2]}{channel}YX", spatial)
    is_large = array.nbytes > _MAX_IMAGEJ_BYTES
    metadata: dict[str, Any] = {"axes": axes.replace("C", "S") if is_rgb else axes}
    options: dict[str, Any] = {"software": SOFTWARE, "photometric": "rgb" if is_rgb else "minisblack"}
    if header.orientation != 1:
        options["extratags"] = [(ORIENTATION_TAG, "H", 1, header.orientation, False)]
    is_named_ome = ".ome." in path.name.lower()
    ome_sizes = {f"PhysicalSize{axis}": size * 1e3 for axis, size in sizes.items()}
    if source.levels and spatial == "YX" and not is_rgb and (is_named_ome or not in_memory):
        write_pyramid(volume, path, metadata | ome_sizes, options)
        return
    if is_named_ome or lacks_a_size or is_large or array.dtype not in _IMAGEJ_TYPES:
        options |= {"ome": True, "bigtiff": is_large}
        metadata |= ome_sizes
        if interval.seconds:
            metadata["TimeIncrement"] = interval.seconds
    else:
        options["imagej"] = True
        if interval.seconds:
            metadata["finterval"] = interval.seconds
        if sizes:
            unit = header.scales[-1].unit if header.is_imagej else "um"
            unit_mm = Scale(1, unit).mm
            options["resolution"] = (unit_mm / sizes["X"], unit_mm / sizes["Y"])
            metadata["unit"] = "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in unit)
            if "Z" in sizes:
                metadata["spacing"] = sizes["Z"] / unit_mm
    if not in_memory:
        options |= {"shape": array.shape, "dtype": array.dtype, "tile": (_TILE, _TILE), "buffersize": _BUFFER_VALUES}
    data = array if in_memory else _iterate_tiles(volume)
    tifffile.imwrite(path, data, compression="zlib", metadata=metadata, **options)


def _iterate_tiles(volume: BaseVolume) -> Iterator[Array]:
    """Yield tiles in the file's order. Small planes are read several at once, and large ones tile by tile."""
    plane = volume.shape[-2:]
    depth = math.prod(volume.shape[:-2])
    tiles = Blocks(plane, (_TILE, _TILE))
    planes_per_read = _BUFFER_VALUES // (volume.channels * math.prod(plane))

    def planes(first: int, count: int, box: Box) -> Array:
        whole = Box((first, *box.start), (min(first + count, depth), *box.stop))
        return volume.read(whole).swapaxes(0, 1) if len(volume.shape) == 3 else volume.read(box)[None]

    for first in range(0, depth, planes_per_read or 1):
        if planes_per_read:
            buffer = planes(first, planes_per_read, Box.of(plane))
            yield from (page[box.slices] for page in buffer.reshape(-1, *plane) for box in tiles.boxes())
        else:
            yield from (planes(first, 1, box)[0, c] for c in range(volume.channels) for box in tiles.boxes())
