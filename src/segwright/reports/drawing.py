"""Draw pictures as arrays of (height, width, 3) bytes, in the colours of classes, and arrange them in sheets."""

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
from segwright.data.labels.values import COLOUR, index_type, value_name
from segwright.storage.atomic import atomic_write
from segwright.volumes.box import Array
from segwright.volumes.ids import compact_ids

_BACKDROP = 120
_PAPER = "#dfe4ea"  # not white, which a weight of 1 is
_LINE = 18  # pixels
_GAP = 3
_KEY_ROWS = 6
# Okabe and Ito's colours, then three of Paul Tol's: both sets were made for colour-blind readers.
COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#d55e00", "#cc79a7", "#0072b2", "#882255", "#332288", "#117733")
ERRORS = {"missed": "#3d7eff", "extra": "#f0381e", "wrong class": "#fff59d"}
_HUES = 251
_GOLDEN = 0.618034


def to_bytes(image: Array, ends: Array | None = None) -> Array:
    """Return a picture of a (channels, height, width) image: three channels in colour, or else the first in grey.

    `ends` is each channel's black and white. Without them, values within [0, 1] or [-1, 1] are taken on that scale,
    and any others by their own range.
    """
    image = image[: 3 if len(image) == 3 else 1].astype(np.float32)
    if ends is None:
        low = image.min()
        high = image.max()
        ends = np.array([(-1 if low < 0 else 0, 1) if low >= -1 and high <= 1 else (low, high)])
    low, high = ends[: len(image)].T.astype(np.float32)[..., None, None]
    levels = np.rint(np.nan_to_num((image - low) * (255 / np.where(high > low, high - low, 1))).clip(0, 255))
    return np.moveaxis(np.broadcast_to(levels.astype(np.uint8), (3, *image.shape[1:])), 0, -1)


def cut_out(picture: Array, share: Array) -> Array:
    """Return the picture where `share` is 1, fading to grey where it is 0."""
    return np.rint(share[..., None] * picture + (1 - share[..., None]) * _BACKDROP).astype(np.uint8)


def resize_picture(plane: Array, size: Sequence[int]) -> Array:
    """Return the plane stretched to (height, width) by nearest neighbours."""
    for axis, length in enumerate(size):
        plane = plane.take(((np.arange(length) + 0.5) * plane.shape[axis] / length).astype(int), axis)
    return plane


def resize_smoothly(plane: Array, size: Sequence[int]) -> Array:
    """Return the plane stretched to (height, width) by bilinear interpolation."""
    return np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize(list(size[::-1]), Image.Resampling.BILINEAR))


def display_size(extent: Sequence[float] | Array, side: int, longest: float | None = None) -> tuple[int, ...]:
    """Return lengths as pixels in true proportion, where `longest`, by default the longest of them, takes `side`."""
    return tuple(max(round(float(length) * side / (longest or max(extent))), 1) for length in extent)


def sheet(rows: Sequence[Sequence[Array]], titles: Sequence[str] = (), key: Mapping[str, str] | None = None) -> Array:
    """Return a grid of pictures with a title over each column, and under it a key to the colour of each name."""
    widths = [max(picture.shape[1] for picture in column) for column in zip(*rows, strict=True)]
    for column, title in enumerate(titles):
        widths[column] = max(widths[column], int(font().getlength(title[:24])) + 4)
    *lefts, right = accumulate((width + _GAP for width in widths), initial=0)
    *tops, bottom = accumulate((max(map(len, row)) + _GAP for row in rows), initial=_LINE if titles else 0)
    entries = _lay_out_key(key or {}, right - _GAP)
    height = bottom + entries[-1][1] + _LINE if entries else bottom - _GAP
    result = Image.new("RGB", (right - _GAP, height), _PAPER)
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
            y += _LINE
        if y < _KEY_ROWS * _LINE:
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
    with atomic_write(path) as aside:
        Image.fromarray(picture).save(aside, "PNG", compress_level=3)


@cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the font of all text in pictures."""
    return ImageFont.load_default(13)


@dataclass(frozen=True)
class Legend:
    """The colours in which the classes, or the objects, of a mask are drawn."""

    structures: Sequence[Structure]
    palette: Sequence[str] = ()  # the user's
    ignore: int | None = None
    objects: bool = False  # whether each value is an object, with a colour of its own

    @cached_property
    def colours(self) -> dict[str, str]:
        """Each class's colour by its name: from the palette, or else from a colour mask, or else from the defaults."""
        colours = {}
        for index, (structure, default) in enumerate(zip(self.structures, cycle(COLOURS), strict=False)):
            colour = value_name(structure.values[0]) if COLOUR <= structure.values[0] < 2 * COLOUR else default
            colours[structure.name] = self.palette[index] if index < len(self.palette) else colour
        return colours

    @property
    def table(self) -> Array:
        """The colours as bytes of shape (1 + structures, 3), with black first."""
        if self.objects:
            hues = (hsv_to_rgb(n * _GOLDEN % 1, 0.9 - 0.35 * (n % 3 == 0), 255 - 55 * (n % 2)) for n in range(_HUES))
            return np.array([(0, 0, 0), *hues], np.uint8)
        return np.array([(0, 0, 0), *map(getrgb, self.colours.values())], np.uint8)

    def table_rows(self, values: Array) -> Array:
        """Return each label value's row in `table`. Of nested regions, the later is shown."""
        if self.objects:
            return ((values % _HUES + 1) * (values > 0)).astype(np.uint8)
        found, indices = compact_ids(values)
        rows = np.zeros(len(found), index_type(len(self.structures)))
        for row, structure in enumerate(self.structures, 1):
            rows[structure.within(found) & (found != 0)] = row
        return rows[indices]
