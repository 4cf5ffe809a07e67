"""Keep prediction under a limit on resident memory. The needs are estimated from headers, before any voxel is read."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from segwright.data.images.grids import can_resample, same_grid
from segwright.data.labels.scheme import LabelScheme
from segwright.errors import InputError
from segwright.inference.model import Model
from segwright.inference.options import UNCERTAINTY_MAPS, MemoryBudget, Options
from segwright.inference.sliding_window import SlidingWindow
from segwright.inference.tiling import COPIES_OF_DRAFT_SCORES, max_tile_voxels
from segwright.networks.architecture import round_up_shape
from segwright.volumes.box import Box
from segwright.volumes.formats.header import get_header
from segwright.volumes.formats.picture import PictureHeader
from segwright.volumes.frames import as_frame
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

SLABS_IN_MEMORY = 5  # the slab in use, the slabs that wait to be resized, and one window's part of a slab
DECODER_LIBRARY_BYTES = 50e6
_LIBRARY_BYTES = {"cpu": 110e6, "mps": 2000e6, "cuda": 2000e6}  # code that is paged in as it runs, thread stacks, tiles
_THREAD_BYTES = 6e6
_HEADROOM_TO_KEEP_FREED_MEMORY = 3  # freed memory that is kept is not always reused
_COPIES_OF_WINDOW_SCORES = 6
_COPIES_IN_WRITING = 4
_COPIES_OF_A_SERIES = 2
_BYTES_PER_ID = 4
_RUN_TO_RUN_VARIATION_BYTES = 15e6


class MemoryNeeds(NamedTuple):
    """The minimum bytes needed to predict one case, and the extra bytes that each speed-up needs."""

    least: float
    """The minimum: with the sums on disk, one network at a time and one case at a time."""
    sums: float
    other_networks: float
    other_cases: float
    """For reading the next case and writing the previous case."""


def parse_size(text: str) -> float:
    """Return the bytes in a size such as `2GB`, `1.5 g` or `800MiB`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b?", text.strip().lower())
    if not match:
        raise InputError(f"--memory {text}: is not understood. Give a size and a unit: 800MB or 2GB.")
    return float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1)


