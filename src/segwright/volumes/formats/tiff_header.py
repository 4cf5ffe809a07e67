"""Building a TIFF's header from its tags and from ImageJ's or OME's metadata."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from segwright.logs import log
from segwright.volumes.box import Array
from segwright.volumes.formats.axes import ChannelsFirst
from segwright.volumes.formats.header import ImageHeader, Scale, former_spacing
from segwright.volumes.formats.orientation_tag import ORIENTATIONS
from segwright.volumes.formats.tiff_images import OmeImage
from segwright.volumes.formats.tiff_levels import is_scan

ORIENTATION_TAG = 274
_MM_BY_RESOLUTION_UNIT = {RESUNIT.INCH: 25.4, RESUNIT.CENTIMETER: 10, RESUNIT.MILLIMETER: 1, RESUNIT.MICROMETER: 1e-3}
_FINEST_PRINT_MM = 0.01  # a little finer than 2400 dots an inch
_DECODED_TO_RGB = {COMPRESSION[name] for name in ("JPEG", "OJPEG", "JPEG_LOSSY", "ALT_JPEG", "JPEG2000")}
_LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)
_MAX_SMOOTH_LUT_STEP = 8  # the mean colour difference between neighbouring entries, out of 255
SIGNED_OFFSET = (-32768.0, 1.0)  # the calibration by which ImageJ keeps signed 16-bit values as unsigned ones
_POLYNOMIAL_CODES = range(4)  # ImageJ's numbers for a straight line, and for degrees 2 to 4
_COUNTER = re.compile(r"\b[czt]:\d+")  # Bio-Formats labels a plane "c:1/3 z:1/20 - TITLE"
_APERIO_MICRONS = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)")
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")


@dataclass(frozen=True)
class TiffHeader(ImageHeader):
    """A TIFF file's metadata."""

    is_imagej: bool = False
    """Whether the voxel size comes from ImageJ's metadata. A mask is then written in the unit of `scales`."""
    may_be_slices: bool = False
    """Whether the channels may be slices. Given no axes, tifffile tags three or four slices as planes of colour."""
    in_colour: bool = False


def read_header(file: Any, series: Any, ome: OmeImage | None, voxels: ChannelsFirst, path: Path) -> TiffHeader:
    """Return the header of a series. Its scales refer to the stored rows and columns, before any rotation."""
    page = series.keyframe
    is_unnamed = series.kind == "shaped" and "axes" not in (file.shaped_metadata or [{}])[0]
    orientation = page.tags.valueof(ORIENTATION_TAG, 1)
    header = TiffHeader(
        may_be_slices=is_unnamed and voxels.axes == "SYX",
        in_colour="S" in voxels.axes,
        plane_kind=voxels.plane_kind,
        frames=voxels.frames,
        orientation=int(orientation) if orientation in ORIENTATIONS else 1,
    )
    imagej = file.imagej_metadata or {}
    if ome:
        header = _add_ome(header, ome, voxels, path)
    elif imagej:
        header = _add_imagej(header, imagej, page, voxels)
    elif file.is_svs and is_scan(file):
        header = _add_aperio(header, page.description)
    if not any(scale.mm for scale in header.scales):
        header = _add_resolution(header, page)
    dims = len(voxels.spatial)
    former = header.former_spacing and header.former_spacing[-dims:]
    header = replace(header, scales=header.scales[-dims:], former_spacing=former)
    return _add_encoding(header, page, imagej, path)


def _add_ome(header: TiffHeader, ome: OmeImage, voxels: ChannelsFirst, path: Path) -> TiffHeader:
    scales = tuple(
        Scale(float(ome.pixels.get(f"PhysicalSize{axis}") or 0), ome.pixels.get(f"PhysicalSize{axis}Unit", "um"))
        for axis in "ZYX"
    )
    names = tuple(channel.get("Name", "") for channel in ome.pixels.findall("{*}Channel"))
    header = replace(header, scales=scales, former_spacing=former_spacing(scales), channel_names=names)
    interval = Scale(float(ome.pixels.get("TimeIncrement") or 0), ome.pixels.get("TimeIncrementUnit", "s"))
    header = replace(header, interval=interval)
    step = _measure_step(ome.pixels, voxels.depth, path) if len(voxels.spatial) == 3 else Scale()
    if not step.mm:
        return header
    plane_kind = header.plane_kind if header.frames > 1 else ""
    return replace(header, scales=scales if scales[0].mm else (step, *scales[1:]), plane_kind=plane_kind)


def _measure_step(pixels: Element, axis: str, path: Path) -> Scale:
    """Return the step between the PositionZ of OME's planes along Z or T, or an unknown scale."""
    heights: dict[int, float] = {}
    for plane in pixels.findall("{*}Plane"):
        unit = Scale(1, plane.get("PositionZUnit", "")).mm
        height = unit * float(plane.get("PositionZ") or "nan")
        if unit and math.isfinite(height):
            heights.setdefault(int(plane.get(f"The{axis}", 0)), height)
    if axis != "Z" and (len(heights) < 4 or float(pixels.get("TimeIncrement") or 0)):  # a drifting focus
        return Scale()
    indices = sorted(heights)
    steps = np.diff([heights[index] for index in indices]) / np.diff(indices)
    median_step = np.median(steps) if len(steps) else 0
    if median_step and np.abs(steps / median_step - 1).max() <= 0.5:  # a stage is a little off at each plane
        return Scale(abs(float(steps.mean())), "mm")
    if median_step and axis == "Z":
        message = "%s: by their PositionZ, its planes lie from %.3g to %.3g um apart. They are stacked evenly."
        log.warning(message, path, 1e3 * np.abs(steps).min(), 1e3 * np.abs(steps).max())
    return Scale()


