"""PNG, JPEG, BMP and GIF, with axes (y, x). Dots per inch describe a print, so these files have no voxel size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.base import BaseVolume, DecodedOnce
from segwright.volumes.box import Array
from segwright.volumes.formats.guards import MAX_GZIP_RATIO, MAX_LZW_RATIO, require_file_size
from segwright.volumes.formats.header import ImageHeader, get_header, make_volume
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.formats.orientation_tag import ORIENTATIONS, SWAPS_AXES, invert_orientation, orient_array

ORDER = "zyx"
_DECODERS: dict[bytes, Callable[[Path], Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GI": GifImagePlugin.GifImageFile,
}
_PNG_DEPTH_AND_KIND = slice(24, 26)
_CHANNELS_OF_16_BIT_PNG = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}  # Pillow would cut these to 8 bits
_SAMPLES_BY_PNG_KIND = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


@dataclass(frozen=True)
class PictureHeader(ImageHeader):
    """The header of a 2D image file, whose channels are colours."""

    in_colour = True


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the 2D image, rotated upright by its EXIF tag."""
    with path.open("rb") as file:
        start = file.read(_PNG_DEPTH_AND_KIND.stop)
    open_picture = _DECODERS.get(start[:2])  # not `Image.open`, whose limit on pixels is below a large micrograph's
    if open_picture is None:
        raise InputError("cannot be read: it is no PNG, JPEG, BMP or GIF picture. Copy or export it again.")
    with open_picture(path) as picture:
        _require_pixels(picture, start, path)
        if getattr(picture, "is_animated", False):
            remedy = "Save each as a picture of its own, or if they are slices, all as a TIFF stack."
            raise InputError(f"is an animation: its frames are time points. {remedy}")
        header = _read_header(picture)
        width, height = picture.size
        channels = len(picture.getbands())
        is_16_bit = picture.mode.startswith("I")
        channels_16_bit = _CHANNELS_OF_16_BIT_PNG.get(start[_PNG_DEPTH_AND_KIND]) if picture.format == "PNG" else None
        # A PNG may name a colour other than black as transparent. In a label, that is the background.
        has_key = picture.format == "PNG" and picture.mode in ("L", "RGB") and np.any(picture.info.get("transparency"))
        is_keyed = label and not channels_16_bit and has_key
    if header.orientation != 1:
        log.info("%s is turned upright by its EXIF tag. A label must be drawn on the upright picture.", path)

    def decode() -> Array:
        if channels_16_bit:
            from imagecodecs import png_decode

            array = png_decode(path.read_bytes())[..., :channels_16_bit]
        else:
            with open_picture(path) as picture:
                array = np.array(picture.convert("RGBA") if is_keyed else picture)
        if is_keyed:
            array[array[..., 3] == 0] = 0
        array = np.moveaxis(np.atleast_3d(array.astype(np.uint8) if array.dtype == bool else array), -1, 0)
        return array if header.orientation == 1 else orient_array(array, header.orientation).copy()

    dtype = np.dtype(np.uint16 if is_16_bit or channels_16_bit else np.uint8)
    sides = (width, height) if header.orientation in SWAPS_AXES else (height, width)
    voxels = DecodedOnce((4 if is_keyed else channels_16_bit or channels, *sides), dtype, decode)
    return make_volume(voxels, header, path, label=label)


def write(volume: BaseVolume, path: Path) -> None:
    """Write a grey or RGB mask as PNG. JPEG, BMP and GIF would lose values."""
    array = volume.array[:, 0] if volume.shape[:-2] == (1,) else volume.array
    is_plane = array.ndim == 3 and len(array) == (3 if volume.looks_like_colours else 1)
    if path.suffix.lower() != ".png" or not is_plane or array.dtype not in (np.uint8, np.uint16):
        raise InputError(f"This mask cannot be kept without loss in a {path.suffix} file. Use .tif or .nii.gz.")
    header = get_header(volume)
    exif = Image.Exif()
    if header.orientation != 1 and header.viewers_ignore_orientation:  # stored like its image, to align in any viewer
        exif[ExifTags.Base.Orientation] = header.orientation
        array = orient_array(array, invert_orientation(header.orientation))
    array = np.moveaxis(array, 0, -1)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", SOFTWARE)
    Image.fromarray(array[..., 0] if volume.channels == 1 else array).save(path, "PNG", pnginfo=notes, exif=exif)


def _read_header(picture: Image.Image) -> PictureHeader:
    is_png = picture.format == "PNG"
    has_exif = not is_png or "exif" in picture.info  # else Pillow would decode a PNG to look for trailing EXIF
    orientation = picture.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    return PictureHeader(
        palette=_read_palette(picture) if picture.mode == "P" else None,
        encoding="CMYK" if picture.mode == "CMYK" else "plain",
        orientation=int(orientation) if orientation in ORIENTATIONS else 1,
        viewers_ignore_orientation=is_png,
    )


def _require_pixels(picture: Image.Image, start: bytes, path: Path) -> None:
    bits = 1 if picture.format == "BMP" else 8
    if picture.format == "PNG":
        depth, kind = start[_PNG_DEPTH_AND_KIND]
        bits = depth * _SAMPLES_BY_PNG_KIND[kind]
    packing = MAX_LZW_RATIO if picture.format == "GIF" else MAX_GZIP_RATIO
    if picture.format == "BMP" and all(tile[0] == "raw" for tile in getattr(picture, "tile", ())):
        packing = 1
    require_file_size(picture.size[::-1], math.prod(picture.size) * bits / 8, path.stat().st_size, packing)


def _read_palette(picture: Image.Image) -> Array:
    """Return the palette by way of a one-pixel image, since `getpalette` decodes all the pixels."""
    pixel = Image.new("P", (1, 1))
    pixel.putpalette(picture.palette or [0, 0, 0])
    return np.array(pixel.getpalette(), np.uint8).reshape(-1, 3)
