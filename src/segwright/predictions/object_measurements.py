"""Measure each object of a mask, and the image's channels within it. Neither has to fit in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from segwright.data.images.raw_channels import RawChannels
from segwright.metrics.shapes import measure_axes, measure_boundary, measure_solidity
from segwright.volumes.base import LazyVoxels
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.header import get_header
from segwright.volumes.frames import count_time_points, list_frames
from segwright.volumes.objects import crop_objects, find_boxes, split_into_blocks
from segwright.volumes.orientation import count_dims
from segwright.volumes.volume import Volume, get_classes

Columns = dict[str, Any]
"""A list or an array for each column, with an entry for each object."""
MIN_SPACING_IN_MM = 0.02
"""Lengths are in micrometres where a voxel is smaller."""
_MAX_SHAPE_VOXELS = 2**22  # in an object's box


def measure_objects(mask: Volume, channels: RawChannels, dims: int) -> Iterator[Columns]:
    """Yield the measurements of objects of `dims` axes, frame by frame. Coordinates are indices of voxels."""
    frames = list_frames(mask, dims) or [Box.of(mask.shape)]
    time_points = count_time_points(mask)
    slices = len(frames) // time_points
    interval = get_header(mask).interval.seconds
    axes = _find_axes(mask, dims)
    names = "zyx"[-dims:] if mask.order == "zyx" else "xyz"[:dims]
    sizes = mask.spacing if mask.unit == "mm" else [scale.mm for scale in get_header(mask).scales]
    spacing = [sizes[axis] for axis in axes] if sizes else []
    for index, frame in enumerate(frames):
        view = partial(_read_within, frame, axes)
        shape = tuple(frame.shape[axis] for axis in axes)
        voxels = LazyVoxels((1, *shape), mask.voxels.dtype, partial(_read_key, partial(view, mask.read), shape))
        part = mask if shape == mask.shape else Volume.from_spacing(voxels)
        columns = _measure_frame(part, partial(view, channels.read), channels.names, names, spacing)
        ids = columns.pop("id")
        place: dict[str, float] = {"frame": index // slices}
        if interval and time_points > 1:
            place["time_s"] = interval * (index // slices)
        if slices > 1:
            place["z"] = index % slices
        classes = get_classes(mask, frame.start[0])
        kinds = {"class": [classes.get(number, "") for number in ids]} if get_classes(mask) else {}
        yield {"id": ids} | kinds | {name: [value] * len(ids) for name, value in place.items()} | columns


def _find_axes(mask: Volume, dims: int) -> list[int]:
    """Return the axes along which an object extends."""
    axes = list(range(len(mask.shape)))
    if dims < len(axes):
        axes.remove(0 if count_dims(mask) == 3 else max(axis for axis in axes if mask.shape[axis] == 1))
    return axes


def _read_within(frame: Box, axes: Sequence[int], read: Callable[[Box], Array], box: Box) -> Array:
    for axis, start, stop in zip(axes, box.start, box.stop, strict=True):
        frame = frame.along(axis, frame.start[axis] + start, frame.start[axis] + stop)
    return read(frame).reshape(-1, *box.shape)


def _read_key(read: Callable[[Box], Array], shape: tuple[int, ...], key: tuple[slice, ...]) -> Array:
    return read(Box.from_key(key[1:], shape))


def _measure_frame(
    mask: Volume, read_channels: Callable[[Box], Array], channels: Sequence[str], axes: str, spacing: Sequence[float]
) -> Columns:
    dims = len(axes)
    is_calibrated = bool(spacing) and all(spacing)
    unit = "px" if not is_calibrated else "mm" if min(spacing) > MIN_SPACING_IN_MM else "um"
    spacing = [size * (1000 if unit == "um" else 1) for size in spacing] if is_calibrated else [1.0] * dims
    boxes = find_boxes(mask)
    starts = np.array([box.start for box in boxes.values()], int).reshape(-1, dims)
    stops = np.array([box.stop for box in boxes.values()], int).reshape(-1, dims)
    totals = _Totals(np.array(list(boxes), np.int64), starts, len(channels))
    for block in split_into_blocks(mask.shape).boxes():
        if ((starts < block.stop) & (stops > block.start)).all(1).any():
            totals.add(mask.read(block)[0], block, read_channels)

    shapes = np.full((len(boxes), 2), np.nan)
    small = {number: box for number, box in boxes.items() if math.prod(box.shape) <= _MAX_SHAPE_VOXELS}
    for number, _, inside in crop_objects(mask, small):
        shapes[np.searchsorted(totals.ids, number)] = measure_boundary(inside, spacing), measure_solidity(inside)

    offsets = totals.offsets / totals.voxels[:, None]
    covariances = totals.products / totals.voxels[:, None, None] - offsets[:, None] * offsets[:, :, None]
    lengths = measure_axes(covariances * np.outer(spacing, spacing))
    order = sorted(range(dims), key=axes.__getitem__, reverse=True)
    columns: Columns = {"id": list(boxes)}
    columns |= {axes[axis]: (starts + offsets)[:, axis].round(2) for axis in order}
    columns |= {f"{axes[axis]}_start": starts[:, axis] for axis in order}
    columns |= {f"{axes[axis]}_stop": stops[:, axis] for axis in order}
    columns["voxels"] = totals.voxels
    if is_calibrated:
        columns[f"size_{unit}{dims}"] = totals.voxels * math.prod(spacing)
    columns[f"perimeter_{unit}" if dims == 2 else f"surface_{unit}2"] = shapes[:, 0]
    kinds = ("major", "minor") if dims == 2 else ("major", "middle", "minor")
    columns |= {f"{kind}_axis_{unit}": values for kind, values in zip(kinds, lengths.T, strict=True)}
    columns["solidity"] = shapes[:, 1]
    columns["touches_edge"] = ((starts == 0) | (stops == mask.shape)).any(1).astype(int)
    for name, sums, lowest, highest in zip(channels, totals.sums, totals.lowest, totals.highest, strict=True):
        columns |= {f"mean_{name}": sums / totals.voxels, f"sum_{name}": sums}
        columns |= {f"min_{name}": lowest, f"max_{name}": highest}
    return columns


class _Totals:
    """What can be added up over the blocks of a mask. Positions count from the corner of each object's box."""

    def __init__(self, ids: Array, starts: Array, channels: int) -> None:
        self.ids = ids
        self._starts = starts
        self.voxels = np.zeros(len(ids), np.int64)
        self.offsets = np.zeros(starts.shape)
        self.products = np.zeros((*starts.shape, starts.shape[1]))
        self.sums = np.zeros((channels, len(ids)))
        self.lowest = np.full(self.sums.shape, np.inf)
        self.highest = np.full(self.sums.shape, -np.inf)

    def add(self, mask: Array, block: Box, read_channels: Callable[[Box], Array]) -> None:
        """Add one block of the mask."""
        positions = np.nonzero(mask)
        rows = np.searchsorted(self.ids, mask[positions])
        add_up = partial(np.bincount, rows, minlength=len(self.ids))
        self.voxels += add_up()
        offsets = [values + block.start[axis] - self._starts[rows, axis] for axis, values in enumerate(positions)]
        for first, second in combinations_with_replacement(range(mask.ndim), 2):
            self.products[:, second, first] += add_up(offsets[first] * offsets[second])
            self.products[:, first, second] = self.products[:, second, first]
        self.offsets += np.transpose([add_up(values) for values in offsets])
        for index, channel in enumerate(read_channels(block)):
            values = channel[positions].astype(np.float64)
            self.sums[index] += add_up(values)
            with np.errstate(invalid="ignore"):  # a NaN makes its object's cells blank
                np.minimum.at(self.lowest[index], rows, values)
                np.maximum.at(self.highest[index], rows, values)
