"""nnU-Net's preprocessing, for imported nnU-Net models and the presets: crop the zeros, normalise, resample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segwright.preprocessing.inverse import Grids, InverseTransform
from segwright.preprocessing.normalisation import Normalisation, normalise_in_place
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.resampling import Filter, Resize
from segwright.volumes.volume import Volume


@dataclass(frozen=True)
class Resampler:
    """One of nnU-Net's resampling functions: a filter `within` slices, and a filter `across` thick slices."""

    within: Filter
    across: Filter = "nearest"
    separate: bool | None = None
    """Whether the thick axis is resampled separately. By default, only if the old or new spacing is anisotropic."""
    anisotropy: float = 3

    def find_thick_axis(self, old: Sequence[float], new: Sequence[float]) -> int | None:
        """Return the axis that is resampled separately between two voxel sizes, if there is one."""
        if self.separate is None:
            spacing = next((each for each in (old, new) if max(each) / min(each) > self.anisotropy), None)
        else:
            spacing = old if self.separate else None
        if spacing is None or len(spacing) < 3 or spacing.count(max(spacing)) > 1:
            return None
        return int(np.argmax(spacing))

    def choose_filters(self, old: Sequence[float], new: Sequence[float]) -> tuple[Filter, ...]:
        """Return the filter for each axis, from the voxel size `old` to `new`."""
        thick_axis = self.find_thick_axis(old, new)
        return tuple(self.across if axis == thick_axis else self.within for axis in range(len(old)))


@dataclass(frozen=True)
class Resamplers:
    """The three resampling functions of an nnU-Net configuration."""

    images: Resampler = Resampler("cubic")
    labels: Resampler = Resampler("linear")
    scores: Resampler = Resampler("linear")


def preprocess_as_nnunet(
    image: Volume,
    grids: Grids,
    normalisations: Sequence[Normalisation],
    name: object,
    *,
    crop: bool = True,
    resamplers: Resamplers = Resamplers(),
    earlier: Volume | None = None,
) -> tuple[Tensor, InverseTransform]:
    """Return the image as nnU-Net preprocesses it, shaped (channels, *space), and the inverse transform.

    `earlier` is the mask from a cascade's first stage. It is appended as a channel of class indices.
    """
    array = grids.orientation.apply(image).array
    inside = np.asarray(array.any(axis=0))
    box = (crop and bounding_box(inside)) or Box.of(inside.shape)
    inside = inside[box.slices]
    is_masked = any(normalisation.masked for normalisation in normalisations)
    if is_masked or earlier is not None:
        inside = _fill_holes(inside)

    shape = grids.network_shape(box.shape, name)
    resize_labels = Resize(box.shape, shape, resamplers.labels.choose_filters(grids.spacing, grids.target))
    result = torch.empty(len(array) + (earlier is not None), *shape)
    if earlier is not None:  # the outside is resampled as a separate class, then merged with the background
        classes = grids.orientation.apply(earlier).read(box)[0]
        inside = inside | (classes > 0)
        result[-1] = torch.from_numpy(np.maximum(resize_labels.classes(classes + inside), 1) - 1)
    outside = torch.from_numpy(np.ascontiguousarray(~inside)) if is_masked else None
    del inside

    scaling = []
    for index, normalisation in enumerate(normalisations):
        channel = torch.from_numpy(np.array(array[index][box.slices], np.float32, order="C"))
        if normalisation.clip:
            channel.clamp_(*normalisation.clip)
        is_background = outside if normalisation.masked else None
        scaling.append(normalise_in_place(channel, normalisation, is_background))
        if is_background is not None:
            channel.masked_fill_(is_background, 0)
        result[index] = _resample(channel[None], shape, resamplers.images, grids)[0]
    score_filters = resamplers.scores.choose_filters(grids.target, grids.spacing)
    return result, InverseTransform(grids.orientation, box, resize_labels, score_filters, scaling)


def _fill_holes(mask: Array) -> Array:
    if mask.ndim == 2 or mask.all():  # nnU-Net treats a 2D image as a one-slice volume, which has no holes
        return mask
    from scipy.ndimage import label  # a single pass; binary_fill_holes needs a pass per voxel of depth

    components = label(np.pad(~mask, 1, constant_values=True))[0]
    return components[1:-1, 1:-1, 1:-1] != components[0, 0, 0]


def _resample(values: Tensor, new: Shape, resampler: Resampler, grids: Grids) -> Tensor:
    old = tuple(values.shape[1:])
    if old == new:
        return values
    thick = resampler.find_thick_axis(grids.spacing, grids.target)
    filters = resampler.choose_filters(grids.spacing, grids.target)
    if thick is not None and new[thick] < old[thick]:  # drop slices before they are enlarged
        thinned = (*old[:thick], new[thick], *old[thick + 1 :])
        values = Resize(old, thinned, filters).values(values)
        old = thinned
    in_plane = tuple(old[axis] if axis == thick else new[axis] for axis in range(len(old)))
    resized = Resize(old, in_plane, filters).values(values)
    # A spline overshoots, so the result is clipped to the input's range: of the whole volume, or of each slice.
    axes = [axis + 1 for axis in range(len(old)) if axis != thick]
    resized.clamp_(values.amin(axes, keepdim=True), values.amax(axes, keepdim=True))
    return Resize(in_plane, new, filters).values(resized)
