"""The first pass over the data: read the cases, check them and measure each for the planner."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from segwright.data.case import Case
from segwright.data.images.loading import is_grey
from segwright.data.labels.smoothing import measure_chords
from segwright.data.labels.values import map_values, unique_values
from segwright.data.reader import CaseReader
from segwright.data.task_labels import LabelFacts, ValueFacts
from segwright.errors import Faults
from segwright.planning.alignment import Alignment, measure_alignment, shrink, subsample
from segwright.planning.distribution.appearance import Appearance, measure_appearance
from segwright.planning.distribution.checks import measure_value_ranges
from segwright.planning.distribution.typical_case import measure_texture
from segwright.planning.training_images import voxel_checksum
from segwright.preprocessing.borders import find_content_box, find_padding
from segwright.preprocessing.levels import find_background, measure_hot_pixel_share, measure_range, read_sample
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.tiles import array_reader, median_filter, read_corners, sample_tiles
from segwright.volumes.base import Unit
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.ids import compute_moments
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.volume import Volume

_SAMPLED_VOXELS = 20_000
_SPECKS_IN_LABELS = 0.005  # a dot is labelled with a ball of up to 200 voxels
_INTENSITY_SAMPLES = 2000
_FOREGROUND_SAMPLES = 400_000
_SECONDS_WORTH_A_THREAD = 0.02

Item = TypeVar("Item")
Result = TypeVar("Result")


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


def _measure_content(image: Array, foreground: Array) -> Content:
    """Return the measurements of a channels-first image. `foreground` has the flat indices of its labelled voxels."""
    read = array_reader(image)
    box = find_content_box(read, Box.of(image.shape[1:]))
    rng = np.random.default_rng(0)
    labelled_sample = foreground if len(foreground) <= _SAMPLED_VOXELS else rng.choice(foreground, _SAMPLED_VOXELS)
    anywhere = rng.integers(image[0].size, size=_SAMPLED_VOXELS // 4)
    positions = np.transpose(np.unravel_index(labelled_sample, image.shape[1:]))
    is_inside = ((box.start <= positions) & (positions < box.stop)).all(axis=1)
    inside = float(is_inside.mean()) if len(positions) else 1.0

    tiles = sample_tiles(read, box, (2, 16, 16)[-len(box.shape) :], limit=64)
    blank_shares = []
    has_labelled_specks = []
    for channel, sample, corners in zip(image, tiles.astype(np.float32), read_corners(read, box), strict=True):
        raw, smooth = median_filter(sample)
        blank_shares.append(float(np.mean(raw == find_background(smooth, corners))))
        usual = measure_range(raw.ravel(), smooth.ravel(), None)
        in_labels = measure_hot_pixel_share(channel, labelled_sample, usual)
        by_chance = measure_hot_pixel_share(channel, anywhere, usual)
        has_labelled_specks.append(in_labels > max(_SPECKS_IN_LABELS, 5 * by_chance))
    for padding in find_padding(*read_sample(read, box, len(image)), [Normalisation(despeckle=True)] * len(image)):
        region = padding.find_mask(image)
        shared = np.count_nonzero(region.ravel()[foreground])
        is_beyond_chance = shared / max(len(foreground), 1) > max(0.2, 2 * region.mean())
        if is_beyond_chance or shared > 0.9 * np.count_nonzero(region):
            has_labelled_specks[padding.channels[0]] = True
    return Content(
        box=box,
        lost_labels=1 - inside,
        labelled=inside * len(foreground) / np.prod(box.shape),
        blank_shares=tuple(blank_shares),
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

    @property
    def content_share(self) -> float:
        """The share of the voxels that cropping keeps."""
        return math.prod(self.content.box.shape) / math.prod(self.shape)


def measure_case(
    case: Case, stored: Volume, label: Any, reader: CaseReader, dims: int, case_count: int = 1, *, align: bool = True
) -> CaseFacts:
    """Return the measurements of a case that `reader` has read. All `case_count` cases share the foreground samples.

    With `align`, it also measures how well the label lies on the image, which costs as much as the rest.
    """
    classes = reader.labels.to_classes(reader.labels.to_mask(label, stored, reader.description))
    orientation = canonical_orientation(stored, dims)
    image = orientation.apply(stored)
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
        alignment=measure_alignment(image.array, indices, ignored) if align and reader.labels.is_dense else None,
        texture=measure_texture(image),
        thumbnail=(thumbnail - thumbnail.mean()) / max(thumbnail.std(), 1e-9),
        checksum=voxel_checksum(stored, dims),
    )


def _measure_values(indices: Array) -> list[ValueFacts]:
    moments = compute_moments(indices)
    whole = indices.size * np.array([1, *(np.subtract(indices.shape, 1) / 2)])
    moments[0] = whole - moments.sum(0)  # index 0 has all that the others leave
    voxels = moments[:, 0].astype(int)
    centres = (moments[:, 1:] + moments[:, :1] / 2) / moments[:, :1] / indices.shape
    return list(map(ValueFacts, voxels.tolist(), measure_chords(indices, voxels), centres))


@dataclass(frozen=True)
class Survey:
    """What the first pass found."""

    facts: list[CaseFacts]
    """The measurements of the cases whose images were read."""
    unread: dict[Case, set[int]]
    """The label values of each other case."""
    channels: int
    seconds_per_case: float


def survey_cases(
    cases: Sequence[Case],
    reader: CaseReader,
    dims: int,
    faults: Faults,
    *,
    seconds: float = math.inf,
    training: Collection[Case] = (),
) -> Survey:
    """Read every label, and measure the cases in order for about that many seconds. What is wrong goes to `faults`.

    Whatever the time, the measured cases include a few of each class, from among the `training` cases where possible.
    """
    began = time.monotonic()
    always_aligned = set(cases[:32])
    measured: dict[Case, CaseFacts | None] = {}

    def measure(case: Case) -> None:
        align = case in always_aligned or time.monotonic() - began < 0.1 * seconds
        measured[case] = None
        with faults.collect():
            image, label = reader.read(case, keep=True)
            measured[case] = measure_case(case, image, label, reader, dims, len(cases), align=align)

    def measure_if_in_time(index: int) -> None:
        spent = time.monotonic() - began
        # A sample is as good as most of the cases, so more time is spent only if all can be measured.
        if index < 4 or spent < 0.4 * seconds or spent * len(cases) / index < seconds:
            measure(cases[index])

    def read_values(case: Case) -> set[int]:
        with faults.collect():
            return reader.label_values(case)
        return set()

    list(map_in_threads(measure_if_in_time, range(len(cases))))
    seconds_per_case = (time.monotonic() - began) / max(len(measured), 1)
    rest = [case for case in cases if case not in measured]
    unread = dict(zip(rest, map_in_threads(read_values, rest), strict=True))
    list(map_in_threads(measure, _cover_rare_classes(filter(None, measured.values()), unread, set(training))))

    facts, channels = _keep_usual_channels(list(filter(None, map(measured.get, cases))), faults)
    unread = {case: values for case, values in unread.items() if case not in measured}
    return Survey(facts, unread, channels, seconds_per_case)


def _cover_rare_classes(measured: Iterable[CaseFacts], unread: dict[Case, set[int]], training: set[Case]) -> list[Case]:
    """Return the unread cases that give each label value a few measured training cases, and one validation case."""
    counts = Counter((value, facts.case in training) for facts in measured for value in facts.values)
    needed = []
    for case, values in unread.items():
        trains = case in training
        if any(counts[value, trains] < (3 if trains else 1) for value in values):
            needed.append(case)
            counts.update((value, trains) for value in values)
    return needed


def _keep_usual_channels(cases: list[CaseFacts], faults: Faults) -> tuple[list[CaseFacts], int]:
    """Return the cases that have the commonest number of channels, and that number. Each other case is a fault."""
    if all(facts.channels == 1 or facts.is_grey for facts in cases):
        return cases, 1
    count = Counter(facts.channels for facts in cases).most_common(1)[0][0]
    usual = {facts.case: facts for facts in cases if facts.channels == count or (count == 1 and facts.is_grey)}
    faults += [
        f"{facts.case.images[0]}: its case has {facts.channels} channel(s), but {next(iter(usual)).name} has {count}. "
        "Give every case the same channels."
        for facts in cases
        if facts.case not in usual
    ]
    return list(usual.values()), count


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `work` of each item, in threads once they prove slow. Quick ones mostly hold the GIL, and lose by it."""
    began = time.monotonic()
    for done, item in enumerate(items, 1):
        yield work(item)
        if done > 1 and time.monotonic() - began > _SECONDS_WORTH_A_THREAD * (done + 10):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
                yield from pool.map(work, items[done:])
            return
