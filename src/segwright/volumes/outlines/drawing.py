"""What the formats of outlines have in common. Points are (y, x), and pixel (0, 0) reaches from (0, 0) to (1, 1)."""

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from segwright.errors import InputError
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.contours import fill_rings

MAX_FILE_BYTES = 500 * 10**6
_MAX_COORDINATE = 10**8


class Area(NamedTuple):
    """A part of a plane. `fill` returns its boolean mask on any box within its own `box`."""

    box: Box
    fill: Callable[[Box], Array]


class Plane(NamedTuple):
    """A plane of a stack, counted from 0. None is unstated."""

    z: int | None = None
    t: int | None = None
    page: int | None = None  # among all the planes of all the channels, as ImageJ counts them


@dataclass(frozen=True)
class Outline:
    """One annotation in one plane: the union of its areas."""

    where: str  # its file and its place there, for messages
    areas: Sequence[Area]
    name: str = ""  # its class
    key: str = ""  # outlines that share a key are one object
    plane: Plane = Plane()  # noqa: RUF009 (immutable)
    role: Literal["drawn", "detected", "parent", "ignored"] = "drawn"

    @property
    def box(self) -> Box:
        starts, stops = zip(*((area.box.start, area.box.stop) for area in self.areas), strict=True)
        return Box(tuple(map(min, zip(*starts, strict=True))), tuple(map(max, zip(*stops, strict=True))))

    def fill(self, box: Box) -> Array:
        """Return the outline's boolean mask on any box."""
        return fill_areas(self.areas, box)


@dataclass(frozen=True)
class Drawing:
    """The outlines on one image, and that image's shape if the file states it."""

    outlines: Sequence[Outline]
    shape: Shape | None = None

    def fill(self, box: Box) -> Array:
        """Return the pixels of any 2D box that lie within an outline, of whichever class and plane."""
        return fill_areas((area for outline in self.outlines for area in outline.areas), box)


class Patch(NamedTuple):
    """The pixels to write as one outline: of an object in one plane, or of a class in one tile."""

    number: int | None  # the object's id
    name: str
    plane: Plane
    corner: Shape
    inside: Array


def fill_areas(areas: Iterable[Area], box: Box) -> Array:
    """Return the union of the areas as a boolean mask on a box."""
    mask = np.zeros(box.shape, bool)
    for area in areas:
        part = area.box & box
        if all(part.shape):
            mask[part.within(box).slices] |= area.fill(part)
    return mask


def parse_points(pairs: Any) -> Array:
    """Return a list of (x, y) as an array of (y, x). Any third coordinate is dropped."""
    points = np.array(pairs, float)
    if points.ndim != 2 or points.shape[1] < 2 or not (np.abs(points) < _MAX_COORDINATE).all():
        raise ValueError("its points are not pairs of pixel coordinates")
    return points[:, 1::-1]


def enclose_points(points: Array) -> Box:
    """Return the box of the pixels that the points' polygon can cover."""
    start = np.floor(points.min(0)).astype(int)
    stop = np.ceil(points.max(0)).astype(int)
    return Box(tuple(start.tolist()), tuple(stop.tolist()))


def make_polygon(rings: Sequence[Any]) -> Area:
    """Return the area within an odd number of the rings, each a list of (x, y)."""
    parsed = list(map(parse_points, rings))
    if max(map(len, parsed), default=0) < 3:
        raise ValueError("a polygon needs three points")
    return Area(enclose_points(np.concatenate(parsed)), partial(fill_rings, parsed))


def drop_repeated_keys(outlines: Sequence[Outline]) -> list[Outline]:
    """Return the outlines without the keys that occur twice in a plane, and so cannot name an object."""
    counts = Counter((outline.key, outline.plane) for outline in outlines)
    repeated = {key for (key, _), count in counts.items() if key and count > 1}
    return [replace(outline, key="") if outline.key in repeated else outline for outline in outlines]


def no_area_error(where: str, kind: str) -> InputError:
    """Return the error for a point, a line or the like."""
    return InputError(f"{where}: is of the type {kind}, which encloses no area. Delete it, or draw round the object.")


@contextmanager
def blame(where: object) -> Iterator[None]:
    """Turn what a malformed annotation raises in the block into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError, struct.error) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:120]
        raise InputError(f"{where}: cannot be read ({cause}). Correct it, or export it again.") from error


def file_version(path: Path) -> tuple[int, ...]:
    """Return what changes when a file does."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
