"""The Orientation tag of TIFF and EXIF, which says how stored rows and columns are turned for display."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.header import header_of
from segwright.volumes.volume import Volume, Voxels

TURNS = range(2, 9)
"""The tag's values that turn or mirror a picture."""

_REVERSES_ROWS = (3, 4, 6, 7)
_REVERSES_COLUMNS = (2, 3, 7, 8)
_INVERSE = {6: 8, 8: 6}


def swaps_axes(turn: int) -> bool:
    return turn >= 5


def inverse(turn: int) -> int:
    """Return the turn that takes an upright picture back to its stored order."""
    return _INVERSE.get(turn, turn)


def turned(array: Array, turn: int) -> Array:
    """Return a view with the last two axes turned."""
    if turn in _REVERSES_ROWS:
        array = array[..., ::-1, :]
    if turn in _REVERSES_COLUMNS:
        array = array[..., ::-1]
    return array.swapaxes(-1, -2) if swaps_axes(turn) else array


@dataclass(frozen=True)
class Turned:
    """Voxels that are turned box by box, as they are read."""

    stored: Voxels
    turn: int

    @property
    def shape(self) -> Shape:
        *others, height, width = self.stored.shape
        return (*others, width, height) if swaps_axes(self.turn) else (*others, height, width)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    @property
    def grain(self) -> int:
        return getattr(self.stored, "grain", 1)

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        rows, columns = key[:-3:-1] if swaps_axes(self.turn) else key[-2:]
        if self.turn in _REVERSES_ROWS:
            rows = _from_the_end(rows, self.stored.shape[-2])
        if self.turn in _REVERSES_COLUMNS:
            columns = _from_the_end(columns, self.stored.shape[-1])
        return np.ascontiguousarray(turned(self.stored[(*key[:-2], rows, columns)], self.turn))


def turned_volume(volume: Volume, turn: int) -> Volume:
    """Return a volume of (z,) y and x with its planes turned, and the sides of its pixels with them."""
    if turn not in TURNS:
        return volume
    is_held = isinstance(volume.voxels, np.ndarray)
    voxels = turned(volume.array, turn) if is_held else Turned(volume.voxels, turn)
    if not swaps_axes(turn):
        return replace(volume, voxels=voxels)
    header = header_of(volume)
    former = header.former_spacing and _last_two_swapped(header.former_spacing)
    header = replace(header, scales=_last_two_swapped(header.scales), former_spacing=former)
    spacing = _last_two_swapped(volume.spacing) if volume.unit == "mm" else None
    return replace(Volume.from_spacing(voxels, spacing), header=header)


def _last_two_swapped(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*values[:-2], *values[:-3:-1])


def _from_the_end(span: slice, length: int) -> slice:
    start, stop, _ = span.indices(length)
    return slice(length - stop, length - start)
