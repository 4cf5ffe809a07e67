"""Measure one case for the planner."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from segwright.data.case import Case
from segwright.data.images.loading import is_grey
from segwright.data.labels.smoothing import measure_chords
from segwright.data.labels.values import map_values, unique_values
from segwright.data.reader import CaseReader
from segwright.data.task_labels import LabelFacts, ValueFacts
from segwright.planning.alignment import Alignment, measure_alignment
from segwright.planning.distribution.appearance import Appearance, measure_appearance
from segwright.planning.distribution.checks import measure_value_ranges
from segwright.planning.distribution.typical_case import measure_texture
from segwright.planning.training_images import voxel_checksum
from segwright.preprocessing.borders import find_content_box
from segwright.preprocessing.hot_pixels import measure_hot_pixel_share
from segwright.preprocessing.levels import find_background, measure_range, read_sample
from segwright.preprocessing.nnunet import find_non_zero
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.padding import find_padding, read_corners
from segwright.preprocessing.tiles import array_reader, median_filter, sample_tiles
from segwright.volumes.base import Unit
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.volume import Volume

_TILES = 64
_SAMPLED_VOXELS = 20_000
_SPECKS_IN_LABELS = 0.005  # a dot is labelled with a ball of up to 200 voxels
_TIMES_CHANCE = 5
_INTENSITY_SAMPLES = 2000
_FOREGROUND_SAMPLES = 400_000
_THUMBNAIL_SIDE = 8


@dataclass(frozen=True)
class Content:
    """The box inside an image's empty borders, and its measurements."""

    box: Box
    lost_labels: float
    """The share of the labelled voxels that lie in the borders."""
    labelled: float
    """The share of the content that is labelled."""
    blank_shares: tuple[float, ...]
    """For each channel, the share of the content that is a flat ground."""
    has_labelled_specks: tuple[bool, ...]
    """For each channel, whether the labels mark what would pass for hot or dead pixels, or for a scale bar."""
    appearance: Appearance

    @property
    def shape(self) -> Shape:
        return self.box.shape


def _measure_content(image: Array, foreground: Array) -> Content:
    """Return the measurements of a channels-first image. `foreground` has the flat indices of its labelled voxels."""
    read = array_reader(image)
    box = find_content_box(read, Box.of(image.shape[1:]))
    rng = np.random.default_rng(0)
    labelled_sample = foreground if len(foreground) <= _SAMPLED_VOXELS else rng.choice(foreground, _SAMPLED_VOXELS)
    anywhere = rng.integers(image[0].size, size=_SAMPLED_VOXELS // 4)
    positions = np.transpose(np.unravel_index(labelled_sample, image.shape[1:]))
    inside = (
        float(np.mean(((box.start <= positions) & (positions < box.stop)).all(axis=1))) if len(labelled_sample) else 1.0
    )

    tiles = sample_tiles(read, box, (2, 16, 16)[-len(box.shape) :], _TILES)
    blank_shares = []
    has_labelled_specks = []
    for channel, sample, corners in zip(image, tiles.astype(np.float32), read_corners(read, box), strict=True):
        raw, smooth = median_filter(sample)
        blank_shares.append(float(np.mean(raw == find_background(smooth, corners))))
        usual = measure_range(raw.ravel(), smooth.ravel(), None)
        in_labels = measure_hot_pixel_share(channel, labelled_sample, usual)
        has_labelled_specks.append(
            in_labels > _SPECKS_IN_LABELS
            and in_labels > _TIMES_CHANCE * measure_hot_pixel_share(channel, anywhere, usual)
        )
    for padding in find_padding(*read_sample(read, box, len(image)), [Normalisation(despeckle=True)] * len(image)):
        if len(foreground) and _is_labelled(padding.find_mask(image), foreground):
            has_labelled_specks[padding.channels[0]] = True
    return Content(
        box=box,
        lost_labels=1 - inside,
        labelled=inside * len(foreground) / np.prod(box.shape),
        blank_shares=tuple(blank_shares),
        has_labelled_specks=tuple(has_labelled_specks),
        appearance=measure_appearance(read, box),
    )


def _is_labelled(region: Array, foreground: Array) -> bool:
    """Return whether the labels hold nearly all of the region, or it holds more of them than by chance."""
    shared = np.count_nonzero(region.ravel()[foreground])
    return bool(shared > 0.9 * np.count_nonzero(region) or shared / len(foreground) > max(0.2, 2 * region.mean()))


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
    orientation = canonical_orientation(stored_image, dims)
    image = orientation.apply(stored_image)
    mask = orientation.apply(classes).array[0]

    values = sorted(unique_values(mask), key=lambda value: (value != 0, value))
    indices = map_values(mask, {value: index for index, value in enumerate(values)})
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
        content=_measure_content(image.array, foreground),
        non_zero_shape=(bounding_box(find_non_zero(image.array)) or Box.of(image.shape)).shape,
        spacing=image.spacing,
        unit=image.unit,
        channels=image.channels,
        is_grey=is_grey(image.array),
        intensities=intensities,
        foreground_intensities=sample_intensities(rng.choice(foreground, foreground_samples)),
        ranges=measure_value_ranges(stored_image),
        constant=tuple(c for c, x in enumerate(intensities) if x.min() == x.max() and np.ptp(image.array[c]) == 0),
        alignment=measure_alignment(image.array, indices, ignored) if align and reader.labels.is_dense else None,
        texture=measure_texture(image),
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
    return list(map(ValueFacts, voxels.tolist(), measure_chords(indices, voxels), np.transpose(centres)))


def _make_thumbnail(channel: Array) -> Array:
    steps = [max(length // (8 * _THUMBNAIL_SIDE), 1) for length in channel.shape[1:]]  # so a large image costs little
    values = torch.from_numpy(channel[:, *(slice(step // 2, None, step) for step in steps)].astype(np.float32))
    small = interpolate(values[None], (_THUMBNAIL_SIDE,) * len(steps), mode="area")[0, 0].numpy()
    return (small - small.mean()) / max(small.std(), 1e-9)
