"""Stored arrays whose axes are named by letter, as in TIFF, HDF5, Zarr and N5."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.volumes.base import BaseVolume
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.guards import describe_error

CHUNK_SIDE = {2: 512, 3: 64}  # for writing, keyed by the number of spatial axes
MAX_COLOURS = 4  # the longest unnamed axis that is read as colour channels
_NAMES_BY_LETTER = {
    "X": ("width", "col", "cols", "column", "columns"),
    "Y": ("height", "row", "rows"),
    "Z": ("depth", "slice", "slices", "plane", "planes", "section", "sections"),
    "C": ("band", "bands"),
    "T": ("frame", "frames"),
}
_NON_SPATIAL_AXES = {  # by tifffile's letter for the axis
    "T": "time points",
    "R": "stage positions",
    "M": "tiles of a mosaic",
    "A": "angles",
    "E": "wavelengths",
    "H": "lifetime bins",
}


@dataclass(frozen=True)
class ChannelsFirst:
    """A stored array with a letter for each axis, seen as (channel, [z,] y, x). The letters C and S are channels.

    With `folds_time`, a time series of volumes is seen as one stack, in which one volume follows the other.
    """

    stored: Any
    axes: str
    chunks: Shape | None
    name_chunk: Callable[[Shape], str] | None = None
    folds_time: bool = False

    def __post_init__(self) -> None:
        if len(self.spatial) > 3:
            is_series = {"T", "Z"} <= {self.axes[i] for i in self.spatial}
            cause = "it is a time series of volumes" if is_series else "its depth is ambiguous"
            remedy = "Save it as ImageJ TIFF, OME-TIFF or OME-Zarr, with no other axes than t, c, z, y and x."
            raise InputError(f"has axes {self.axes} of {format_shape(self.stored.shape)}, so {cause}. {remedy}")

    @property
    def spatial(self) -> list[int]:
        """The stored axes that become (z,) y and x."""
        depth = [i for i, axis in enumerate(self.axes) if axis not in "CSYX" and self.stored.shape[i] > 1]
        if self.frames > 1:
            depth.remove(self.axes.index("T"))
        return [*depth, self.axes.index("Y"), self.axes.index("X")]

    @property
    def frames(self) -> int:
        """The number of volumes that are folded into the stack."""
        lengths = dict(zip(self.axes, self.stored.shape, strict=True))
        return lengths.get("T", 1) if self.folds_time and lengths.get("Z", 1) > 1 else 1

    @property
    def depth(self) -> str:
        """The letter of the axis that is read as z."""
        return self.axes[self.spatial[0]] if len(self.spatial) == 3 else "Z"

    @property
    def plane_kind(self) -> str:
        """What the stack axis represents if it is not z, such as `time points`. Empty for z."""
        return _NON_SPATIAL_AXES.get("T" if self.frames > 1 else self.depth, "")

    @property
    def shape(self) -> Shape:
        lengths = [self.stored.shape[i] for i in self.spatial]
        lengths[0] *= self.frames
        return (math.prod(n for i, n in enumerate(self.stored.shape) if self.axes[i] in "CS"), *lengths)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.stored.dtype == bool else self.stored.dtype)

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        if self.frames == 1:
            return self._read(key, {})
        depth = self.stored.shape[self.spatial[0]]
        first, last, _ = key[1].indices(self.shape[1])
        parts = []
        for frame in range(first // depth, math.ceil(last / depth)):
            planes = slice(max(first - frame * depth, 0), min(last - frame * depth, depth))
            parts.append(self._read((key[0], planes, *key[2:]), {self.axes.index("T"): slice(frame, frame + 1)}))
        return np.concatenate(parts, 1)

    def _read(self, key: tuple[slice, ...], time: dict[int, slice]) -> Array:
        spans = dict(zip(self.spatial, key[1:], strict=True))
        stored = tuple((spans | time).get(i, slice(None)) for i in range(len(self.axes)))
        try:
            part = np.asarray(self.stored[stored])
        except Exception as error:
            if self.chunks and not isinstance(error, InputError | MemoryError | ImportError):
                self._find_damaged_chunk(Blocks(tuple(self.stored.shape), tuple(self.chunks)), stored)
            raise
        part = np.moveaxis(part, self.spatial, range(-len(spans), 0))
        return part.reshape(self.shape[0], *part.shape[-len(spans) :])[key[0]].astype(self.dtype, copy=False)

    @property
    def grain(self) -> int:
        return math.prod(self.chunks or ())

    def _find_damaged_chunk(self, grid: Blocks, key: tuple[slice, ...]) -> None:
        """Raise an error that names the first unreadable chunk, since the libraries do not identify it."""
        for index in grid.touching(Box.from_key(key, grid.shape)):
            box = grid.box(index)
            try:
                self.stored[box.slices]
            except Exception as error:
                name = self.name_chunk(index) if self.name_chunk else "/".join(map(str, index))
                where = ", ".join(f"{self.axes[i].lower()} {box.start[i]} to {box.stop[i]}" for i in self.spatial)
                cause = f"its chunk {name} ({where}) cannot be read ({describe_error(error)})"
                raise InputError(f"{cause}. Copy or export that part again.") from error


@dataclass(frozen=True)
class ArrayWriter:
    """Writes channels-first boxes into a stored array. `spatial` lists the letters of its (z,) y and x axes."""

    array: Any
    letters: str
    spatial: str

    def make_key(self, box: Box) -> tuple[slice, ...]:
        """Return the slices that select a box in the stored array."""
        spans = dict(zip(self.spatial, box.slices, strict=True))
        return tuple(spans.get(letter, slice(None)) for letter in self.letters)

    def put(self, box: Box, values: Array) -> None:
        """Write the channels-first values of a box."""
        self.array[self.make_key(box)] = arrange_axes(values, self.letters, self.spatial)[0]

    def copy_from(self, volume: BaseVolume) -> None:
        """Write a volume box by box, so that it need not fit in memory."""
        dims = len(volume.shape)
        for box in Blocks(volume.shape, (2 * CHUNK_SIDE[dims],) * dims).boxes():
            self.put(box, volume.read(box))


def arrange_axes(array: Array, axes: str, spatial: str) -> tuple[Array, str]:
    """Return a (channel, *spatial) array rearranged to `axes`, if those axes fit it, and the result's axis letters."""
    letters = "C" + spatial
    if len(array) == 1 and "C" not in axes:
        array = array[0]
        letters = spatial
    if not set(letters) <= set(axes) or len(set(axes)) < len(axes):
        return array, letters
    absent = "".join(axis for axis in axes if axis not in letters)
    return array.reshape(*array.shape, *[1] * len(absent)).transpose([(letters + absent).index(a) for a in axes]), axes


