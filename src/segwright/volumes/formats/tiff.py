"""TIFF, ImageJ TIFF and OME-TIFF (the first series), with axes (y, x) or (z, y, x)."""

import logging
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
from segwright.volumes.box import Array
from segwright.volumes.formats.axes import MM, Arranged, stored_as
from segwright.volumes.volume import DecodedOnce, Volume

ORDER = "zyx"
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
        unnamed = series.kind == "shaped" and "axes" not in (file.shaped_metadata or [{}])[0]
        unit = str((file.imagej_metadata or {}).get("unit", ""))
        sizes = _ome_sizes(file) if file.is_ome else _imagej_sizes(file, unit)
    outline = Arranged(np.broadcast_to(np.zeros((), dtype), shape), axes)

    @_whole()
    def decode() -> Array:
        return Arranged(tifffile.imread(path, key=key).reshape(shape), axes)[(slice(None),) * len(outline.shape)]

    volume = Volume.from_spacing(
        DecodedOnce(outline.shape, outline.dtype, decode), sizes and sizes[1 - len(outline.shape) :]
    )
    return replace(
        volume, header=TiffHeader(unit if unit.lower() in MM else None, unnamed and axes == "SYX", "S" in axes)
    )


def write(volume: Volume, path: Path, signature: str) -> None:
    colour, axes = volume.looks_like_colours, "ZYX"[-len(volume.shape) :]
    array, stored = stored_as(
        volume.array, axes + "C" if colour else axes[:-2] + "C" * (volume.channels > 1) + "YX", "Z"
    )
    metadata: dict[str, Any] = {"axes": stored.replace("C", "S") if colour else stored}
    options: dict[str, Any] = {"software": signature}
    if ".ome." in path.name.lower() or array.dtype not in (
        np.uint8,
        np.uint16,
        np.float32,
    ):  # ImageJ has no wider integers
        options["ome"] = True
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
    tifffile.imwrite(path, array, photometric=photometric, compression="zlib", metadata=metadata, **options)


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
