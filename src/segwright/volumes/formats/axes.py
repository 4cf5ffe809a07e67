"""What TIFF, HDF5 and Zarr share: axes that are named by letter, units of length, and arrays found by name."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from segwright.errors import InputError, format_list, format_shape
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.guards import cause_of
from segwright.volumes.volume import Volume

MM = {
    unit: size
    for size, units in {
        1e3: "m meter meters metre metres",
        10.0: "cm centimeter centimeters centimetre centimetres",
        1.0: "mm millimeter millimeters millimetre millimetres",
        1e-3: "um \u00b5m \u03bcm micron microns micrometer micrometers micrometre micrometres",
        1e-6: "nm nanometer nanometers nanometre nanometres",
        1e-7: "\u00e5 angstrom angstroms",
        1e-9: "pm picometer picometers picometre picometres",
    }.items()
    for unit in units.split()
}
"""The length of each unit in mm, by its name in lower case."""

CHUNK_SIDE = {2: 512, 3: 64}
"""Of what we write, by the number of axes."""

_IMAGE_NAMES = ("raw", "image", "images", "img", "volume", "data", "main")
_LABEL_NAMES = ("label", "labels", "mask", "masks", "seg", "segmentation", "gt")
_MOST_COLOURS = 4
_LETTERS = {
    word: letter
    for letter, words in {
        "X": "width col cols column columns",
        "Y": "height row rows",
        "Z": "depth slice slices plane planes section sections",
        "C": "band bands",
        "T": "frame frames",
    }.items()
    for word in words.split()
}
"""Of the axes' names that do not begin with theirs."""
_NOT_SLICES = {
    "T": "time points",
    "R": "stage positions",
    "M": "tiles of a mosaic",
    "A": "angles",
    "E": "wavelengths",
    "H": "lifetime bins",
}
"""What lies along an axis, by tifffile's letter for it."""


@dataclass(frozen=True)
class Arranged:
    """A stored array with a letter for each axis, seen as (channel, y, x) or (channel, z, y, x).

    `C` and `S` are channels. One other axis beside `Y` and `X` may be longer than 1, and is the depth.
    """

    stored: Any
    axes: str

    def __post_init__(self) -> None:
        if len(self.spatial) > 3:
            cause = (
                "it is a time series of volumes"
                if {"T", "Z"} <= {self.axes[i] for i in self.spatial}
                else "its depth is ambiguous"
            )
            raise InputError(
                f"has axes {self.axes} of {format_shape(self.stored.shape)}, so {cause}. "
                "Save one time point a file, as ImageJ TIFF, OME-TIFF or OME-Zarr, which name their axes."
            )

    @property
    def spatial(self) -> list[int]:
        """The stored axes that become (z,) y and x."""
        depth = [i for i, axis in enumerate(self.axes) if axis not in "CSYX" and self.stored.shape[i] > 1]
        return [*depth, self.axes.index("Y"), self.axes.index("X")]

    @property
    def depth(self) -> str:
        return self.axes[self.spatial[0]] if len(self.spatial) == 3 else "Z"

    @property
    def stacked(self) -> str:
        """What the planes are, if the axes' names say that they are not slices."""
        return _NOT_SLICES.get(self.depth, "")

    @property
    def shape(self) -> Shape:
        lengths = self.stored.shape
        return (
            math.prod(n for i, n in enumerate(lengths) if i not in self.spatial),
            *(lengths[i] for i in self.spatial),
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.stored.dtype == bool else self.stored.dtype)

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        spans = dict(zip(self.spatial, key[1:], strict=True))
        stored = tuple(spans.get(i, slice(None)) for i in range(len(self.axes)))
        try:
            part = np.asarray(self.stored[stored])
        except (InputError, MemoryError, ImportError):
            raise
        except Exception:
            self._blame_a_chunk(stored)
            raise
        part = np.moveaxis(part, self.spatial, range(-len(spans), 0))
        return part.reshape(self.shape[0], *part.shape[-len(spans) :])[key[0]].astype(self.dtype, copy=False)

    @property
    def grain(self) -> int:
        """The values that are decoded to read one."""
        return math.prod(getattr(self.stored, "chunks", None) or ())

    def _blame_a_chunk(self, key: tuple[slice, ...]) -> None:
        """The libraries do not say which one they failed on."""
        if not (chunks := getattr(self.stored, "chunks", None)):
            return
        grid = Blocks(tuple(self.stored.shape), tuple(chunks))
        spans = [span.indices(length)[:2] for span, length in zip(key, grid.shape, strict=True)]
        for index in grid.touching(Box(*zip(*spans, strict=True))):
            box = grid.box(index)
            try:
                self.stored[box.slices]
            except Exception as error:
                name = (
                    self.stored.chunk_name(index) if hasattr(self.stored, "chunk_name") else "/".join(map(str, index))
                )
                where = ", ".join(f"{self.axes[i].lower()} {box.start[i]} to {box.stop[i]}" for i in self.spatial)
                raise InputError(
                    f"its chunk {name} ({where}) cannot be read ({cause_of(error)}). Copy or export that part again."
                ) from error


