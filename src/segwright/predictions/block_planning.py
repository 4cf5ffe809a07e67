"""Decide which volumes are predicted block by block, in blocks of which size, and by how many workers."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from segwright.engine.hardware import keep_freed_memory
from segwright.errors import InputError
from segwright.inference import memory
from segwright.inference.blocks.areas import Region
from segwright.inference.blocks.job import BlockJob, Layout
from segwright.inference.components import StrayRemoval
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.inference.task import TaskPrediction
from segwright.logs import log
from segwright.predictions.destinations import Destination
from segwright.predictions.request import Request
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import is_read_by_box
from segwright.volumes.formats.axes import CHUNK_SIDE
from segwright.volumes.formats.header import get_header
from segwright.volumes.formats.names import format_name
from segwright.volumes.orientation import order_for_slices
from segwright.volumes.reading import read
from segwright.volumes.slides import choose_level, is_slide

_MAX_SMALL_FILE_VOXELS = 2**21  # a small unchunked file is loaded whole
_CHUNKED_FORMATS = ("ome_zarr", "n5", "tiles")
_FORMATS_IN_PARTS = ("geojson", "rois", "coco")  # written from a lazy mask
_USABLE_MEMORY_FRACTION = 0.8
_HEADROOM_TO_KEEP_FREED_MEMORY = 2.5  # freed memory that is kept is not always reused
_REMOTE_WORKER_BYTES = 4e9
_MAX_WINDOWS_ACROSS = 6
_MIN_WINDOWS_ACROSS = 2
_BLOCK_VOXELS = {"cpu": 2**24, "mps": 2**24, "cuda": 2**28}  # a minute of work, or so
_BLOCKS_PER_WORKER = 2
_PIECE_VOXELS = 2**21
_MAX_PIECES = 2**20  # each piece is a file
_MAX_CHUNKS = 2**23  # each chunk is a file
_HALO = 24  # voxels along the finest axis of the network's grid
_CHUNKS_IN_FLIGHT = 12
_COPIES = 3  # copies of the input: as read, cleaned and joined
_STORAGE_LIBRARY_BYTES = 60e6


def needs_blocks(request: Request, paths: Sequence[Path], destination: Destination) -> bool:
    """Return whether to predict a case in blocks: on request, or if it is a slide or too large.

    Refuse impossible requests.
    """
    options = request.options
    is_required = request.scheduler or options.settings.block or options.region or destination.unfinished.exists()
    if options.region and paths and _is_read_in_parts(paths, options):
        Region.load(options.region, read(paths[0]).shape, paths[0])
    try:
        _check_blocks(request, paths)
    except InputError as error:
        if options.region:
            raise InputError(f"--region is predicted in blocks. {error}") from error
        if is_required or _is_large_slide(request, paths):
            raise
        return False
    image = read(paths[0])
    is_large = format_name(paths[0]) in _CHUNKED_FORMATS or math.prod(image.shape) > _MAX_SMALL_FILE_VOXELS
    if is_required or is_slide(image) or (is_large and (request.memory or request.workers)):
        return True
    try:
        return memory.estimate_memory(request.model, paths, options).least > _usable_memory()
    except InputError:  # the image exceeds the size limit for loading it whole
        return is_large


def _is_large_slide(request: Request, paths: Sequence[Path]) -> bool:
    """Return whether the case is a slide that cannot be held whole, so that what keeps it from blocks is the error."""
    if not paths or format_name(paths[0]) != "tiff" or not is_slide(read(paths[0])):
        return False
    try:
        least = memory.estimate_memory(request.model, paths, request.options).least
    except InputError:
        return True
    return least > (request.memory or _usable_memory())


def _is_read_in_parts(paths: Sequence[Path], options: Options) -> bool:
    """Return whether blocks can be read from the files. For a region, a picture will do: it is decoded whole, once."""
    return all(is_read_by_box(path) or (options.region and format_name(path) == "picture") for path in paths)


def _check_blocks(request: Request, paths: Sequence[Path]) -> None:
    model = request.model
    task = model.task
    options = request.options
    preprocessor = model.preprocessor
    if not task.block_steps and type(task).decode is not TaskPrediction.decode:
        raise InputError(f"Results of the task {task.name} are read from whole images, and cannot go with blocks.")
    if model.submodels or not isinstance(preprocessor, PlanPreprocessor) or preprocessor.plan.preprocessing == "nnunet":
        raise InputError("Blocks need a model of Segwright's own preprocessing, or an ensemble with one plan.")
    shape = read(paths[0]).shape if _is_read_in_parts(paths, options) else ()
    if len(shape) != len(preprocessor.spacing) or 1 in shape:
        raise InputError(
            f"{paths[0]}: only HDF5, Zarr, N5, TIFF, slices and tiles are read in blocks, "
            "and only with the model's number of axes. Convert it."
        )
    if order_for_slices(read(paths[0]).spacing, preprocessor.plan.slice_axis) != list(range(len(shape))):
        raise InputError(f"{paths[0]}: its slices lie across another axis than the model's, so it cannot go in blocks.")
    keeps_largest = not all(isinstance(step, StrayRemoval) for step in model.postprocessing)  # blocks keep the strays
    for feature, is_requested in (
        ("--uncertainty", options.uncertainty),
        (f"--format {options.format}", options.format and options.format not in _FORMATS_IN_PARTS),
        ("--confidence", options.confidence),
        ("--overlays", request.draw_overlay),
        ("output_scale", set(options.settings.output_scale or ()) - {1}),
        ("Keeping the largest part, which --no-postprocessing turns off,", keeps_largest),
    ):
        if is_requested:
            raise InputError(f"{feature} needs the whole volume, and cannot go with blocks. Leave it out.")


def plan_workers(request: Request, job: BlockJob) -> tuple[Layout, int]:
    """Return the block layout, and the number of workers that fit in memory."""
    sizer = _BlockSizer(request.model, job.images, job.options)
    shared = psutil.Process().memory_info().rss + sizer.shared_bytes
    if request.scheduler:
        wanted = 1
        limit = request.memory or _REMOTE_WORKER_BYTES
    else:
        wanted = request.workers or len(request.models)
        limit = request.memory or shared + _usable_memory()
    for count in range(wanted, 0, -1):
        worker_bytes = (limit - shared) / count
        layout = job.earlier_layout() or sizer.choose_layout(2 if request.scheduler else count, worker_bytes)
        needed = count * max(sizer.block_bytes(layout), sizer.piece_bytes(layout))
        if shared + needed <= limit:
            if count < wanted:
                log.warning("The memory holds only %d of the %d workers.", count, wanted)
            keep_freed_memory(shared + _HEADROOM_TO_KEEP_FREED_MEMORY * needed <= limit)
            return layout, count
    raise memory.memory_limit_error(limit, shared + needed, job.images[0])


def _usable_memory() -> float:
    return _USABLE_MEMORY_FRACTION * psutil.virtual_memory().available


class _BlockSizer:
    """Sizes the blocks of one volume for one model, from the volume's headers."""

    def __init__(self, model: Model, images: Sequence[Path], options: Options) -> None:
        self._model = model
        self._options = options
        self._files = [read(path) for path in images]
        self._shape = self._files[0].shape
        grids = model.preprocessor.grids(self._files[0], images[0])
        self._resized = grids.network_shape(self._shape, images[0], math.inf)
        self._scale = np.divide(self._shape, self._resized)
        self._window = model.sliding_window(self._resized, options).extent * self._scale
        weights = memory.weight_bytes(model) * (len(model.ensemble.weights) + 1.5)
        grain = max(getattr(file.voxels, "grain", 1) * file.voxels.dtype.itemsize for file in self._files)
        self._fixed_bytes = weights + grain * (_CHUNKS_IN_FLIGHT if grain < 2**24 else 3)
        self._input_bytes_per_voxel = _COPIES * sum(file.channels * file.voxels.dtype.itemsize for file in self._files)
        levels = get_header(self._files[0]).levels
        self._level_fraction = 1.0
        if levels:
            self._level_fraction = math.prod(levels[choose_level(levels, self._resized)]) / math.prod(self._shape)
        self._decoding = model.task.decoding_memory(1, 1, options)
        libraries = _STORAGE_LIBRARY_BYTES + (memory.DECODER_LIBRARY_BYTES if self._decoding.peak else 0)
        self.shared_bytes = memory.library_bytes(model) + libraries
        """The bytes that all workers of a process share, beyond its current resident memory."""

    def choose_layout(self, workers: int, worker_bytes: float) -> Layout:
        """Return the largest layout that needs at most `worker_bytes` for each worker, or else the smallest layout."""
        shape = self._shape
        dims = len(shape)
        requested_block = self._options.settings.per_axis("block", dims)
        side = CHUNK_SIDE[dims]
        while math.prod(Blocks(shape, (side,) * dims).counts) > _MAX_CHUNKS:
            side *= 2
        chunk = tuple(map(min, shape, requested_block or shape, (side,) * dims))
        spacing = np.array(self._model.preprocessor.spacing)
        halo = np.ceil(self._options.settings.halo or np.maximum(_HALO * spacing.min() / spacing, 2) * self._scale)
        halo = tuple(np.broadcast_to(halo, dims).astype(int).tolist())
        if requested_block:
            sides = tuple((np.ceil(np.divide(requested_block, chunk)).astype(int) * chunk).tolist())
            return Layout(shape=shape, chunk=chunk, block=sides, piece=sides, halo=halo)

        block = np.minimum(_MAX_WINDOWS_ACROSS * self._window, shape)
        piece = np.array(shape, float)

        def layout() -> Layout:
            even_block = _even_out(shape, block, chunk)
            return Layout(shape=shape, chunk=chunk, block=even_block, piece=_even_out(shape, piece, chunk), halo=halo)

        while np.prod(piece) > max(_PIECE_VOXELS, math.prod(shape) / _MAX_PIECES):
            piece[np.argmax(piece / np.maximum(halo, 1))] *= 0.98
        max_voxels = _BLOCK_VOXELS[self._model.device.type]
        while np.prod(block) > max_voxels or len(layout().blocks) < _BLOCKS_PER_WORKER * workers:
            if (block / self._window).max() <= _MIN_WINDOWS_ACROSS:
                break
            block[np.argmax(block / self._window)] *= 0.95
        while self.block_bytes(layout()) > worker_bytes and (block[1:] > chunk[1:]).any():
            block[1:] *= 0.9
        while self.piece_bytes(layout()) > worker_bytes and (piece > chunk).any():
            piece[np.argmax(piece / chunk)] *= 0.9
        return layout()

    def block_bytes(self, layout: Layout) -> float:
        model = self._model
        region = Box.of(tuple(np.minimum(np.ceil(layout.block / self._scale) + 4, self._resized).astype(int).tolist()))
        sliding_window = model.sliding_window(self._resized, self._options, region)
        sums = sliding_window.sum_bytes + 4 * memory.SLABS_IN_MEMORY * math.prod(sliding_window.slab_shape)
        input_layer = np.minimum([2 * self._window[0], *(layout.block + 2 * self._window)[1:]], self._shape)
        per_voxel = 4 + self._decoding.held
        per_voxel += model.task.outputs.channels * (model.labels.overlap + 4 * self._options.probabilities)
        output_layer = 2 * per_voxel * layout.chunk[0] * math.prod(layout.block[1:])
        window = 12 * np.prod(self._window) * model.preprocessor.channels
        inputs = self._input_bytes_per_voxel * self._level_fraction * float(np.prod(input_layer))
        return self._fixed_bytes + memory.batch_bytes(model, sliding_window) + sums + output_layer + inputs + window

    def piece_bytes(self, layout: Layout) -> float:
        measuring = self._input_bytes_per_voxel * math.prod(layout.piece)
        shrinking = 10 * 4 ** len(layout.chunk) * math.prod(layout.chunk) / 4
        with_halo = int(np.prod(np.minimum(np.add(layout.piece, np.multiply(layout.halo, 2)), self._shape)))
        decoding = self._model.task.decoding_memory(with_halo, with_halo, self._options).peak
        return self._fixed_bytes + max(measuring, shrinking, decoding)


def _even_out(shape: Shape, sides: Array, chunk: Shape) -> Shape:
    """Return the sides rounded to whole chunks, and shrunk as far as possible without needing more blocks."""
    chunks = Blocks(shape, chunk).counts
    counts = Blocks(chunks, tuple(np.maximum(np.rint(sides / chunk + 0.2), 1).astype(int).tolist())).counts
    return tuple(n * side for n, side in zip(Blocks(chunks, counts).counts, chunk, strict=True))
