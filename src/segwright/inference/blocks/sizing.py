"""Choose the size of a volume's blocks, and estimate the memory that a worker needs for them."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segwright.inference import memory
from segwright.inference.blocks.store import Layout
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.axes import CHUNK_SIDE
from segwright.volumes.reading import read

_MAX_WINDOWS_ACROSS = 6
_MIN_WINDOWS_ACROSS = 2
_BLOCK_VOXELS = {"cpu": 2**24, "cuda": 2**28}  # a minute of work, or so
_BLOCKS_PER_WORKER = 2
_PIECE_VOXELS = 2**21
_MAX_PIECES = 2**20  # each is a file
_MAX_CHUNKS = 2**23  # so is each of these
_HALO = 24  # of the network's finest voxels
_CHUNKS_IN_FLIGHT = 12
_STORAGE_LIBRARY_BYTES = 60e6


class BlockSizer:
    """Sizes the blocks of one volume for one model, from the volume's headers."""

    def __init__(self, model: Model, images: Sequence[Path], options: Options) -> None:
        self._model = model
        self._options = options
        self._files = [read(path) for path in images]
        self._shape = self._files[0].shape
        self._resized = model.preprocessor.grids(self._files[0], images[0]).network_shape(
            self._shape, images[0], math.inf
        )
        self._scale = np.divide(self._shape, self._resized)
        self._window = model.sliding_window(self._resized, options).window * self._scale

    def choose_layout(self, workers: int, room: float) -> Layout:
        """Return the largest layout that lets each worker keep within `room` bytes, or failing that the smallest."""
        shape = self._shape
        dims = len(shape)
        given = self._options.settings.per_axis("block", dims)
        side = CHUNK_SIDE[dims]
        while math.prod(Blocks(shape, (side,) * dims).counts) > _MAX_CHUNKS:
            side *= 2
        chunk = tuple(map(min, shape, given or shape, (side,) * dims))
        spacing = np.array(self._model.preprocessor.spacing)
        halo = np.ceil(self._options.settings.halo or np.maximum(_HALO * spacing.min() / spacing, 2) * self._scale)
        halo = tuple(np.broadcast_to(halo, dims).astype(int).tolist())
        if given:
            sides = tuple((np.ceil(np.divide(given, chunk)).astype(int) * chunk).tolist())
            return Layout(shape=shape, chunk=chunk, block=sides, piece=sides, halo=halo)

        block = np.minimum(_MAX_WINDOWS_ACROSS * self._window, shape)
        piece = np.array(shape, float)

        def layout() -> Layout:
            return Layout(
                shape=shape,
                chunk=chunk,
                block=_even_out(shape, block, chunk),
                piece=_even_out(shape, piece, chunk),
                halo=halo,
            )

        while np.prod(piece) > max(_PIECE_VOXELS, math.prod(shape) / _MAX_PIECES):
            piece[np.argmax(piece / np.maximum(halo, 1))] *= 0.98
        max_voxels = _BLOCK_VOXELS[self._model.device.type]
        while np.prod(block) > max_voxels or len(layout().blocks) < _BLOCKS_PER_WORKER * workers:
            if (block / self._window).max() <= _MIN_WINDOWS_ACROSS:
                break
            block[np.argmax(block / self._window)] *= 0.95
        while self._block_bytes(layout()) > room and (block[1:] > chunk[1:]).any():
            block[1:] *= 0.9
        while self._piece_bytes(layout()) > room and (piece > chunk).any():
            piece[np.argmax(piece / chunk)] *= 0.9
        return layout()

    def shared_bytes(self) -> float:
        """Return what a process needs once, beyond what it holds already."""
        decoding = self._model.task.decoding_memory(1, 1, self._options)
        return memory.library_bytes(self._model) + _STORAGE_LIBRARY_BYTES + decoding.libraries

    def worker_bytes(self, layout: Layout) -> float:
        """Return what each worker needs."""
        return max(self._block_bytes(layout), self._piece_bytes(layout))

    def _fixed_bytes(self) -> float:
        weights = memory.weight_bytes(self._model) * (len(self._model.ensemble.weights) + 1.5)
        grain = max(getattr(file.voxels, "grain", 1) * file.voxels.dtype.itemsize for file in self._files)
        return weights + grain * (_CHUNKS_IN_FLIGHT if grain < 2**24 else 3)

    def _input_bytes(self, voxels: float) -> float:
        copies = 3  # as read, cleaned and joined
        return copies * voxels * sum(file.channels * file.voxels.dtype.itemsize for file in self._files)

    def _block_bytes(self, layout: Layout) -> float:
        model = self._model
        region = Box.of(tuple(np.minimum(np.ceil(layout.block / self._scale) + 4, self._resized).astype(int).tolist()))
        sliding_window = model.sliding_window(self._resized, self._options, region)
        sums = sliding_window.sum_bytes + 4 * memory.SLABS_HELD * math.prod(sliding_window.slab_shape)
        input_layer = np.minimum([2 * self._window[0], *(layout.block + 2 * self._window)[1:]], self._shape)
        per_voxel = 4 + model.task.decoding_memory(1, 1, self._options).held
        per_voxel += model.task.outputs.channels * (model.labels.overlap + 4 * self._options.probabilities)
        output_layer = 2 * per_voxel * layout.chunk[0] * math.prod(layout.block[1:])
        window = 12 * np.prod(self._window) * model.preprocessor.channels
        batch = memory.batch_bytes(model, sliding_window, self._options)
        return (
            self._fixed_bytes() + batch + sums + output_layer + self._input_bytes(float(np.prod(input_layer))) + window
        )

    def _piece_bytes(self, layout: Layout) -> float:
        measuring = self._input_bytes(math.prod(layout.piece))
        shrinking = 10 * 4 ** len(layout.chunk) * math.prod(layout.chunk) / 4
        with_halo = int(np.prod(np.minimum(np.add(layout.piece, np.multiply(layout.halo, 2)), self._shape)))
        decoding = self._model.task.decoding_memory(with_halo, with_halo, self._options).peak
        return self._fixed_bytes() + max(measuring, shrinking, decoding)


def _even_out(shape: Shape, sides: Array, chunk: Shape) -> Shape:
    """Return the sides in whole chunks, and no longer than it takes to cover the shape with as many blocks."""
    chunks = Blocks(shape, chunk).counts
    counts = Blocks(chunks, tuple(np.maximum(np.rint(sides / chunk + 0.2), 1).astype(int).tolist())).counts
    return tuple(n * side for n, side in zip(Blocks(chunks, counts).counts, chunk, strict=True))
