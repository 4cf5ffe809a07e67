"""How large the blocks are, and how many workers the memory allows."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segwright.blocks.store import Layout
from segwright.inference import memory
from segwright.inference.decoders import bytes_a_voxel
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import read
from segwright.volumes.formats.axes import CHUNK_SIDE

_WINDOWS_ACROSS, _FEWEST_ACROSS = 6, 2
_BLOCK_VOXELS = {"cpu": 2**24, "cuda": 2**28}  # a minute of work, or so
_BLOCKS_A_WORKER = 2
_PIECE_VOXELS = 2**21
_MOST_PIECES, _MOST_CHUNKS = 2**20, 2**23  # each is a file
_HALO = 24  # of the network's finest voxels
_CHUNKS_IN_FLIGHT = 12
_STORAGE_LIBRARIES = 60e6


class Sizing:
    def __init__(self, model: Model, images: Sequence[Path], options: Options) -> None:
        self._model, self._options, self._files = model, options, [read(path) for path in images]
        self._shape, grids = self._files[0].shape, model.recipe.grids(self._files[0], images[0])
        self._resized = grids.resized(self._shape, images[0], math.inf)
        self._scale = np.divide(self._shape, self._resized)
        self._window = model.cover(self._resized, options).window * self._scale

    def layout(self, workers: int, room: float) -> Layout:
        """The largest that lets each worker keep within `room` bytes, or failing that the smallest."""
        more, shape, dims = self._options.more, self._shape, len(self._shape)
        given = more.on_axes("block", dims)
        side = CHUNK_SIDE[dims]
        while math.prod(Blocks(shape, (side,) * dims).counts) > _MOST_CHUNKS:
            side *= 2
        chunk = tuple(map(min, shape, given or shape, (side,) * dims))
        spacing = np.array(self._model.recipe.spacing)
        halo = np.ceil(more.halo or np.maximum(_HALO * spacing.min() / spacing, 2) * self._scale).astype(int)

        def layout(block: Array, piece: Array) -> Layout:
            even = (_evened(shape, sides, chunk) for sides in (block, piece))
            return Layout(
                shape=shape,
                chunk=chunk,
                halo=tuple((halo * np.ones(dims, int)).tolist()),
                **dict(zip(("block", "piece"), even, strict=True)),
            )

        if given:
            sides = np.ceil(np.divide(given, chunk)).astype(int) * chunk
            return layout(sides, sides).model_copy(update=dict.fromkeys(("block", "piece"), tuple(sides.tolist())))
        block, piece = np.minimum(_WINDOWS_ACROSS * self._window, shape), np.array(shape, float)
        while np.prod(piece) > max(_PIECE_VOXELS, math.prod(shape) / _MOST_PIECES):
            piece[np.argmax(piece / np.maximum(halo, 1))] *= 0.98
        while (
            np.prod(block) > _BLOCK_VOXELS[self._model.device.type]
            or len(layout(block, piece).blocks) < _BLOCKS_A_WORKER * workers
        ):
            if (block / self._window).max() <= _FEWEST_ACROSS:
                break
            block[np.argmax(block / self._window)] *= 0.95
        while self._predicting(layout(block, piece)) > room and (block[1:] > chunk[1:]).any():
            block[1:] *= 0.9
        while self._decoding(layout(block, piece)) > room and (piece > chunk).any():
            piece[np.argmax(piece / chunk)] *= 0.9
        return layout(block, piece)

    def shared_bytes(self) -> float:
        """That a process needs once, beyond what it holds already."""
        decoder = memory.DECODER_LIBRARIES * isinstance(self._model, InstanceModel)
        return memory.library_bytes(self._model) + _STORAGE_LIBRARIES + decoder

    def worker_bytes(self, layout: Layout) -> float:
        return max(self._predicting(layout), self._decoding(layout))

    def _always(self) -> float:
        weights = memory.weight_bytes(self._model) * (len(self._model.ensemble.weights) + 1.5)
        grain = max(getattr(file.voxels, "grain", 1) * file.voxels.dtype.itemsize for file in self._files)
        return weights + grain * (_CHUNKS_IN_FLIGHT if grain < 2**24 else 3)

    def _input_bytes(self, voxels: float) -> float:
        """Read, cleaned and joined."""
        return 3 * voxels * sum(file.channels * file.voxels.dtype.itemsize for file in self._files)

    def _predicting(self, layout: Layout) -> float:
        model, outputs = self._model, self._model.ensemble.outputs
        part = Box.of(tuple(np.minimum(np.ceil(layout.block / self._scale) + 4, self._resized).astype(int).tolist()))
        cover = model.cover(self._resized, self._options, part)
        sums = cover.sum_bytes + 4 * memory.SLABS * math.prod(cover.slab)
        layer = np.minimum([2 * self._window[0], *(layout.block + 2 * self._window)[1:]], self._shape)
        written = 4 + outputs * (
            isinstance(model, InstanceModel) + model.labels.overlap + 4 * self._options.probabilities
        )
        held = 2 * written * layout.chunk[0] * math.prod(layout.block[1:]) + self._input_bytes(float(np.prod(layer)))
        window = 12 * np.prod(self._window) * model.recipe.channels
        return self._always() + memory.network_bytes(model, cover, self._options) + sums + held + window

    def _decoding(self, layout: Layout) -> float:
        """Or measuring, or making the pyramid."""
        most = max(
            self._input_bytes(math.prod(layout.piece)), 10 * 4 ** len(layout.chunk) * math.prod(layout.chunk) / 4
        )
        if isinstance(self._model, InstanceModel):
            seen = np.prod(np.minimum(np.add(layout.piece, np.multiply(layout.halo, 2)), self._shape))
            most = max(most, seen * bytes_a_voxel(self._model.decoder(self._options), self._model.maps))
        return self._always() + most


def _evened(shape: Shape, sides: Array, chunk: Shape) -> Shape:
    """Whole chunks, and no longer than it takes to cover the shape with as many blocks."""
    chunks = Blocks(shape, chunk).counts
    counts = Blocks(chunks, tuple(np.maximum(np.rint(sides / chunk + 0.2), 1).astype(int).tolist())).counts
    return tuple(n * side for n, side in zip(Blocks(chunks, counts).counts, chunk, strict=True))