def stored_as(array: Array, axes: str, depth: str) -> tuple[Array, str]:
    """A channels-first array with the axes of the image that it belongs to, or if those cannot hold it, its own.

    `depth` is the letter of the axis that was read as z.
    """
    own = "C" + f"{depth}YX"[1 - array.ndim :]
    if len(array) == 1 and "C" not in axes:
        array, own = array[0], own[1:]
    if not set(own) <= set(axes) or len(set(axes)) < len(axes):
        return array, own
    absent = "".join(axis for axis in axes if axis not in own)
    return array.reshape(*array.shape, *[1] * len(absent)).transpose([(own + absent).index(a) for a in axes]), axes


def stored_by_box(
    volume: Volume, axes: str, depth: str
) -> tuple[Shape, str, Iterator[tuple[tuple[slice, ...], Array]]]:
    """As `stored_as`, for a volume that need not fit in memory: the shape, the axes, and each part with its place."""
    dims = len(volume.shape)
    outline, letters = stored_as(np.broadcast_to(np.uint8(0), volume.voxels.shape), axes, depth)

    def parts() -> Iterator[tuple[tuple[slice, ...], Array]]:
        for box in Blocks(volume.shape, (2 * CHUNK_SIDE[dims],) * dims).boxes():
            spans = dict(zip(f"{depth}YX"[-dims:], box.slices, strict=True))
            yield tuple(spans.get(a, slice(None)) for a in letters), stored_as(volume.read(box), axes, depth)[0]

    return outline.shape, letters, parts()


def chunks_for(shape: Shape, letters: str, depth: str, dims: int) -> Shape:
    spatial = f"{depth}YX"[-dims:]
    return tuple(min(n, CHUNK_SIDE[dims]) if a in spatial else 1 for n, a in zip(shape, letters, strict=True))


def named_axes(shape: Shape, *stated: Iterable[object]) -> str:
    """The letters of the first list of names that fits the shape. Failing that, a guess."""
    for names in stated:
        letters = "".join(map(axis_letter, names))
        if len(letters) == len(set(letters)) == len(shape) and {"Y", "X"} <= set(letters):
            return letters
    return guessed_axes(shape)


def axis_letter(name: object) -> str:
    """Return the letter for an axis's name: `T` for `time`, `Y` for `row`."""
    return _LETTERS.get(str(name).lower(), str(name)[:1].upper())


def guessed_axes(shape: Shape) -> str:
    """For an array that names none. Channels are the shorter end of four axes, or a last axis of up to four."""
    if len(shape) == 3:
        return "YXC" if shape[2] <= _MOST_COLOURS < min(shape[:2]) else "ZYX"
    if len(shape) == 4:
        return "ZYXC" if shape[3] < shape[0] and shape[3] <= shape[2] / 2 else "CZYX"
    if len(shape) not in (2, 5):
        raise InputError(f"has shape {format_shape(shape)}, which is no image. Give an array with 2 to 5 axes.")
    return "TCZYX"[-len(shape) :]


def chosen_array(names: Collection[str], file: str, *, label: bool) -> str:
    """The only array in a file, or the only one whose name says that it is an image, or a label."""
    if not names:
        raise InputError("holds no array with 2 to 5 axes. Export the image again.")
    labels = [name for name in names if set(name.lower().split("/")) & set(_LABEL_NAMES)]
    images = [name for name in names if name.lower().split("/")[-1] in _IMAGE_NAMES and name not in labels]
    if len(fitting := list(names) if len(names) == 1 else labels if label else images) != 1:
        raise InputError(
            f"holds the arrays {format_list(sorted(names), 10)}. Name one in the path, as in {file}/{min(names)}."
        )
    return fitting[0]
