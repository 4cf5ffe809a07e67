"""Cut cases that do not fit in memory into chunks. A run samples as many chunks as its budget can use."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np
from pydantic import Field, PositiveInt

from segwright.config import Config
from segwright.data.case import Case
from segwright.data.images.stacks import is_stack
from segwright.errors import InputError, format_shape
from segwright.randomness import generator
from segwright.volumes.blocks import chunk_box, count_chunks
from segwright.volumes.box import Box, Shape
from segwright.volumes.formats import is_read_by_box
from segwright.volumes.formats.names import is_collection, outline_format
from segwright.volumes.reading import read

MAX_UNCHUNKED_VOXELS = 2**26  # a larger case is read in chunks by default
_CHUNK_VOXELS = 2**22


class Chunks(Config):
    """The settings for reading large cases in chunks."""

    enabled: bool = False
    grid: tuple[PositiveInt, ...] | None = None
    """The number of chunks along each axis of a case."""
    overlap: bool = False
    """Whether training chunks overlap their neighbours by half."""
    most: int = Field(default=200, ge=1, le=100_000)
    """The most chunks that one case gives to training. They are drawn at random."""
    steps: PositiveInt | None = None
    """The steps that take their patches from one chunk. Without it, each patch comes from any chunk."""


def _can_be_chunked(case: Case) -> bool:
    has_mask_folder = any(is_collection(path) and not is_stack(path) for path in case.masks)
    return not has_mask_folder and all(map(is_read_by_box, (*case.images, *filterfalse(outline_format, case.masks))))


def is_large(case: Case) -> bool:
    """Return whether the case is read in chunks by default."""
    return _can_be_chunked(case) and math.prod(read(case.images[0]).shape) > MAX_UNCHUNKED_VOXELS


def cut_into_chunks(cases: Sequence[Case], config: Chunks, *, training: bool) -> tuple[Case, ...]:
    """Return a random sample of each case's chunks. A small case stays whole, unless a grid is set."""
    return tuple(part for case in cases for part in _cut(case, config, training))


def cut_slab(case: Case, start: float, stop: float) -> tuple[Case, ...]:
    """Return the slab between two fractions of the case's longest axis, or () if it is empty."""
    shape = read(case.images[0]).shape
    axis = int(np.argmax(shape))
    low = round(start * shape[axis])
    high = round(stop * shape[axis])
    name = f"{case.name}_{'zyx'[axis - len(shape)]}{low}-{high}"
    return (replace(case, name=name, box=Box.of(shape).along(axis, low, high), is_chunk=True),) if low < high else ()


def _cut(case: Case, config: Chunks, training: bool) -> list[Case]:
    whole = Box.of(read(case.images[0]).shape)
    stays_whole = not config.grid and math.prod(whole.shape) <= MAX_UNCHUNKED_VOXELS
    if (case.is_chunk or not stays_whole) and not _can_be_chunked(case):
        formats = "only HDF5, Zarr, N5, TIFF, slices and tiles can be read in chunks"
        raise InputError(f"{case.images[0]}: {formats}. Convert this case, or set chunks.enabled=false.")
    if stays_whole:
        return [case]
    part = case.box or whole
    counts = _scale_grid(config.grid, part, whole) if config.grid else count_chunks(part.shape, _CHUNK_VOXELS)
    total = math.prod(counts)
    limit = math.ceil(config.most * math.prod(part.shape) / math.prod(whole.shape) if training else config.most / 4)
    stem = case.name.rpartition("_")[0] if case.box else case.name
    chunks = []
    for number in sorted(generator(0, "chunks").choice(total, min(limit, total), replace=False).tolist()):
        box = chunk_box(part, counts, number, 2 if training and config.overlap else 1)
        ranges = map("{}{}-{}".format, "zyx"[-len(counts) :], box.start, box.stop)
        chunks.append(replace(case, name="_".join([stem, *ranges]), box=box, is_chunk=True))
    return chunks


def _scale_grid(grid: Shape, part: Box, whole: Box) -> Shape:
    if len(grid) != len(whole.shape) or np.greater(grid, whole.shape).any():
        shape = format_shape(whole.shape)
        raise InputError(f"chunks.grid is {format_shape(grid)}, which does not fit a case of {shape}. Correct it.")
    return tuple(np.rint(np.multiply(grid, part.shape) / whole.shape).clip(1).astype(int).tolist())
