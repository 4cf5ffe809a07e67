"""nnU-Net's preprocessing, for its own models and for its presets: crop the zeros, normalise, resample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segwright.preprocessing.inverse import Grids, InverseTransform
from segwright.preprocessing.normalisation import Normalisation, normalise
from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.filters import Filter
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

_ANISOTROPY = 3


@dataclass(frozen=True)
class Resampler:
    within: Filter
    across: Filter = "nearest"
    """For the axis across thick slices."""
    separate: bool | None = None
    """Whether that axis is treated apart. By default it is if the voxels are far from cubes, before or after."""
    anisotropy: float = _ANISOTROPY

    def thick_axis(self, old: Sequence[float], new: Sequence[float]) -> int | None:
        if self.separate is None:
            spacing = next((each for each in (old, new) if max(each) / min(each) > self.anisotropy), None)
        else:
            spacing = old if self.separate else None
        if spacing is None or len(spacing) < 3 or list(spacing).count(max(spacing)) > 1:
            return None
        return int(np.argmax(spacing))

    def filters(self, old: Sequence[float], new: Sequence[float]) -> tuple[Filter, ...]:
        return tuple(self.across if axis == self.thick_axis(old, new) else self.within for axis in range(len(old)))


@dataclass(frozen=True)
class Resamplers:
    images: Resampler = Resampler("cubic")
    labels: Resampler = Resampler("linear")
    scores: Resampler = Resampler("linear")


def preprocess_as_nnunet(
    image: Volume,
    grids: Grids,
    normalisation: Sequence[Normalisation],
    name: object,
    *,
    crop: bool = True,
    resamplers: Resamplers = Resamplers(),
    earlier: Volume | None = None,
) -> tuple[Tensor, InverseTransform]:
    """`earlier` holds the classes from a cascade's first stage. They become a last channel, still as indices."""
    array = grids.orientation.apply(image).array
    inside = non_zero(array)
    box = (crop and bounding_box(inside)) or Box.of(inside.shape)
    old, new, spacings = box.shape, grids.resized(box.shape, name), (grids.spacing, grids.target)
    labels = Resize(old, new, resamplers.labels.filters(*spacings))
    scaling = []
    result, inside = torch.empty(len(array) + (earlier is not None), *new), inside[box.slices]
    if earlier is not None or any(how.masked for how in normalisation):
        inside = _without_holes(inside)
    if earlier is not None:  # the outside competes as a class of its own, and then counts as background
        classes = grids.orientation.apply(earlier).read(box)[0]
        inside = inside | (classes > 0)
        result[-1] = torch.from_numpy(np.maximum(labels.classes(classes + inside), 1) - 1)
    blank = torch.from_numpy(np.ascontiguousarray(~inside)) if any(how.masked for how in normalisation) else None
    del inside
    for target, channel, how in zip(result, array[:, *box.slices], normalisation, strict=False):
        values = torch.from_numpy(np.array(channel, np.float32, order="C"))
        scaling.append(normalise(values.clamp_(*how.clip) if how.clip else values, how, blank if how.masked else None))
        if how.masked and blank is not None:
            values.masked_fill_(blank, 0)
        target.copy_(_resampled(values[None], new, resamplers.images, grids)[0])
    return result, InverseTransform(
        grids.orientation, box, labels, resamplers.scores.filters(*reversed(spacings)), scaling
    )


def non_zero(array: Array) -> Array:
    """Where any channel of a channels-first array is not 0."""
    found = array[0] != 0
    for channel in array[1:]:
        found |= channel != 0
    return found


def _without_holes(mask: Array) -> Array:
    """A picture counts as a volume of one slice, so nothing in it is enclosed."""
    if mask.ndim == 2 or mask.all():
        return mask
    from scipy.ndimage import label  # one pass, where binary_fill_holes takes one for each voxel of depth

    parts = label(np.pad(~mask, 1, constant_values=True))[0]
    return parts[1:-1, 1:-1, 1:-1] != parts[0, 0, 0]


def _resampled(values: Tensor, new: Sequence[int], how: Resampler, grids: Grids) -> Tensor:
    """A spline overshoots, so the result is clipped to the range of what it came from: the volume, or each slice."""
    old, thick = tuple(values.shape[1:]), how.thick_axis(grids.spacing, grids.target)
    if old == tuple(new):
        return values
    filters, within = how.filters(grids.spacing, grids.target), [a + 1 for a in range(len(old)) if a != thick]
    if thick is not None and new[thick] < old[thick]:  # drop slices before they are enlarged
        fewer = (*old[:thick], new[thick], *old[thick + 1 :])
        old, values = fewer, Resize(old, fewer, filters).values(values)
    slices = tuple(old[axis] if axis == thick else new[axis] for axis in range(len(old)))
    low, high = values.amin(within, keepdim=True), values.amax(within, keepdim=True)
    return Resize(slices, tuple(new), filters).values(Resize(old, slices, filters).values(values).clamp_(low, high))
