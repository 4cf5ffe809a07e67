"""What the planner measures in one case."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import interpolate

from segwright.data.case import Case
from segwright.data.images import is_grey
from segwright.data.marks import Marks
from segwright.data.masks import looked_up, unique_values
from segwright.data.smoothing import chords
from segwright.data.task_names import TaskName
from segwright.planning.alignment import Alignment, alignment
from segwright.planning.content import Content, measure_content
from segwright.planning.likeness import value_ranges
from segwright.planning.texture import texture_of
from segwright.preprocessing.nnunet import non_zero
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.ids import between_objects, sizes
from segwright.volumes.orientation import canonical
from segwright.volumes.volume import Unit, Volume

_INTENSITY_SAMPLES = 2000
_FOREGROUND_SAMPLES = 400_000
_THUMBNAIL = 8


@dataclass(frozen=True)
class ValueFacts:
    """One label value in one case."""

    voxels: int
    chords: Array
    """The mean length of its runs along each axis, in voxels: how thick it is."""
    centre: Array
    """Its centroid along each axis, from 0 to 1."""


@dataclass(frozen=True)
class ObjectFacts:
    sizes: Array
    """Of each object, in voxels."""
    filled: float
    """Their share of the voxels that count."""


@dataclass(frozen=True)
class CaseFacts:
    """Axes are in the networks' order."""

    case: Case
    shape: Shape
    content: Content
    non_zero_shape: Shape
    spacing: tuple[float, ...]
    unit: Unit
    channels: int
    is_grey: bool
    values: dict[int, ValueFacts]
    intensities: Array
    """Shape (channels, samples), from all over the image."""
    foreground_intensities: Array
    ranges: Array
    """Shape (channels, 2): where nearly all values lie."""
    constant: tuple[int, ...]
    """The channels that hold one value."""
    alignment: Alignment | None
    texture: Array
    objects: ObjectFacts | None = None
    task: TaskName = "semantic"
    marks: Marks | None = None
    thumbnail: Array | None = None
    checksum: str | None = None
    """Of the image's voxels, unless they are all alike."""


def thumbnail(image: Volume, dims: int) -> Array:
    array = canonical(image, dims).apply(image).array[:1]
    steps = (max(length // (8 * _THUMBNAIL), 1) for length in array.shape[1:])  # so that a large image costs little
    values = torch.from_numpy(array[:, *(slice(step // 2, None, step) for step in steps)].astype(np.float32))
    small = interpolate(values[None], (_THUMBNAIL,) * dims, mode="area")[0, 0].numpy()
    return (small - small.mean()) / max(small.std(), 1e-9)


def measure_objects(
    case: Case, image: Volume, label: Volume, dims: int, among: int = 1, *, aligns: bool = True
) -> CaseFacts:
    """As one class, without the voxels where two objects meet. So its outlines and its thickness are theirs."""
    ids = label.array[0]
    voxels = sizes(np.maximum(ids, 0))[1:]
    classes = np.sign(ids).astype(np.int8) * ~between_objects(ids)
    objects = ObjectFacts(voxels[voxels > 0], voxels.sum() / max(np.count_nonzero(ids >= 0), 1))
    if objects.sizes.size and not (classes > 0).any():  # objects of one voxel
        classes.flat[np.argmax(ids)] = 1
    return replace(measure(case, image, label.holding(classes[None]), dims, among, -1, aligns=aligns), objects=objects)


def measure(
    case: Case,
    image: Volume,
    label: Volume,
    dims: int,
    among: int = 1,
    ignore: int | None = None,
    *,
    aligns: bool = True,
) -> CaseFacts:
    """`among` is the number of cases, which share the samples of the foreground.

    If it `aligns`, it also measures how well the label lies on the image, which costs as much as the rest.
    """
    samples = max(_FOREGROUND_SAMPLES // among, _INTENSITY_SAMPLES)
    orientation = canonical(image, dims)
    ranges, image, mask = value_ranges(image), orientation.apply(image), orientation.apply(label).array[0]
    values = sorted(unique_values(mask), key=lambda value: (value != 0, value))
    indices = looked_up(mask, {value: index for index, value in enumerate(values)})
    marked = np.flatnonzero(indices)  # all but the first value, which is usually most of the image
    owners = indices.ravel()[marked]
    voxels = np.bincount(owners, minlength=len(values))
    voxels[0] = indices.size - len(marked)
    ignored = values.index(ignore) if ignore in values else None
    drawn = slice(None) if ignored is None else owners != ignored
    foreground = marked[drawn]

    centres = []
    for axis, length in enumerate(mask.shape):
        position = marked // math.prod(mask.shape[axis + 1 :]) % length
        sums = np.bincount(owners, position + 0.5, len(values))
        sums[0] = indices.size * length / 2 - sums.sum()
        centres.append(sums / voxels / length)
    thickness = chords(indices, voxels)

    rng = np.random.default_rng(0)

    def intensities(flat: Array) -> Array:
        return np.array([channel[np.unravel_index(flat, mask.shape)] for channel in image.array], np.float32)

    everywhere = intensities(rng.integers(indices.size, size=_INTENSITY_SAMPLES))
    return CaseFacts(
        case=case,
        texture=texture_of(image),
        shape=image.shape,
        content=measure_content(image.array, foreground),
        non_zero_shape=(bounding_box(non_zero(image.array)) or Box.of(image.shape)).shape,
        spacing=image.spacing,
        unit=image.unit,
        channels=image.channels,
        is_grey=is_grey(image.array),
        values={
            value: ValueFacts(int(count), chord, centre)
            for value, count, chord, centre in zip(values, voxels, thickness, np.array(centres).T, strict=True)
        },
        intensities=everywhere,
        foreground_intensities=intensities(rng.choice(foreground, samples if len(foreground) else 0)),
        ranges=ranges,
        constant=tuple(c for c, x in enumerate(everywhere) if x.min() == x.max() and np.ptp(image.array[c]) == 0),
        alignment=alignment(image.array, indices, ignored) if aligns else None,
    )
