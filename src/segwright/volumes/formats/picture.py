"""PNG, JPEG, BMP and GIF, with axes (y, x). Dots per inch describe a print, so these files state no voxel size."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, ImageOps, JpegImagePlugin, PngImagePlugin

from segwright.errors import InputError
from segwright.volumes.box import Array
from segwright.volumes.formats.header import ImageHeader
from segwright.volumes.volume import DecodedOnce, Volume

ORDER = "zyx"
_DECODERS: dict[bytes, Callable[[Path], Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GI": GifImagePlugin.GifImageFile,
}
_PNG_DEPTH_AND_KIND = slice(24, 26)
_CHANNELS_OF_DEEP_PNG = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}  # Pillow would cut these to 8 bits
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PictureHeader(ImageHeader):
    in_colour = True


def read(path: Path) -> Volume:
    with _open(path) as picture:
        if getattr(picture, "is_animated", False):
            raise InputError("is an animation. Save its frames as a TIFF stack.")
        is_png = picture.format == "PNG"
        width, height = picture.size
        if not is_png and (turn := picture.getexif().get(ExifTags.Base.Orientation, 1)) > 1:
            log.info("%s is turned upright by its EXIF tag. A label must be drawn on the upright picture.", path)
            width, height = (height, width) if turn > 4 else (width, height)
        channels, is_deep = len(picture.getbands()), picture.mode.startswith("I")
        palette = _palette(picture) if picture.mode == "P" else None
    with path.open("rb") as file:
        deep_channels = _CHANNELS_OF_DEEP_PNG.get(file.read(26)[_PNG_DEPTH_AND_KIND]) if is_png else None

    def decode() -> Array:
        if deep_channels:
            from imagecodecs import png_decode

            array = png_decode(path.read_bytes())[..., :deep_channels]
        else:
            with _open(path) as picture:
                array = np.array(picture if is_png else ImageOps.exif_transpose(picture))
        return np.moveaxis(np.atleast_3d(array.astype(np.uint8) if array.dtype == bool else array), -1, 0)

    dtype = np.dtype(np.uint16 if is_deep or deep_channels else np.uint8)
    volume = Volume.from_spacing(DecodedOnce((deep_channels or channels, height, width), dtype, decode))
    return replace(volume, header=PictureHeader(palette=palette))


def write(volume: Volume, path: Path, signature: str) -> None:
    array = volume.array[:, 0] if volume.shape[:-2] == (1,) else volume.array
    if (
        path.suffix.lower() != ".png"
        or array.ndim != 3
        or len(array) != (3 if volume.looks_like_colours else 1)
        or array.dtype not in (np.uint8, np.uint16)
    ):
        raise InputError(f"This mask cannot be kept without loss in a {path.suffix} file. Use .tif or .nii.gz.")
    array = np.moveaxis(array, 0, -1)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", signature)
    Image.fromarray(array[..., 0] if volume.channels == 1 else array).save(path, "PNG", pnginfo=notes)


def writer(path: Path) -> str:
    with _open(path) as picture:
        return picture.info.get("Software", "")


def _palette(picture: Image.Image) -> Array:
    """Through a picture of one pixel, since `getpalette` decodes all the pixels."""
    pixel = Image.new("P", (1, 1))
    pixel.putpalette(picture.palette or [0, 0, 0])
    return np.array(pixel.getpalette(), np.uint8).reshape(-1, 3)


def _open(path: Path) -> Image.Image:
    """Not `Image.open`, whose limit on pixels is below a large micrograph's. Ours is in `guards`."""
    with path.open("rb") as file:
        decoder = _DECODERS.get(file.read(2))
    if decoder is None:
        raise InputError("cannot be read: it is no PNG, JPEG, BMP or GIF picture. Copy or export it again.")
    return decoder(path)
