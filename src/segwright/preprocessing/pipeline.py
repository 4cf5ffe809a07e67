"""Turn an image into a network's input: reorient, crop, normalise and resample."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from segwright.preprocessing.inverse import Grids, InverseTransform
from segwright.preprocessing.nnunet import preprocess_as_nnunet
from segwright.preprocessing.normalisation import MAX_BACKGROUND_STDS, Normalisation, normalise_in_place
from segwright.preprocessing.robust import ImageMeasurements, measure_image
from segwright.preprocessing.tiles import array_reader
from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

CROP_MARGIN = 4
"""The margin in voxels that the `segwright` preprocessing keeps around its crop. `robust` keeps none."""
_SLAB_VOXELS = 2**22
_MIN_SLAB_ROWS = 8


class PreprocessingSettings(Protocol):
    """The settings of a plan that say how images are cropped and normalised."""

    preprocessing: Literal["robust", "segwright", "nnunet"]
    normalisation: tuple[Normalisation, ...]
    crop: bool


def preprocess(
    image: Volume, grids: Grids, plan: PreprocessingSettings, name: object, measured: ImageMeasurements | None = None
) -> tuple[Tensor, InverseTransform]:
    """Return the normalised image on the network's grid, shaped (channels, *space), and the inverse transform.

    `name` is what error messages call the image. `measured` saves the robust preprocessing from measuring it.
    """
    if plan.preprocessing == "nnunet":
        return preprocess_as_nnunet(image, grids, plan.normalisation, name, crop=plan.crop)
    image = grids.orientation.apply(image)

    if plan.preprocessing == "robust":
        measured = measured or measure_image(array_reader(image.array), image.shape, plan.normalisation, crop=plan.crop)
        crop = measured.crop
    else:
        measured = None
        crop = Box.of(image.shape)
        if plan.crop:  # leave out a uniform border, such as that around a skull-stripped brain
            differs = reduce(np.logical_or, (channel != channel.flat[0] for channel in image.array))
            crop = (bounding_box(differs) or crop).grown(CROP_MARGIN).clipped(image.shape)
    cropped = image.read(crop)

    resize = Resize(crop.shape, grids.network_shape(crop.shape, name))
    result = torch.empty(image.channels, *resize.new)
    scaling = []
    for index, normalisation in enumerate(plan.normalisation):  # one channel at a time, to save memory
        if measured:
            normalise = partial(measured.normalise_channel, index=index, normalisation=normalisation)
            result[index] = _normalise_and_resize(cropped, normalise, resize)
            scaling.append((measured.levels[index].shift, measured.levels[index].scale))
        else:
            channel, shift_and_scale = normalise_channel(cropped[index], normalisation, cropped[index].flat[0])
            scaling.append(shift_and_scale)
            result[index] = resize.values(channel[None])[0]
    return result, InverseTransform(grids.orientation, crop, resize, scaling=scaling)


def _normalise_and_resize(image: Array, normalise: Callable[[Array], Tensor], resize: Resize) -> Tensor:
    """Return one channel on the network's grid. A large image whose planes shrink is never held whole as floats."""
    depth, *plane = resize.old
    rows = max(_SLAB_VOXELS // math.prod(plane), _MIN_SLAB_ROWS)
    if depth <= rows or math.prod(plane) <= math.prod(resize.new[1:]):
        return resize.values(normalise(image)[None])[0]
    in_plane = Resize(resize.old[1:], resize.new[1:])
    planes = torch.empty(depth, *in_plane.new)
    for start in range(0, depth, rows):
        halo = min(start, 1)  # a hot pixel is detected from its neighbours
        slab = normalise(image[:, start - halo : start + rows + 1])
        planes[start : start + rows] = in_plane.values(slab[halo : halo + rows])
    return Resize(tuple(planes.shape), resize.new).values(planes[None])[0]


def normalise_channel(
    channel: Array, normalisation: Normalisation, corner: float
) -> tuple[Tensor, tuple[float, float]]:
    """Return a channel as the `segwright` preprocessing normalises it, and the shift and scale that were used.

    `corner` is the image's first voxel, whose value is the background of a masked channel.
    """
    values = torch.from_numpy(np.array(channel, np.float32, order="C"))
    background = torch.tensor(float(corner))
    if normalisation.clip:
        values.clamp_(*normalisation.clip)
        background.clamp_(*normalisation.clip)
    is_background = values == background if normalisation.masked else None
    shift, scale = normalise_in_place(values, normalisation, is_background)
    if is_background is not None:
        fill = ((background - shift) / scale).clamp(-MAX_BACKGROUND_STDS, MAX_BACKGROUND_STDS)
        values.masked_fill_(is_background, fill.item())
    return values, (shift, scale)
