"""Measure one case for the planner."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from segwright.data.case import Case
from segwright.data.images import is_grey
from segwright.data.masks import looked_up, unique_values
from segwright.data.reader import CaseReader
from segwright.data.smoothing import chords
from segwright.data.task_labels import LabelFacts, ValueFacts
from segwright.planning.alignment import Alignment, measure_alignment
from segwright.planning.content import Content, measure_content
from segwright.planning.likeness import value_ranges
from segwright.planning.provenance import voxel_checksum
from segwright.planning.texture import texture_of
from segwright.preprocessing.nnunet import non_zero
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.orientation import canonical
from segwright.volumes.volume import Unit, Volume

_INTENSITY_SAMPLES = 2000
_FOREGROUND_SAMPLES = 400_000
_THUMBNAIL_SIDE = 8


@dataclass(frozen=True)
class CaseFacts(LabelFacts):
    """The measurements of one case's label and image. Axes are in the networks' order."""

    shape: Shape
    content: Content
    non_zero_shape: Shape
    spacing: tuple[float, ...]
    unit: Unit
    channels: int
    is_grey: bool
    intensities: Array
    """Shape (channels, samples), from all over the image."""
    foreground_intensities: Array
    ranges: Array
    """Shape (channels, 2): where nearly all values lie."""
    constant: tuple[int, ...]
    """The channels that hold one value."""
    alignment: Alignment | None
    texture: Array
    thumbnail: Array
    checksum: str | None
    """The checksum of the image's voxels, unless they are all equal."""


def measure_case(
    case: Case,
    stored_image: Volume,
    label: Any,
    reader: CaseReader,
    dims: int,
    case_count: int = 1,
    *,
    align: bool = True,
) -> CaseFacts:
    """Return the measurements of a case that `reader` has read. All `case_count` cases share the foreground samples.

    With `align`, it also measures how well the label lies on the image, which costs as much as the rest.
    """
    classes = reader.labels.to_classes(reader.labels.to_mask(label, stored_image, reader.description))
    orientation = canonical(stored_image, dims)
    image = orientation.apply(stored_image)
    mask = orientation.apply(classes).array[0]

    values = sorted(unique_values(mask), key=lambda value: (value != 0, value))
    indices = looked_up(mask, {value: index for index, value in enumerate(values)})
    marked = np.flatnonzero(indices)  # all but the first value, which is usually most of the image
    ignored = values.index(reader.ignore) if reader.ignore in values else None
    foreground = marked if ignored is None else marked[indices.ravel()[marked] != ignored]
    rim = np.concatenate([indices[..., 0, :], indices[..., -1, :], indices[..., 0], indices[..., -1]], -1)

    def sample_intensities(flat: Array) -> Array:
        return np.array([channel[np.unravel_index(flat, mask.shape)] for channel in image.array], np.float32)

    rng = np.random.default_rng(0)
    intensities = sample_intensities(rng.integers(indices.size, size=_INTENSITY_SAMPLES))
    foreground_samples = max(_FOREGROUND_SAMPLES // case_count, _INTENSITY_SAMPLES) if len(foreground) else 0
    return CaseFacts(
        case=case,
        values=dict(zip(values, _measure_values(indices, marked, len(values)), strict=True)),
        rim_share=float((rim != 0).mean()),
        details=reader.labels.measure(label),
        shape=image.shape,
        content=measure_content(image.array, foreground),
        non_zero_shape=(bounding_box(non_zero(image.array)) or Box.of(image.shape)).shape,
        spacing=image.spacing,
        unit=image.unit,
        channels=image.channels,
        is_grey=is_grey(image.array),
        intensities=intensities,
        foreground_intensities=sample_intensities(rng.choice(foreground, foreground_samples)),
        ranges=value_ranges(stored_image),
        constant=tuple(c for c, x in enumerate(intensities) if x.min() == x.max() and np.ptp(image.array[c]) == 0),
        alignment=measure_alignment(image.array, indices, ignored) if align and reader.labels.is_dense else None,
        texture=texture_of(image),
        thumbnail=_make_thumbnail(image.array[:1]),
        checksum=voxel_checksum(stored_image, dims),
    )


def _measure_values(indices: Array, marked: Array, count: int) -> list[ValueFacts]:
    """Return the measurements of each index. `marked` has the flat positions of all but index 0."""
    owners = indices.ravel()[marked]
    voxels = np.bincount(owners, minlength=count)
    voxels[0] = indices.size - len(marked)
    centres = []
    for axis, length in enumerate(indices.shape):
        position = marked // math.prod(indices.shape[axis + 1 :]) % length
        sums = np.bincount(owners, position + 0.5, count)
        sums[0] = indices.size * length / 2 - sums.sum()
        centres.append(sums / voxels / length)
    return list(map(ValueFacts, voxels.tolist(), chords(indices, voxels), np.transpose(centres)))


def _make_thumbnail(channel: Array) -> Array:
    steps = [max(length // (8 * _THUMBNAIL_SIDE), 1) for length in channel.shape[1:]]  # so a large image costs little
    values = torch.from_numpy(channel[:, *(slice(step // 2, None, step) for step in steps)].astype(np.float32))
    small = interpolate(values[None], (_THUMBNAIL_SIDE,) * len(steps), mode="area")[0, 0].numpy()
    return (small - small.mean()) / max(small.std(), 1e-9)


def measure(case: Case, image: Volume, label: Volume, dims: int) -> CaseFacts:  # TEMPORARY
    from segwright.data.case import Dataset
    from segwright.data.description import Description

    reader = CaseReader("semantic", Dataset(case.label, {}, Description(), {}), threshold=None, trust_grid=False)
    return measure_case(case, image, label, reader, dims)
