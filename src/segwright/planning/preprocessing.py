"""From an input to what the network sees, and back to the input's own grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segwright.errors import InputError, by
from segwright.planning.plan import DataProfile, Normalisation, Plan
from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.orientation import Orientation, canonical, extent_dims
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

MAX_VOXELS = 2**31
_CROP_MARGIN = 4
_FARTHEST_BLANK = 4
_SLAB_VALUES = 2**24


@dataclass(frozen=True)
class Frame:
    """How one input's grid becomes the network's: reorient, crop, resize."""

    orientation: Orientation
    crop: Box
    resize: Resize

    def classes(self, classes: Volume) -> Array:
        """Class indices on the input's grid, brought to the network's."""
        return self.resize.classes(self.orientation.apply(classes).read(self.crop)[0])

    def restore(self, scores: Tensor, decide: Callable[[Tensor], Tensor]) -> Array:
        """Class indices on the input's grid, from channels-first scores on the network's.

        The scores are interpolated on every axis and decided slab by slab, never all held at the input's resolution.
        """
        back, whole = Resize(self.resize.new, self.resize.old), Box.of(self.crop.shape)
        classes = np.zeros(self.orientation.shape, np.uint8)
        rows = max(_SLAB_VALUES // (len(scores) * math.prod(whole.shape[1:])), 1)
        for start in range(0, whole.shape[0], rows):
            slab = whole.along(0, start, min(start + rows, whole.shape[0]))
            decided = decide(back.piece(scores[:, *back.source(slab).slices], slab))
            classes[self.crop.slices][slab.slices] = decided.cpu().numpy()
        return self.orientation.undo(classes[None])[0]


def preprocess(image: Volume, plan: Plan, data: DataProfile, name: object) -> tuple[Tensor, Frame]:
    """The normalised image on the network's grid, channels first, and the way back."""
    if not extent_dims(image) <= data.dims <= len(image.shape):
        raise InputError(
            f"{name}: has shape {by(image.shape)}, but the model is {data.dims}D. Give {data.dims}D images."
        )
    orientation = canonical(image, data.dims)
    image = orientation.apply(image)
    crop = content_box(image) if plan.crop else Box.of(image.shape)
    spacing = image.spacing if image.unit == data.unit == "mm" else data.assumed_spacing
    shape = tuple(max(round(n * a / b), 1) for n, a, b in zip(crop.shape, spacing, plan.target_spacing, strict=True))
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{name}: would have {by(shape)} voxels at the model's voxel size, {by(plan.target_spacing)}, which is "
            f"past the limit of {MAX_VOXELS:,}. Check the voxel size in its header, {by(spacing)}, or cut it in parts."
        )
    resize = Resize(crop.shape, shape)
    channels = zip(image.read(crop), plan.normalisation, strict=True)
    values = torch.cat([resize.values(_normalised(channel, how)[None]) for channel, how in channels])
    return values, Frame(orientation, crop, resize)


def content_box(image: Volume) -> Box:
    """The box that leaves out a flat border, like that round a skull-stripped brain."""
    array = image.array
    corner = array[:, *[slice(1)] * len(image.shape)]
    box = bounding_box((array != corner).any(0))
    return box.grown(_CROP_MARGIN).clipped(image.shape) if box else Box.of(image.shape)


def _normalised(channel: Array, how: Normalisation) -> Tensor:
    values = torch.from_numpy(np.array(channel, np.float32, order="C"))
    if how.clip:
        values.clamp_(*how.clip)
    inside = values != values.flatten()[0] if how.masked else None
    sample = values[inside] if inside is not None and inside.any() else values
    mean = sample.mean().item() if how.mean is None else how.mean
    spread = how.std or (sample - mean).square_().mean().sqrt().item()
    values.sub_(mean).div_(spread or 1)
    if inside is not None:  # round an even object, the blank would lie hundreds of its spreads away
        values.masked_fill_(~inside, values.flatten()[0].clamp(-_FARTHEST_BLANK, _FARTHEST_BLANK).item())
    return values
