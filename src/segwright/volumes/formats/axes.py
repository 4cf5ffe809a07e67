"""Stored arrays whose axes are named by letter, as in TIFF, HDF5, Zarr and N5."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from segwright.errors import InputError, format_list, format_shape
from segwright.volumes.base import BaseVolume
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.guards import describe_error

CHUNK_SIDE = {2: 512, 3: 64}
"""The side of the chunks that are written, by the number of spatial axes."""

MOST_COLOURS = 4
"""The longest unnamed axis that is taken for colours."""

_IMAGE_NAMES = ("raw", "image", "images", "img", "volume", "data", "main")
_LABEL_NAMES = ("label", "labels", "mask", "masks", "seg", "segmentation", "gt")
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
"""The letter of each axis name that does not begin with it."""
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
class ChannelsFirst:
    """A stored array with a letter for each axis, seen as (channel, y, x) or (channel, z, y, x).

    `C` and `S` are channels. One other axis beside `Y` and `X` may be longer than 1, and is the depth.
    """

    stored: Any
    axes: str
    chunks: Shape | None
    name_chunk: Callable[[Shape], str] | None = None
    """Returns the file of the chunk with an index, for messages."""

    def __post_init__(self) -> None:
        if len(self.spatial) > 3:
            is_series = {"T", "Z"} <= {self.axes[i] for i in self.spatial}
            cause = "it is a time series of volumes" if is_series else "its depth is ambiguous"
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
        """The letter of the axis that is read as z."""
        return self.axes[self.spatial[0]] if len(self.spatial) == 3 else "Z"

    @property
    def plane_kind(self) -> str:
        """What the planes are, if the axes' names say that they are not slices."""
        return _NOT_SLICES.get(self.depth, "")

    @property
    def shape(self) -> Shape:
        lengths = [self.stored.shape[i] for i in self.spatial]
        return (math.prod(n for i, n in enumerate(self.stored.shape) if i not in self.spatial), *lengths)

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
            self._find_damaged_chunk(stored)
            raise
        part = np.moveaxis(part, self.spatial, range(-len(spans), 0))
        return part.reshape(self.shape[0], *part.shape[-len(spans) :])[key[0]].astype(self.dtype, copy=False)

    @property
    def grain(self) -> int:
        """How many values are decoded to read one."""
        return math.prod(self.chunks or ())

    def _find_damaged_chunk(self, key: tuple[slice, ...]) -> None:
        """Raise an error that names the first unreadable chunk, since the libraries do not say which it is."""
        if not self.chunks:
            return
        grid = Blocks(tuple(self.stored.shape), tuple(self.chunks))
        spans = [span.indices(length)[:2] for span, length in zip(key, grid.shape, strict=True)]
        for index in grid.touching(Box(*zip(*spans, strict=True))):
            box = grid.box(index)
            try:
                self.stored[box.slices]
            except Exception as error:
                name = self.name_chunk(index) if self.name_chunk else "/".join(map(str, index))
                where = ", ".join(f"{self.axes[i].lower()} {box.start[i]} to {box.stop[i]}" for i in self.spatial)
                raise InputError(
                    f"its chunk {name} ({where}) cannot be read ({describe_error(error)}). "
                    "Copy or export that part again."
                ) from error


@dataclass(frozen=True)
class ArrayWriter:
    """Writes channels-first boxes into a stored array. `spatial` holds the letters of its (z,) y and x axes."""

    array: Any
    letters: str
    spatial: str

    def put(self, box: Box, values: Array) -> None:
        """Write the channels-first values of a box."""
        spans = dict(zip(self.spatial, box.slices, strict=True))
        key = tuple(spans.get(letter, slice(None)) for letter in self.letters)
        self.array[key] = arrange_axes(values, self.letters, self.spatial)[0]

    def copy_from(self, volume: BaseVolume) -> None:
        """Write a volume box by box, so that it need not fit in memory."""
        dims = len(volume.shape)
        for box in Blocks(volume.shape, (2 * CHUNK_SIDE[dims],) * dims).boxes():
            self.put(box, volume.read(box))


def arrange_axes(array: Array, axes: str, spatial: str) -> tuple[Array, str]:
    """Return a channels-first array with the given axes, and their letters. If they cannot hold it, it keeps its own.

    `spatial` holds the letters of its (z,) y and x axes.
    """
    letters = "C" + spatial
    if len(array) == 1 and "C" not in axes:
        array = array[0]
        letters = spatial
    if not set(letters) <= set(axes) or len(set(axes)) < len(axes):
        return array, letters
    absent = "".join(axis for axis in axes if axis not in letters)
    return array.reshape(*array.shape, *[1] * len(absent)).transpose([(letters + absent).index(a) for a in axes]), axes


def choose_layout(volume: BaseVolume, axes: str, spatial: str) -> tuple[Shape, str, Shape]:
    """Return the shape, the axes and the chunk shape of the array that `arrange_axes` makes of a volume."""
    empty, letters = arrange_axes(np.broadcast_to(np.uint8(0), volume.voxels.shape), axes, spatial)
    side = CHUNK_SIDE[len(spatial)]
    chunks = tuple(min(n, side) if letter in spatial else 1 for n, letter in zip(empty.shape, letters, strict=True))
    return empty.shape, letters, chunks


def find_axes(shape: Shape, *stated: Iterable[object]) -> str:
    """Return the letters of the first list of axis names that fits the shape, or else a guess."""
    for names in stated:
        letters = "".join(map(axis_letter, names))
        if len(letters) == len(set(letters)) == len(shape) and {"Y", "X"} <= set(letters):
            return letters
    return _guess_axes(shape)


def axis_letter(name: object) -> str:
    """Return the letter for an axis's name: `T` for `time`, `Y` for `row`."""
    return _LETTERS.get(str(name).lower(), str(name)[:1].upper())


def _guess_axes(shape: Shape) -> str:
    """Take as channels the shorter end of four axes, or a last axis of up to four."""
    if len(shape) == 3:
        return "YXC" if shape[2] <= MOST_COLOURS < min(shape[:2]) else "ZYX"
    if len(shape) == 4:
        return "ZYXC" if shape[3] < shape[0] and shape[3] <= shape[2] / 2 else "CZYX"
    if len(shape) not in (2, 5):
        raise InputError(f"has shape {format_shape(shape)}, which is no image. Give an array with 2 to 5 axes.")
    return "TCZYX"[-len(shape) :]


def choose_array(names: Collection[str], file: str, *, label: bool) -> str:
    """Return the only array in a file, or the only one whose name says that it is an image, or a label."""
    if not names:
        raise InputError("holds no array with 2 to 5 axes. Export the image again.")
    if len(names) == 1:
        return min(names)
    labels = [name for name in names if set(name.lower().split("/")) & set(_LABEL_NAMES)]
    images = [name for name in names if name.lower().split("/")[-1] in _IMAGE_NAMES and name not in labels]
    candidates = labels if label else images
    if len(candidates) != 1:
        raise InputError(
            f"holds the arrays {format_list(sorted(names), 10)}. Name one in the path, as in {file}/{min(names)}."
        )
    return candidates[0]