def _add_imagej(header: TiffHeader, metadata: dict[str, Any], page: Any, voxels: ChannelsFirst) -> TiffHeader:
    header = replace(header, channel_names=_imagej_channel_names(metadata, voxels.shape[0]))
    scales = _imagej_scales(metadata, page.resolution)
    # Frames are slices if they have a step in depth and none in time. Set Scale copies the pixel's width to that step.
    has_step = metadata.get("spacing", 1) != 1 and not math.isclose(scales[0].size, scales[2].size, rel_tol=1e-3)
    if has_step and header.frames == 1 and not (metadata.get("finterval") or metadata.get("fps")):
        header = replace(header, plane_kind="")
    if isinstance(metadata.get("finterval"), int | float):
        header = replace(header, interval=Scale(metadata["finterval"], str(metadata.get("tunit", "s"))))
    if scales[2].mm:
        former = tuple(scale.mm or scale.size * Scale(1, scales[2].unit).mm for scale in scales)
        return replace(header, scales=scales, is_imagej=True, former_spacing=former)
    if "spacing" in metadata and page.resolutionunit == RESUNIT.NONE:  # in pixels
        return replace(header, scales=scales)
    return header


def _add_aperio(header: TiffHeader, description: str) -> TiffHeader:
    microns = _APERIO_MICRONS.search(description)
    if not microns:
        return header
    scale = Scale(float(microns[1].replace(",", ".")), "um")
    return replace(header, scales=(Scale(), scale, scale), former_spacing=())


def _add_resolution(header: TiffHeader, page: Any) -> TiffHeader:
    """Return the header with the pixel size of the resolution tags, unless those may describe a print."""
    unit = _MM_BY_RESOLUTION_UNIT.get(page.resolutionunit)
    if not unit or not all(page.resolution):
        return header
    scales = [Scale(unit / count, "mm") for count in page.resolution[::-1]]
    if page.resolutionunit in (RESUNIT.INCH, RESUNIT.CENTIMETER) and unit / min(page.resolution) > _FINEST_PRINT_MM:
        return header
    return replace(header, scales=(Scale(), *scales), is_imagej=False, former_spacing=())


def _add_encoding(header: TiffHeader, page: Any, imagej: dict[str, Any], path: Path) -> TiffHeader:
    if imagej.get("cf", 0) not in _POLYNOMIAL_CODES:  # such as optical density
        log.info("%s has an ImageJ calibration that is no polynomial. Its raw values are read.", path)
    elif "cf" in imagej and page.dtype.kind == "u":
        coefficients = tuple(float(imagej.get(f"c{power}", 0)) for power in range(imagej["cf"] + 2))
        if any(coefficients[1:]) and coefficients != (0, 1):
            return replace(header, encoding="calibrated", coefficients=coefficients)
    if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        white = {"b": 1, "u": 2**page.bitspersample - 1, "i": -1, "f": 1}.get(page.dtype.kind, 0)
        return replace(header, encoding="white-is-zero", coefficients=(white, -1))
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and page.dtype.kind in "bu":
        palette = (page.colormap >> 8 if page.colormap.max() > 255 else page.colormap).T.astype(np.uint8)
        is_lut = _is_display_lut(palette, is_imagej=bool(imagej))
        return header if is_lut else replace(header, encoding="palette", palette=palette)
    if page.photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel == 4 and page.tags.valueof("InkSet", 1) == 1:
        return replace(header, encoding="CMYK")
    if page.photometric == PHOTOMETRIC.YCBCR and page.samplesperpixel == 3:
        is_decoded = page.compression in _DECODED_TO_RGB and page.planarconfig == 1
        return header if is_decoded else replace(header, encoding="YCbCr")
    if page.photometric in _LAB and page.samplesperpixel >= 3:
        return replace(header, encoding="Lab")
    if tuple(page.extrasamples) == (EXTRASAMPLE.ASSOCALPHA,):
        return replace(header, encoding="premultiplied")
    return header


def _is_display_lut(palette: Array, *, is_imagej: bool) -> bool:
    """Return whether the palette only tints intensities: a ramp from black to one hue, or a smooth ImageJ LUT."""
    colours = palette.astype(float)
    ramp = np.outer(np.linspace(0, 1, len(colours)), colours[-1])
    if len(colours) >= 256 and np.abs(colours - ramp).max() <= 1.5:
        return True
    return is_imagej and bool(np.abs(np.diff(colours, axis=0)).mean() < _MAX_SMOOTH_LUT_STEP)


def _imagej_scales(metadata: dict[str, Any], resolution: tuple[float, float]) -> tuple[Scale, ...]:
    """Return the scales along z, y and x. ImageJ leaves out a `spacing` of 1, and escapes letters outside ASCII."""
    across, down = (1 / count if count else 0.0 for count in resolution)
    step = metadata.get("spacing") or 1
    depth = abs(step) if isinstance(step, int | float) else 0
    escaped = (str(metadata.get(key, metadata.get("unit", ""))) for key in ("zunit", "yunit", "unit"))
    units = (_ESCAPE.sub(lambda match: chr(int(match[1], 16)), unit) for unit in escaped)
    return tuple(map(Scale, (depth, down, across), units))


def _imagej_channel_names(metadata: dict[str, Any], channels: int) -> tuple[str, ...]:
    """Return the planes' labels, if each of several channels has one label on all its planes."""
    labels = metadata.get("Labels")
    if channels < 2 or not isinstance(labels, list) or len(labels) % channels:
        return ()
    titles = [label.partition("\n")[0] for label in labels]
    names = [set(filter(None, titles[channel::channels])) for channel in range(channels)]
    if any(len(each) > 1 for each in names) or any(map(_COUNTER.search, titles)):
        return ()
    return tuple(min(each, default="") for each in names)
