"""Pictures as arrays of (height, width, 3) bytes, and sheets of them."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from segwright.reports.palette import rgb
from segwright.storage.atomic import atomic_write
from segwright.volumes.box import Array

_BACKDROP = 120
_PAPER = "#dfe4ea"  # not white, which a weight of 1 is
_LINE, _GAP, _KEY_ROWS = 18, 3, 6


def to_bytes(image: Array, ends: Array | None = None) -> Array:
    """From channels first: three in colour, or else the first in grey. `ends` is each channel's black and white.

    Without them, values within [0, 1] or [-1, 1] are taken on that scale, and any others by their own range.
    """
    image = image[: 3 if len(image) == 3 else 1].astype(np.float32)
    if ends is None:
        low, high = image.min(), image.max()
        ends = np.array([(-1 if low < 0 else 0, 1) if low >= -1 and high <= 1 else (low, high)])
    low, high = ends[: len(image)].T.astype(np.float32)[..., None, None]
    levels = np.rint(np.nan_to_num((image - low) * (255 / np.where(high > low, high - low, 1))).clip(0, 255))
    return np.moveaxis(np.broadcast_to(levels.astype(np.uint8), (3, *image.shape[1:])), 0, -1)


def cut_out(picture: Array, share: Array) -> Array:
    """The picture where `share` is 1, fading to grey where it is 0."""
    return np.rint(share[..., None] * picture + (1 - share[..., None]) * _BACKDROP).astype(np.uint8)


def tinted(picture: Array, numbers: Array, table: Array) -> Array:
    """With a wash and a rim of each number's colour in the table. 0 stays as it is."""
    strength = np.where(outline(numbers), 1, 0.3 * (numbers > 0))[..., None]
    return (picture * (1 - strength) + table[numbers] * strength).astype(np.uint8)


def outline(numbers: Array, width: int = 1) -> Array:
    """The pixels of each number but 0 that lie within `width` of another."""
    found = np.zeros(numbers.shape, bool)
    for lines, marks in ((numbers, found), (numbers.T, found.T)):
        for step in range(1, width + 1):
            differs = lines[step:] != lines[:-step]
            marks[step:] |= differs
            marks[:-step] |= differs
    return found & (numbers > 0)


def resize_picture(plane: Array, size: Sequence[int]) -> Array:
    """Stretched to (height, width), with no new values."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(plane.shape, size, strict=False)
    )
    return plane.take(rows, 0).take(columns, 1)


def size_for(extent: Sequence[float] | Array, side: int, longest: float | None = None) -> tuple[int, ...]:
    """Pixels for lengths in true proportion, where `longest`, by default their own longest, takes `side`."""
    return tuple(max(round(float(length) * side / (longest or max(extent))), 1) for length in extent)


def sheet(rows: Sequence[Sequence[Array]], titles: Sequence[str] = (), key: Mapping[str, str] | None = None) -> Array:
    """A grid with a title over each column, and under it the colour of each name."""
    letters, top = font(), _LINE * bool(titles)
    widths = [max(picture.shape[1] for picture in column) for column in zip(*rows, strict=True)]
    widths = [
        max(width, int(letters.getlength(title[:24])) + 4) for width, title in zip(widths, titles, strict=False)
    ] or widths
    lefts = np.cumsum([0, *(width + _GAP for width in widths)])
    *tops, bottom = np.cumsum([top, *(max(map(len, row)) + _GAP for row in rows)]).tolist()
    width, places, x, y = int(lefts[-1] - _GAP), [], 0, bottom
    for name, colour in (key or {}).items():
        length = int(letters.getlength(name[:32])) + 26
        x, y = (0, y + _LINE) if x and x + length > width else (x, y)
        if y < bottom + _KEY_ROWS * _LINE:
            places.append((x, y, name[:32], colour))
        x += length
    result = Image.new("RGB", (width, places[-1][1] + _LINE if places else y - _GAP), _PAPER)
    pen = ImageDraw.Draw(result)
    for left, title in zip(lefts, titles, strict=False):
        pen.text((left + 2, 1), title[:24], "black", letters)
    for upper, row in zip(tops, rows, strict=True):
        for left, picture in zip(lefts, row, strict=False):
            result.paste(Image.fromarray(picture), (int(left), upper))
    for x, y, name, colour in places:
        pen.rectangle((x + 2, y + 3, x + 13, y + 14), rgb(colour))
        pen.text((x + 17, y + 1), name, "black", letters)
    return np.asarray(result)


def save_picture(path: Path, picture: Array) -> None:
    with atomic_write(path) as aside:
        Image.fromarray(picture).save(aside, "PNG", compress_level=3)


@cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(13)
