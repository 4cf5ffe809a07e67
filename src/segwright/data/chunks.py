"""Cases that are too large to hold, as boxes of them. A run takes as many as its budget can use."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field, PositiveInt

from segwright.config import Config
from segwright.data.case import Case
from segwright.errors import InputError, format_shape
from segwright.randomness import generator
from segwright.volumes.blocks import chunk_box, counts_for
from segwright.volumes.box import Box, Shape
from segwright.volumes.formats import is_read_by_box, read
from segwright.volumes.formats.names import is_collection
from segwright.volumes.formats.slices import is_stack

LARGE = 2**26
"""The voxels above which a case is read in chunks, unless the settings say otherwise."""

_VOXELS = 2**22


class Chunks(Config):
    enabled: bool = False
    grid: tuple[PositiveInt, ...] | None = None
    """The number of chunks along each axis of a case."""
    overlap: bool = False
    """Whether training chunks overlap their neighbours by half."""
    most: int = Field(default=200, ge=1, le=100_000)
    """That one case gives to training. They are drawn at random."""
    steps: PositiveInt | None = None
    """That a chunk gives before the next has its turn. Without it, each patch comes from any chunk."""


def is_divisible(case: Case) -> bool:
    is_named = any(is_collection(path) and not is_stack(path) for path in case.masks)
    return not is_named and all(map(is_read_by_box, (*case.images, *case.masks)))


def is_large(case: Case) -> bool:
    return is_divisible(case) and math.prod(read(case.images[0]).shape) > LARGE


def in_chunks(cases: Sequence[Case], config: Chunks, *, training: bool) -> tuple[Case, ...]:
    """Those that are small, with no grid set, stay whole."""
    return tuple(part for case in cases for part in _cut(case, config, training))


def slab_of(case: Case, start: float, stop: float) -> tuple[Case, ...]:
    """Those shares of its longest axis, or nothing if that is empty."""
    shape = read(case.images[0]).shape
    axis = int(np.argmax(shape))
    low, high = (round(share * shape[axis]) for share in (start, stop))
    name = f"{case.name}_{'zyx'[axis - len(shape)]}{low}-{high}"
    return (replace(case, name=name, box=Box.of(shape).along(axis, low, high), is_chunk=True),) * (low < high)


def _cut(case: Case, config: Chunks, training: bool) -> list[Case]:
    if not config.grid and math.prod(read(case.images[0]).shape) <= LARGE and not case.is_chunk:
        return [case]
    if not is_divisible(case):
        raise InputError(
            f"{case.images[0]}: only HDF5, Zarr, N5, TIFF, slices and tiles can be read in chunks. "
            "Convert this case, or set chunks.enabled=false."
        )
    whole = Box.of(read(case.images[0]).shape)
    within = case.box or whole
    if not config.grid and math.prod(whole.shape) <= LARGE:
        return [case]
    span = 2 if training and config.overlap else 1
    counts = _share_of(config.grid, within, whole) if config.grid else counts_for(within.shape, _VOXELS)
    total, most = math.prod(counts), config.most if training else math.ceil(config.most / 4)
    most = math.ceil(most * math.prod(within.shape) / math.prod(whole.shape)) if training else most
    numbers = generator(0, "chunks").choice(total, min(most, total), replace=False).tolist()
    stem = case.name.rpartition("_")[0] if case.box else case.name

    def chunk(box: Box) -> Case:
        ends = "_".join(
            f"{a}{low}-{high}" for a, low, high in zip("zyx"[-len(counts) :], box.start, box.stop, strict=True)
        )
        return replace(case, name=f"{stem}_{ends}", box=box, is_chunk=True)

    return [chunk(chunk_box(within, counts, number, span)) for number in sorted(numbers)]


def _share_of(grid: Shape, within: Box, whole: Box) -> Shape:
    if len(grid) != len(whole.shape) or any(n > length for n, length in zip(grid, whole.shape, strict=True)):
        raise InputError(
            f"chunks.grid is {format_shape(grid)}, which does not fit a case of {format_shape(whole.shape)}. Correct it."
        )
    return tuple(
        max(round(n * part / length), 1) for n, part, length in zip(grid, within.shape, whole.shape, strict=True)
    )
