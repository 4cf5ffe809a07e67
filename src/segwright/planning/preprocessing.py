"""From an input to what the network sees: reorient, crop, normalise, resize."""

import numpy as np
import torch
from torch import Tensor

from segwright.planning.frame import Frame, Grids, require_dims
from segwright.planning.nnunet_preprocessing import preprocess_as_nnunet
from segwright.planning.normalisation import Normalisation, normalise
from segwright.planning.plan import DataProfile, Plan
from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.orientation import canonical
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

CROP_MARGIN = 4
FARTHEST_BLANK = 4


def grids_of(image: Volume, plan: Plan, data: DataProfile, name: object) -> Grids:
    require_dims(image, data.dims, name)
    orientation = canonical(image, data.dims)
    stated = tuple(image.spacing[axis] for axis in orientation.order)
    spacing = stated if image.unit == data.unit == "mm" else data.assumed_spacing
    if plan.task == "classify":  # each image becomes one patch
        return Grids(orientation, spacing, tuple(np.multiply(spacing, orientation.shape) / plan.patch))
    return Grids(orientation, spacing, plan.target_spacing)


def preprocess(image: Volume, plan: Plan, data: DataProfile, name: object) -> tuple[Tensor, Frame]:
    """The normalised image on the network's grid, channels first, and the way back."""
    grids = grids_of(image, plan, data, name)
    if plan.preprocessing == "nnunet":
        return preprocess_as_nnunet(image, grids, plan.normalisation, name, crop=plan.crop)
    image = grids.orientation.apply(image)
    crop = content_box(image) if plan.crop else Box.of(image.shape)
    resize = Resize(crop.shape, grids.resized(crop.shape, name))
    result, scaling = torch.empty(image.channels, *resize.new), []
    for target, channel, how in zip(result, image.read(crop), plan.normalisation, strict=True):
        values, scaled = normalised(channel, how, channel.flat[0])
        scaling.append(scaled)
        target.copy_(resize.values(values[None])[0])
    return result, Frame(grids.orientation, crop, resize, scaling=scaling)


def normalised(channel: Array, how: Normalisation, corner: float) -> tuple[Tensor, tuple[float, float]]:
    """`corner` is the image's first value, which a masked channel takes for its blank. Also gives shift and scale."""
    values, empty = torch.from_numpy(np.array(channel, np.float32, order="C")), torch.tensor(float(corner))
    if how.clip:
        values.clamp_(*how.clip)
        empty.clamp_(*how.clip)
    blank = values == empty if how.masked else None
    shift, scale = normalise(values, how, blank)
    if blank is not None:  # round an even object, the blank would lie hundreds of its spreads away
        values.masked_fill_(blank, ((empty - shift) / scale).clamp(-FARTHEST_BLANK, FARTHEST_BLANK).item())
    return values, (shift, scale)


def content_box(image: Volume) -> Box:
    """The box that leaves out a flat border, like that round a skull-stripped brain."""
    differs = np.zeros(image.shape, bool)
    for channel in image.array:
        differs |= channel != channel.flat[0]
    box = bounding_box(differs)
    return box.grown(CROP_MARGIN).clipped(image.shape) if box else Box.of(image.shape)
