"""Measure one case's image and label for the planner."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from segwright.data.case import Case
from segwright.data.images.loading import is_grey
from segwright.data.labels.smoothing import measure_chords
from segwright.data.labels.values import map_values, unique_values
from segwright.data.reader import CaseReader
from segwright.data.scribbles import IGNORED
from segwright.data.task_labels import LabelFacts, ValueFacts
from segwright.planning.alignment import Alignment, measure_alignment, shrink, subsample
from segwright.planning.distribution.appearance import Appearance, measure_appearance
from segwright.planning.distribution.checks import measure_value_ranges
from segwright.planning.distribution.typical_case import measure_texture
from segwright.planning.filled_scribbles import fill_scribbles
from segwright.planning.training_images import voxel_checksum
from segwright.preprocessing.borders import find_content_box
from segwright.preprocessing.hot_pixels import measure_hot_pixel_fraction
from segwright.preprocessing.levels import find_background, measure_range, read_sample
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.padding import find_padding
from segwright.preprocessing.tiles import array_reader, median_filter, read_corners, sample_tiles
from segwright.volumes.base import Unit
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.ids import compute_moments
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.volume import Volume

_SAMPLED_VOXELS = 20_000
_MIN_LABELLED_SPECK_FRACTION = 0.005  # a dot is labelled with a ball of up to 200 voxels
_MAX_BLANK_RUN = 10
_MIN_BLANK_AREA = 100  # in voxels
_INTENSITY_SAMPLES = 2000
_FOREGROUND_SAMPLES = 400_000


@dataclass(frozen=True)
class Content:
    """The box inside an image's empty borders, and its measurements."""

    box: Box
    lost_label_fraction: float
    """The fraction of the labelled voxels that lie in the borders."""
    labelled_fraction: float
    """The fraction of the content that is labelled."""
    background_fractions: tuple[float, ...]
    """For each channel, the fraction of the content that is uniform background."""
    has_labelled_specks: tuple[bool, ...]
    """For each channel, whether the labels cover voxels that look like hot or dead pixels, or like a scale bar."""
    appearance: Appearance


