"""Keeping prediction under a limit on resident memory. The needs are counted from headers, before any voxel is read."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import torch

from segwright.data.grids import can_resample, same_grid
from segwright.errors import InputError
from segwright.inference.committee import Committee
from segwright.inference.decoders import bytes_a_voxel
from segwright.inference.findings import CountModel
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Allowance, Model
from segwright.inference.options import Options
from segwright.inference.predictor import SlidingWindow
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.networks.blocks import EXPANSION
from segwright.networks.cost import cost_of
from segwright.networks.structure import Structure
from segwright.volumes.formats import read
from segwright.volumes.formats.header import header_of
from segwright.volumes.formats.picture import PictureHeader
from segwright.volumes.volume import Volume

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_LIBRARIES = {"cpu": 110e6, "cuda": 2000e6}  # code that is paged in as it runs, thread stacks, tiles
_A_THREAD = 6e6
DECODER_LIBRARIES = 50e6
_FULL_SIZE_ACTIVATIONS = 5  # the skip, the upsampled features, both joined, and the result
SLABS = 5  # the one in use, those that wait to be resized, and a window's share of one
_ROOM_TO_KEEP_FREED = 3  # freed memory that is kept is not always reused
_COPIES_OF_WHOLE_SCORES, _COPIES_IN_WRITING = 6, 4
_DRIFT = 15e6  # between two runs of one command


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    least: float
    """With the scores on disk, one network at a time and one case at a time."""
    sums: float
    other_members: float
    other_cases: float
    """For one that is being read, and one that is being written."""


@dataclass(frozen=True)
class Thrift:
    allowance: Allowance
    overlap: bool
    keep_freed: bool
    prepare_ahead: bool = False
    """Whether the next case is preprocessed too. On a CPU that would only take cores from the network."""
    workers: int = 1


def parse_size(text: str) -> float:
    """Bytes from `2GB`, `1.5 g` or `800MiB`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b?", text.strip().lower())
    if not match:
        raise InputError(f"--memory {text}: is not understood. Give a size and a unit: 800MB or 2GB.")
    return float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]