def unfold_time(array: Array, frames: int) -> Array:
    """Return a (channel, planes, y, x) array of that many volumes with the axes (channel, t, z, y, x)."""
    return array.reshape(len(array), frames, -1, *array.shape[2:])


def choose_layout(volume: BaseVolume, axes: str, spatial: str) -> tuple[Shape, str, Shape]:
    """Return the shape, the axes and the chunk shape of the array that `arrange_axes` makes of a volume."""
    empty, letters = arrange_axes(np.broadcast_to(np.uint8(0), volume.voxels.shape), axes, spatial)
    side = CHUNK_SIDE[len(spatial)]
    chunks = tuple(min(n, side) if letter in spatial else 1 for n, letter in zip(empty.shape, letters, strict=True))
    return empty.shape, letters, chunks


def find_axes(shape: Shape, *candidates: Iterable[object]) -> str:
    """Return the letters of the first list of axis names that fits the shape, or else guess from the shape."""
    for names in candidates:
        letters = "".join(map(axis_letter, names))
        if len(letters) == len(set(letters)) == len(shape) and {"Y", "X"} <= set(letters):
            return letters
    if len(shape) == 3:
        return "YXC" if shape[2] <= MAX_COLOURS < min(shape[:2]) else "ZYX"
    if len(shape) == 4:
        return "ZYXC" if shape[3] < shape[0] and shape[3] <= shape[2] / 2 else "CZYX"
    if len(shape) not in (2, 5):
        raise InputError(f"has shape {format_shape(shape)}, which is no image. Give an array with 2 to 5 axes.")
    return "TCZYX"[-len(shape) :]


def axis_letter(name: object) -> str:
    """Return the letter for an axis's name: `T` for `time`, `Y` for `row`."""
    word = str(name).lower()
    return next((letter for letter, names in _NAMES_BY_LETTER.items() if word in names), word[:1].upper())