def _measure_content(image: Array, foreground: Array) -> Content:
    """Return the measurements of a channels-first image. `foreground` has the flat indices of its labelled voxels."""
    read = array_reader(image)
    box = find_content_box(read, Box.of(image.shape[1:]))
    rng = np.random.default_rng(0)
    labelled_sample = foreground if len(foreground) <= _SAMPLED_VOXELS else rng.choice(foreground, _SAMPLED_VOXELS)
    random_sample = rng.integers(image[0].size, size=_SAMPLED_VOXELS // 4)
    positions = np.transpose(np.unravel_index(labelled_sample, image.shape[1:]))
    is_inside = ((box.start <= positions) & (positions < box.stop)).all(axis=1)
    inside = float(is_inside.mean()) if len(positions) else 1.0

    tiles = sample_tiles(read, box, (2, 16, 16)[-len(box.shape) :], limit=64)
    background_fractions = []
    has_labelled_specks = []
    for channel, sample, corners in zip(image, tiles.astype(np.float32), read_corners(read, box), strict=True):
        raw, smooth = median_filter(sample)
        background_fractions.append(float(np.mean(raw == find_background(smooth, corners))))
        usual = measure_range(raw.ravel(), smooth.ravel(), None)
        in_labels = measure_hot_pixel_fraction(channel, labelled_sample, usual)
        by_chance = measure_hot_pixel_fraction(channel, random_sample, usual)
        has_labelled_specks.append(in_labels > max(_MIN_LABELLED_SPECK_FRACTION, 5 * by_chance))
    for padding in find_padding(*read_sample(read, box, len(image)), [Normalisation(despeckle=True)] * len(image)):
        region = padding.find_mask(image)
        overlap = np.count_nonzero(region.ravel()[foreground])
        is_beyond_chance = overlap / max(len(foreground), 1) > max(0.2, 2 * region.mean())
        if is_beyond_chance or overlap > 0.9 * np.count_nonzero(region):
            has_labelled_specks[padding.channels[0]] = True
    return Content(
        box=box,
        lost_label_fraction=1 - inside,
        labelled_fraction=inside * len(foreground) / np.prod(box.shape),
        background_fractions=tuple(background_fractions),
        has_labelled_specks=tuple(has_labelled_specks),
        appearance=measure_appearance(read, box),
    )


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
    """Shape (channels, samples), sampled from the whole image."""
    foreground_intensities: Array
    ranges: Array
    """Shape (channels, 2): the 0.5th and 99.5th percentiles."""
    constant: tuple[int, ...]
    """The indices of the constant channels."""
    alignment: Alignment | None
    has_blank_slices: bool
    """Whether some slices have no label, though the slices on both sides have much of it in the same place."""
    texture: Array
    thumbnail: Array
    checksum: str | None
    """The checksum of the image's voxels, unless they are all equal."""

    @property
    def content_fraction(self) -> float:
        """The fraction of the voxels that cropping keeps."""
        return math.prod(self.content.box.shape) / math.prod(self.shape)


def measure_case(
    case: Case, stored: Volume, label: Any, reader: CaseReader, dims: int, case_count: int = 1, *, align: bool = True
) -> CaseFacts:
    """Return the measurements of a case that `reader` has read.

    Foreground samples are divided among `case_count` cases. `align` also measures label alignment, at twice the cost.
    """
    classes = reader.labels.to_classes(reader.labels.to_mask(label, stored, reader.description))
    orientation = canonical_orientation(stored, dims)
    image = orientation.apply(stored)
    mask = orientation.apply(classes).array[0]
    scribbles = reader.description.scribbles
    if scribbles and (mask == IGNORED).any():
        mask = np.maximum(mask, 0) if scribbles.are_objects else fill_scribbles(image, mask, IGNORED)
    is_complete = reader.labels.is_dense and not scribbles

    values = sorted(unique_values(mask), key=lambda value: (value != 0, value))
    indices = map_values(mask, {value: index for index, value in enumerate(values)})
    non_zero = np.flatnonzero(indices)  # skips the first value, which usually fills most of the image
    ignored = values.index(reader.ignore) if reader.ignore in values else None
    foreground = non_zero if ignored is None else non_zero[indices.ravel()[non_zero] != ignored]
    rim = np.concatenate([indices[..., 0, :], indices[..., -1, :], indices[..., 0], indices[..., -1]], -1)

    def sample_intensities(flat: Array) -> Array:
        return np.array([channel[np.unravel_index(flat, mask.shape)] for channel in image.array], np.float32)

    rng = np.random.default_rng(0)
    intensities = sample_intensities(rng.integers(indices.size, size=_INTENSITY_SAMPLES))
    thumbnail = shrink(subsample(image.array[:1], (8,) * dims, per_cell=8), (8,) * dims)[0]
    foreground_samples = max(_FOREGROUND_SAMPLES // case_count, _INTENSITY_SAMPLES) if len(foreground) else 0
    return CaseFacts(
        case=case,
        values=dict(zip(values, _measure_values(indices), strict=True)),
        rim_share=float((rim != 0).mean()),
        details=reader.labels.measure(label),
        shape=image.shape,
        content=_measure_content(image.array, foreground),
        non_zero_shape=(bounding_box(np.asarray(image.array.any(axis=0))) or Box.of(image.shape)).shape,
        spacing=image.spacing,
        unit=image.unit,
        channels=image.channels,
        is_grey=is_grey(image.array),
        intensities=intensities,
        foreground_intensities=sample_intensities(rng.choice(foreground, foreground_samples)),
        ranges=measure_value_ranges(stored),
        constant=tuple(c for c, x in enumerate(intensities) if x.min() == x.max() and np.ptp(image.array[c]) == 0),
        alignment=measure_alignment(image.array, indices, ignored) if align and is_complete else None,
        has_blank_slices=is_complete and ignored is None and _has_blank_slices(indices),
        texture=measure_texture(image),
        thumbnail=(thumbnail - thumbnail.mean()) / max(thumbnail.std(), 1e-9),
        checksum=voxel_checksum(stored, dims),
    )


def _has_blank_slices(indices: Array) -> bool:
    for axis in range(3) if indices.ndim == 3 else ():
        slices = np.moveaxis(indices, axis, 0)
        labelled = np.flatnonzero(slices.any((1, 2)))
        for first, second in pairwise(labelled):
            if 1 < second - first <= 1 + _MAX_BLANK_RUN:
                before = slices[first] > 0
                after = slices[second] > 0
                if (before & after).sum() > max((before | after).sum() / 4, _MIN_BLANK_AREA):
                    return True
    return False


def _measure_values(indices: Array) -> list[ValueFacts]:
    moments = compute_moments(indices)
    whole = indices.size * np.array([1, *(np.subtract(indices.shape, 1) / 2)])
    moments[0] = whole - moments.sum(0)  # index 0 gets the remainder
    voxels = moments[:, 0].astype(int)
    centres = (moments[:, 1:] + moments[:, :1] / 2) / moments[:, :1] / indices.shape
    return list(map(ValueFacts, voxels.tolist(), measure_chords(indices, voxels), centres))