def plan_memory(
    model: Model, cases: Sequence[Sequence[Path]], options: Options, limit: float | None, scratch: Path, workers: int
) -> MemoryBudget:
    """Return the fastest budget within the limit. With no limit, plan for the free memory and refuse nothing."""
    estimates = {}
    for paths in filter(None, cases):
        with suppress(InputError):  # the error is raised again, and reported, when the case is predicted
            estimates[paths[0]] = estimate_memory(model, paths, options)
    if not estimates:
        return MemoryBudget()
    path, largest = max(estimates.items(), key=lambda item: item[1].least)
    max_needs = _maximum(list(estimates.values()))
    resident = psutil.Process().memory_info().rss
    if limit is not None and limit < resident + largest.least:
        raise memory_limit_error(limit, resident + largest.least, path)
    free = psutil.virtual_memory().available if limit is None else limit - resident
    workers = max(min(workers, len(cases), int(free // largest.least)), 1)
    spare = free / workers - largest.least
    granted = []
    for wanted in (max_needs.other_networks, max_needs.sums, max_needs.other_cases):
        granted.append(wanted <= spare)
        spare -= wanted if granted[-1] else 0
    has_networks, has_sums, has_cases = granted
    in_use = largest.least + largest.sums + largest.other_cases
    return MemoryBudget(
        sum_bytes=spare + max_needs.sums if has_sums else spare,
        scratch=scratch,
        keeps_all_networks=has_networks,
        overlaps_io=has_cases and has_sums,
        preprocesses_ahead=model.device.type == "cuda",
        keeps_freed_memory=all(granted) and spare > (_HEADROOM_TO_KEEP_FREED_MEMORY - 1) * in_use,
        workers=workers,
    )


def memory_limit_error(limit: float, least: float, name: object) -> InputError:
    """Return the error for a limit that is too low, which suggests a sufficient limit. Sizes are in bytes."""
    min_mb = 10 * math.ceil((least + _RUN_TO_RUN_VARIATION_BYTES) / 1e7)
    return InputError(f"--memory {limit / 1e6:.0f}MB is too little for {name}. The least that would do is {min_mb}MB.")


def library_bytes(model: Model) -> float:
    """Return the bytes that PyTorch adds to the process once a network runs."""
    return _LIBRARY_BYTES[model.device.type] + _THREAD_BYTES * torch.get_num_threads()


def weight_bytes(model: Model) -> int:
    """Return the bytes that one of the model's networks takes once it is loaded."""
    return model.ensemble.architecture.weight_bytes


def batch_bytes(model: Model, sliding_window: SlidingWindow) -> float:
    """Return the bytes of host memory that one batch of windows takes."""
    largest = model.preprocessor.largest_window(sliding_window.shape)
    voxels = max(sliding_window.batch_size * math.prod(sliding_window.window), math.prod(largest))
    if sliding_window.tiling:  # a crop of the image may have fewer tiles, and so larger ones
        architecture = model.ensemble.architecture
        whole = math.prod(round_up_shape(tuple(map(max, sliding_window.shape, largest)), architecture.divisor))
        voxels = max(voxels, min(whole, max_tile_voxels(architecture)))
    activations = model.ensemble.architecture.activations_per_voxel if model.device.type == "cpu" else 0
    scores = sliding_window.channels * _COPIES_OF_WINDOW_SCORES if sliding_window.transforms else 0
    if sliding_window.tiling and model.device.type == "cpu":
        scores = max(scores, sliding_window.channels * COPIES_OF_DRAFT_SCORES)
    return 4 * voxels * (activations + scores)


def estimate_memory(model: Model, paths: Sequence[Path], options: Options) -> MemoryNeeds:
    """Return the memory that one case needs, assuming that nothing is cropped."""
    if model.submodels:
        parts = [estimate_memory(part, paths, replace(options, probabilities=True)) for part in model.submodels]
        mean_and_addend = 8 * model.task.outputs.channels * math.prod(read(paths[0]).shape)
        networks = sum(needs.other_networks for needs in parts) + sum(map(weight_bytes, model.submodels))
        return _maximum(parts)._replace(least=_maximum(parts).least + mean_and_addend, other_networks=networks)
    needs = _estimate_stage(model, paths, options)
    if model.first_stage is None:
        return needs
    first = estimate_memory(model.first_stage, paths, Options(tta=options.tta))
    networks = first.other_networks + needs.other_networks + max(weight_bytes(model), weight_bytes(model.first_stage))
    return _maximum([first, needs])._replace(other_networks=networks)


def _estimate_stage(model: Model, paths: Sequence[Path], options: Options) -> MemoryNeeds:
    """Return the needs of the costliest phase: reading, predicting or writing. Floating-point values take 4 bytes."""
    files = [read(path) for path in paths]
    frames = model.preprocessor.list_frames(files[0]) if model.task.writes_masks else []
    if frames:
        has_maps = options.probabilities or options.uncertainty
        channels = model.task.outputs.channels + len(UNCERTAINTY_MAPS) if has_maps else 0
        results = math.prod(files[0].shape) * (_BYTES_PER_ID + 4 * channels) * _COPIES_OF_A_SERIES
        needs = _estimate_files(model, [_blank_frame(file, frames[0], model) for file in files], paths[0], options)
        return needs._replace(least=needs.least + results, other_cases=needs.other_cases + results)
    return _estimate_files(model, files, paths[0], options)


def _blank_frame(file: Volume, frame: Box, model: Model) -> Volume:
    voxels = np.broadcast_to(np.zeros((), file.voxels.dtype), (file.channels, *frame.shape))
    return as_frame(replace(file, voxels=voxels), model.preprocessor.dims)


def _estimate_files(model: Model, files: Sequence[Volume], name: Path, options: Options) -> MemoryNeeds:
    grids = model.preprocessor.grids(files[0], name)
    shape = grids.orientation.shape
    sliding_window = model.sliding_window(grids.network_shape(shape, name), options)
    voxels = math.prod(shape)
    resized = math.prod(sliding_window.shape)
    image, reading = _estimate_reading(files, voxels)

    map_channels = len(model.task.maps)
    if options.probabilities or options.uncertainty:
        map_channels += model.task.outputs.channels
    if options.uncertainty:
        map_channels += len(UNCERTAINTY_MAPS)
    maps = 4 * voxels * map_channels
    saved_maps = maps * max(math.prod(options.settings.per_axis("output_scale", len(shape)) or ()), 1)

    decoding = model.task.decoding_memory(voxels, resized, options)
    finds_components = model.preprocessor.finds_components or model.postprocessing or model.has_volumes
    components = 8 * voxels if finds_components else 0
    finishing = max(decoding.peak + DECODER_LIBRARY_BYTES if decoding.peak else 0, components)
    retained = image + 2 * voxels + 4 * resized * model.preprocessor.channels + maps + decoding.held
    if model.labels.overlap:
        retained += 4 * voxels

    one_axis_resized = voxels * min(np.divide(sliding_window.shape, shape))
    resizing = 4 * voxels + 8 * max(one_axis_resized, resized)
    if model.ensemble.is_second_stage:
        retained += 4 * resized
        resizing += 4 * voxels + 20 * resized

    slab_count = SLABS_IN_MEMORY + 2 * sliding_window.shape[0] / shape[0] / sliding_window.slab_shape[1]
    if options.confidence or options.uncertainty:
        slab_count += 3
    weights = weight_bytes(model)
    network = max(batch_bytes(model, sliding_window) + weights / 4, 1.5 * weights)  # loading copies them
    predicting = 4 * math.prod(sliding_window.slab_shape) * slab_count + network

    writing = image + voxels * (1 + _mask_bytes_per_voxel(model.labels)) + finishing + _COPIES_IN_WRITING * saved_maps
    ahead = max(reading, retained + max(resizing, finishing)) if model.device.type == "cuda" else reading
    least = max(reading, retained + max(resizing, finishing, predicting), writing) + weights + library_bytes(model)
    other_networks = weights * (sliding_window.members - 1)
    return MemoryNeeds(least, sliding_window.sum_bytes, other_networks, other_cases=ahead + writing)


def _estimate_reading(files: Sequence[Volume], voxels: int) -> tuple[float, float]:
    """Return the bytes of the image, and the peak bytes while it is read."""
    resampled = [file for file in files if can_resample(file, files[0]) and not same_grid(file, files[0])]
    itemsize = max(4 if resampled else 0, *(file.voxels.dtype.itemsize for file in files))
    has_palette = get_header(files[0]).palette is not None
    image = voxels * itemsize * (3 if has_palette else sum(file.channels for file in files))
    peak = image * (max(map(_copies_in_decoding, files)) + (len(files) > 1))
    if has_palette:
        peak += 8 * voxels
    for file in resampled:
        peak += math.prod(file.voxels.shape) * (5 + file.voxels.dtype.itemsize * _copies_in_decoding(file))
    return image, peak


def _copies_in_decoding(file: Volume) -> float:
    dtype = file.voxels.dtype
    if isinstance(file.header, PictureHeader):
        return 4  # Pillow's copies: decoded, rotated upright, and converted to bytes
    if get_header(file).encoding not in ("plain", "palette", "white-is-zero"):
        return 1 + 16 / dtype.itemsize  # it is decoded as floats
    is_direct = hasattr(file.header, "get_data_dtype") and file.header.get_data_dtype() == dtype
    finite_masks = 2 / dtype.itemsize if dtype.kind == "f" else 0
    return max(1 + finite_masks, 2 if is_direct else 2.25)  # a compressed file is held beside its voxels


def _mask_bytes_per_voxel(labels: LabelScheme) -> int:
    if labels.overlap:
        return 16 + 5 * labels.outputs
    return 40 if labels.in_colour else _COPIES_IN_WRITING * labels.to_values(np.zeros(1, np.uint8)).itemsize


def _maximum(needs: Sequence[MemoryNeeds]) -> MemoryNeeds:
    return MemoryNeeds(*np.max(needs, 0).tolist())