def plan_memory(
    model: Model,
    cases: Mapping[str, Sequence[Path]],
    options: Options,
    limit: float | None,
    out: Path,
    workers: int = 1,
) -> Thrift:
    """The fastest way that stays under the limit. Without one, free memory guides, and nothing is refused."""
    each = {}
    for name, paths in cases.items():
        try:
            each[name] = needs_of(model, paths, options)
        except InputError:  # it is met again, and reported, when the case has its turn
            continue
    if not each:
        return Thrift(Allowance(), False, False)
    resident = psutil.Process().memory_info().rss
    largest = max(each, key=lambda name: each[name].least)
    least = resident + each[largest].least
    if limit is not None and limit < least:
        raise too_little(limit, least, cases[largest][0])
    free = psutil.virtual_memory().available if limit is None else limit - resident
    workers = max(min(workers, len(cases), int(free // each[largest].least)), 1)
    room = free / workers - each[largest].least
    granted = []
    for field in ("other_members", "sums", "other_cases"):
        wanted = max(getattr(needs, field) for needs in each.values())
        granted.append(wanted <= room)
        room -= wanted * granted[-1]
    members, sums, overlap = granted
    used = each[largest].least + each[largest].sums + each[largest].other_cases
    allowance = Allowance(room + sums * max(needs.sums for needs in each.values()), out, members)
    keep_freed = all(granted) and room > (_ROOM_TO_KEEP_FREED - 1) * used
    return Thrift(allowance, overlap and sums, keep_freed, model.device.type == "cuda", workers)


def too_little(limit: float, least: float, name: object) -> InputError:
    return InputError(
        f"--memory {limit / 1e6:.0f}MB is too little for {name}. "
        f"The least that would do is {10 * math.ceil((least + _DRIFT) / 1e7)}MB."
    )


def library_bytes(model: Model) -> float:
    return _LIBRARIES[model.device.type] + _A_THREAD * torch.get_num_threads()


def network_bytes(model: Model, cover: SlidingWindow, options: Options) -> float:
    """For one batch of windows."""
    ensemble, structure = model.ensemble, _structure(model)
    copies = _FULL_SIZE_ACTIVATIONS + 2 * isinstance(model, CountModel) + EXPANSION * ensemble.config.mobile
    activations: float = copies * ensemble.config.widths[0] + 3 * ensemble.channels
    if structure != Structure():  # a cell holds its nodes, a module its dendrites, and the head its whole output
        activations += 2 * structure.cost * (ensemble.config.widths[0] + ensemble.outputs)
    window = max(cover.batch * math.prod(cover.window), math.prod(model.recipe.widest_window(cover.shape)))
    scores = 0 if model.is_plain(options) else cover.outputs * _COPIES_OF_WHOLE_SCORES
    return 4 * window * (activations * (model.device.type == "cpu") + scores)


def needs_of(model: Model, paths: Sequence[Path], options: Options) -> Needs:
    """For the image as if nothing were cropped. Single-precision values take 4 bytes."""
    if isinstance(model, Committee):
        each = [needs_of(member, paths, replace(options, probabilities=True)) for member in model.models]
        least, sums, _, others = (max(values) for values in zip(*map(astuple, each), strict=True))
        members = sum(needs.other_members + weight_bytes(m) for needs, m in zip(each, model.models, strict=True))
        return Needs(least + 8 * model.labels.outputs * math.prod(read(paths[0]).shape), sums, members, others)
    files, ensemble = [read(path) for path in paths], model.ensemble
    grids = model.recipe.grids(files[0], paths[0])
    shape = grids.orientation.shape
    cover = model.cover(grids.resized(shape, paths[0]), options)
    voxels, resized, has_palette = math.prod(shape), math.prod(cover.shape), _has_palette(files[0])
    moved = [file for file in files if can_resample(file, files[0]) and not same_grid(file, files[0])]
    itemsize = max(4 * bool(moved), *(file.voxels.dtype.itemsize for file in files))
    image = voxels * (3 if has_palette else sum(f.channels for f in files)) * itemsize
    held = image + 2 * voxels + 4 * resized * (model.recipe.channels + ensemble.earlier_classes)
    maps = 4 * voxels * (ensemble.outputs + 3 * options.uncertainty) * (options.probabilities or options.uncertainty)
    held += maps + 4 * voxels * model.labels.overlap
    parts: float = 8 * voxels * model.recipe.labels_parts
    if isinstance(model, InstanceModel):
        held += voxels * ensemble.outputs
        parts = voxels * bytes_a_voxel(model.decoder(options), model.maps) + DECODER_LIBRARIES
    elif ensemble.head:  # all scores are joined, and a density goes back to the image's grid
        parts = 4 * 3 * (resized * ensemble.outputs + 2 * voxels * isinstance(model, CountModel)) + DECODER_LIBRARIES
        held, maps = held + 4 * resized * ensemble.outputs, 4 * voxels * isinstance(model, CountModel)
    maps *= max(math.prod(options.more.on_axes("output_scale", len(shape)) or ()), 1)

    reading = image * (max(map(_copies_in_decoding, files)) + (len(files) > 1)) + 8 * voxels * has_palette
    reading += sum(math.prod(f.voxels.shape) * (5 + f.voxels.dtype.itemsize * _copies_in_decoding(f)) for f in moved)
    one_axis_done = voxels * min(new / old for new, old in zip(cover.shape, shape, strict=True))
    resizing = 4 * voxels + 8 * max(one_axis_done, resized) + (4 * voxels + 20 * resized) * ensemble.earlier_classes
    network = network_bytes(model, cover, options)
    slabs = (
        4
        * math.prod(cover.slab)
        * (SLABS + 3 * (options.confidence or options.uncertainty) + 2 * cover.shape[0] / shape[0] / cover.slab[1])
    )
    mask = 40 if model.labels.in_colour else 4 * model.labels.to_values(np.zeros(1, np.uint8)).itemsize
    mask = 16 + 5 * model.labels.outputs if model.labels.overlap else mask
    writing = image + voxels * (1 + mask) + parts + _COPIES_IN_WRITING * maps

    weights = weight_bytes(model)
    working = max(resizing, parts, slabs + max(network + weights / 4, 1.5 * weights))  # loading copies the weights
    least = max(reading, held + working, writing) + weights
    least += library_bytes(model)
    ahead = max(reading, held + max(resizing, parts)) if model.device.type == "cuda" else reading
    needs = Needs(least, cover.sum_bytes, weights * (cover.members - 1), ahead + writing)
    if model.first_stage is None:
        return needs
    first = needs_of(model.first_stage, paths, Options(tta=options.tta))
    members = first.other_members + needs.other_members + max(weights, weight_bytes(model.first_stage))
    return Needs(
        max(first.least, least), max(first.sums, needs.sums), members, max(first.other_cases, needs.other_cases)
    )


def weight_bytes(model: Model) -> int:
    """Winograd's kernels are twice the size."""
    config = model.ensemble.config
    is_doubled = model.device.type == "cpu" and model.ensemble.precision == "fp32" and len(config.divisor) == 3
    plan = model.recipe.plan if isinstance(model.recipe, PlanPreprocessor) else None
    blocks = 2 * plan.transformer.block_weights if plan and plan.transformer.enabled else 0  # with what enlarges them
    return (
        4 * blocks
        + (8 if is_doubled else 4)
        * int(_structure(model).cost)
        * cost_of(
            config, model.ensemble.channels, model.ensemble.outputs, config.divisor, 1 + isinstance(model, CountModel)
        ).parameters
    )


def _copies_in_decoding(file: Volume) -> float:
    if isinstance(file.header, PictureHeader):
        return 4  # Pillow's own, upright and as bytes
    if header_of(file).encoding not in ("plain", "palette", "white-is-zero"):
        return 1 + 16 / file.voxels.dtype.itemsize  # it is decoded as floats
    is_direct = hasattr(file.header, "get_data_dtype") and file.header.get_data_dtype() == file.voxels.dtype
    marks = 2 / file.voxels.dtype.itemsize * (file.voxels.dtype.kind == "f")  # of which values are finite
    return max(1 + marks, 1 if is_direct else 2.25)


def _has_palette(volume: Volume) -> bool:
    return header_of(volume).palette is not None


def _structure(model: Model) -> Structure:
    return model.recipe.plan.structure if isinstance(model.recipe, PlanPreprocessor) else Structure()
