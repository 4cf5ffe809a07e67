"""Building a TIFF's header from its tags and from ImageJ's or OME's metadata."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from segwright.volumes.box import Array
from segwright.volumes.formats import tiff_imagej
from segwright.volumes.formats.axes import ChannelsFirst
from segwright.volumes.formats.header import ImageHeader
from segwright.volumes.formats.orientation_tag import ORIENTATIONS
from segwright.volumes.formats.scales import Scale, former_spacing
from segwright.volumes.formats.tiff_ome import OmeImage

ORIENTATION_TAG = 274
_MM_BY_RESOLUTION_UNIT = {RESUNIT.INCH: 25.4, RESUNIT.CENTIMETER: 10, RESUNIT.MILLIMETER: 1, RESUNIT.MICROMETER: 1e-3}
_FINEST_PRINT_MM = 0.01  # a little finer than 2400 dots an inch
_DECODED_TO_RGB = (
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG_LOSSY,
    COMPRESSION.ALT_JPEG,
    COMPRESSION.JPEG2000,
)
_LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)
_SMOOTH_LUT = 8  # the mean step of a colour from entry to entry, of 255
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TiffHeader(ImageHeader):
    """What a TIFF states beyond its voxels."""

    is_imagej: bool = False
    """Whether ImageJ's metadata give the voxel size. A mask then states it in the unit of `scales`."""
    may_be_slices: bool = False
    """Whether the channels may be slices. Given no axes, tifffile tags three or four slices as planes of colour."""
    in_colour: bool = False


def read_header(file: Any, series: Any, ome: OmeImage | None, voxels: ChannelsFirst, path: Path) -> TiffHeader:
    """Return the header of a series. Its scales are those of the stored rows and columns."""
    page = series.keyframe
    is_unnamed = series.kind == "shaped" and "axes" not in (file.shaped_metadata or [{}])[0]
    orientation = page.tags.valueof(ORIENTATION_TAG, 1)
    header = TiffHeader(
        may_be_slices=is_unnamed and voxels.axes == "SYX",
        in_colour="S" in voxels.axes,
        plane_kind=voxels.plane_kind,
        orientation=int(orientation) if orientation in ORIENTATIONS else 1,
    )
    imagej = file.imagej_metadata or {}
    if ome:
        header = _add_ome(header, ome, voxels, path)
    elif imagej:
        header = _add_imagej(header, imagej, page, voxels)
    if not any(scale.mm for scale in header.scales):
        header = _add_resolution(header, page)
    dims = len(voxels.spatial)
    former = header.former_spacing and header.former_spacing[-dims:]
    header = replace(header, scales=header.scales[-dims:], former_spacing=former)
    return _add_encoding(header, page, imagej, path)


def _add_ome(header: TiffHeader, ome: OmeImage, voxels: ChannelsFirst, path: Path) -> TiffHeader:
    depth, down, across = map(ome.physical_size, "ZYX")
    step = ome.measure_step(voxels.depth, path) if len(voxels.spatial) == 3 else Scale()
    return replace(
        header,
        scales=(depth if depth.mm or not step.mm else step, down, across),
        plane_kind="" if step.mm else header.plane_kind,
        former_spacing=former_spacing((depth, down, across)),
        channel_names=ome.channel_names,
    )


def _add_imagej(header: TiffHeader, metadata: dict[str, Any], page: Any, voxels: ChannelsFirst) -> TiffHeader:
    header = replace(header, channel_names=tiff_imagej.channel_names(metadata, voxels.shape[0]))
    scales = tiff_imagej.scales(metadata, page.resolution)
    if tiff_imagej.frames_are_slices(metadata, scales):
        header = replace(header, plane_kind="")
    if scales[2].mm:
        former = tuple(scale.mm or scale.size * Scale(1, scales[2].unit).mm for scale in scales)
        return replace(header, scales=scales, is_imagej=True, former_spacing=former)
    if "spacing" in metadata and page.resolutionunit == RESUNIT.NONE:  # in pixels
        return replace(header, scales=scales)
    return header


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
    calibration = tiff_imagej.calibration(imagej, page.dtype)
    if calibration:
        return replace(header, encoding="calibrated", coefficients=calibration)
    if imagej.get("cf", 0) not in tiff_imagej.POLYNOMIALS:  # such as optical density
        log.info("%s has an ImageJ calibration that is no polynomial. Its raw values are read.", path)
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
    """Return whether it only tints measured values: a ramp from black to one hue, or a smooth LUT of ImageJ's."""
    colours = palette.astype(float)
    ramp = np.outer(np.linspace(0, 1, len(colours)), colours[-1])
    if len(colours) >= 256 and np.abs(colours - ramp).max() <= 1.5:
        return True
    return is_imagej and bool(np.abs(np.diff(colours, axis=0)).mean() < _SMOOTH_LUT)
