"""Render images and class colours as RGB pictures, shaped (height, width, 3) in uint8, and arrange them in grids."""

import base64
import io
from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.ImageColor import getrgb

from segwright.data.labels.scheme import Structure
from segwright.data.labels.values import COLOUR_OFFSET, index_type, value_name
from segwright.storage.atomic import atomic_write
from segwright.volumes.box import Array
from segwright.volumes.ids import compact_ids

_CUT_OUT_GREY = 120
_SHEET_COLOUR = "#dfe4ea"  # not white, which stands for a weight of 1
_LINE_HEIGHT = 18  # pixels
_GAP = 3
_MAX_KEY_ROWS = 6
# Okabe and Ito's colours, then three of Paul Tol's: both sets were made for colour-blind readers.
COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#d55e00", "#cc79a7", "#0072b2", "#882255", "#332288", "#117733")
ERRORS = {"missed": "#3d7eff", "extra": "#f0381e", "wrong class": "#fff59d"}
_HUES = 251
_HUE_STEP = 0.618034


def to_rgb(image: Array, window: Array | None = None) -> Array:
    """Return a (channels, height, width) image as RGB: in colour if it has three channels, else the first in grey.

    `window` has the values shown as black and white, for each channel. By default it is [0, 1] or [-1, 1] if the
    image fits in that range, and otherwise the image's minimum and maximum.
    """
    image = image[: 3 if len(image) == 3 else 1].astype(np.float32)
    if window is None:
        low = image.min()
        high = image.max()
        window = np.array([(-1 if low < 0 else 0, 1) if low >= -1 and high <= 1 else (low, high)])
    low, high = window[: len(image)].T.astype(np.float32)[..., None, None]
    levels = np.rint(np.nan_to_num((image - low) * (255 / np.where(high > low, high - low, 1))).clip(0, 255))
    return np.moveaxis(np.broadcast_to(levels.astype(np.uint8), (3, *image.shape[1:])), 0, -1)


def cut_out(picture: Array, alpha: Array) -> Array:
    """Return the picture where `alpha` is 1, fading to grey where it is 0."""
    return np.rint(alpha[..., None] * picture + (1 - alpha[..., None]) * _CUT_OUT_GREY).astype(np.uint8)


def resize_picture(plane: Array, size: Sequence[int]) -> Array:
    """Return the plane resized to (height, width) by nearest neighbours."""
    for axis, length in enumerate(size):
        plane = plane.take(((np.arange(length) + 0.5) * plane.shape[axis] / length).astype(int), axis)
    return plane


def resize_smoothly(plane: Array, size: Sequence[int]) -> Array:
    """Return the plane resized to (height, width) by bilinear interpolation."""
    return np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize(list(size[::-1]), Image.Resampling.BILINEAR))


def display_size(extent: Sequence[float] | Array, side: int, longest: float | None = None) -> tuple[int, ...]:
    """Return `extent` in pixels, scaled so that the length `longest` (default: the largest) is `side` pixels."""
    return tuple(max(round(float(length) * side / (longest or max(extent))), 1) for length in extent)


def sheet(rows: Sequence[Sequence[Array]], titles: Sequence[str] = (), key: Mapping[str, str] | None = None) -> Array:
    """Return a grid of pictures with a title over each column, and a colour key below the grid."""
    widths = [max(picture.shape[1] for picture in column) for column in zip(*rows, strict=True)]
    for column, title in enumerate(titles):
        widths[column] = max(widths[column], int(font().getlength(title[:24])) + 4)
    *lefts, right = accumulate((width + _GAP for width in widths), initial=0)
    *tops, bottom = accumulate((max(map(len, row)) + _GAP for row in rows), initial=_LINE_HEIGHT if titles else 0)
    entries = _lay_out_key(key or {}, right - _GAP)
    height = bottom + entries[-1][1] + _LINE_HEIGHT if entries else bottom - _GAP
    result = Image.new("RGB", (right - _GAP, height), _SHEET_COLOUR)
    pen = ImageDraw.Draw(result)
    for left, title in zip(lefts, titles, strict=False):
        pen.text((left + 2, 1), title[:24], "black", font())
    for top, row in zip(tops, rows, strict=True):
        for left, picture in zip(lefts, row, strict=True):
            result.paste(Image.fromarray(picture), (left, top))
    for x, y, name, colour in entries:
        pen.rectangle((x + 2, bottom + y + 3, x + 13, bottom + y + 14), colour)
        pen.text((x + 17, bottom + y + 1), name, "black", font())
    return np.asarray(result)


def _lay_out_key(key: Mapping[str, str], width: int) -> list[tuple[int, int, str, str]]:
    entries = []
    x = y = 0
    for name, colour in key.items():
        length = int(font().getlength(name[:32])) + 26
        if x and x + length > width:
            x = 0
            y += _LINE_HEIGHT
        if y < _MAX_KEY_ROWS * _LINE_HEIGHT:
            entries.append((x, y, name[:32], colour))
        x += length
    return entries


def data_url(picture: Array | Image.Image, kind: str = "jpeg", **options: Any) -> str:
    """Return the picture as a URL to embed in a page. The options are those of Pillow's `save`."""
    file = io.BytesIO()
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    image.save(file, kind, **{"quality": 88, "compress_level": 3} | options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def save_picture(path: Path, picture: Array) -> None:
    """Write the picture as a PNG file."""
    with atomic_write(path) as temporary:
        Image.fromarray(picture).save(temporary, "PNG", compress_level=3)


@cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the font of all text in pictures."""
    return ImageFont.load_default(13)


@dataclass(frozen=True)
class Legend:
    """The colours in which the classes, or the objects, of a mask are drawn."""

    structures: Sequence[Structure]
    palette: Sequence[str] = ()  # the colours that the user has set
    ignore: int | None = None
    objects: bool = False  # whether each value is an object, with a separate colour

    @cached_property
    def colours(self) -> dict[str, str]:
        """Each class's colour by its name: from the palette, or else from a colour mask, or else from the defaults."""
        colours = {}
        for index, (structure, default) in enumerate(zip(self.structures, cycle(COLOURS), strict=False)):
            colour = (
                value_name(structure.values[0]) if COLOUR_OFFSET <= structure.values[0] < 2 * COLOUR_OFFSET else default
            )
            colours[structure.name] = self.palette[index] if index < len(self.palette) else colour
        return colours

    @property
    def table(self) -> Array:
        """The colours as bytes of shape (1 + structures, 3), with black first."""
        if self.objects:
            hues = (hsv_to_rgb(n * _HUE_STEP % 1, 0.9 - 0.35 * (n % 3 == 0), 255 - 55 * (n % 2)) for n in range(_HUES))
            return np.array([(0, 0, 0), *hues], np.uint8)
        return np.array([(0, 0, 0), *map(getrgb, self.colours.values())], np.uint8)

    def table_rows(self, values: Array) -> Array:
        """Return each label value's row in `table`. Where regions overlap, the later region is shown."""
        if self.objects:
            return ((values % _HUES + 1) * (values > 0)).astype(np.uint8)
        unique, indices = compact_ids(values)
        rows = np.zeros(len(unique), index_type(len(self.structures)))
        for row, structure in enumerate(self.structures, 1):
            rows[structure.within(unique) & (unique != 0)] = row
        return rows[indices]
