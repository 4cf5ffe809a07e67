"""From an input to what the network sees: reorient, crop, normalise, resize."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from segwright.planning.plan import DataProfile, Plan
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import Grids, InverseTransform, require_dims
from segwright.preprocessing.nnunet import preprocess_as_nnunet
from segwright.preprocessing.normalisation import FARTHEST_BLANK, Normalisation, normalise
from segwright.preprocessing.robust import Measured, measure_image
from segwright.preprocessing.statistics import sampled
from segwright.preprocessing.tiles import array_reader
from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.orientation import canonical
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

CROP_MARGIN = 4
"""Of the `segwright` preprocessing. The robust one keeps none."""


def grids_of(image: Volume, plan: Plan, data: DataProfile, name: object) -> Grids:
    image = data.reading.with_spacing(image, name)
    require_dims(image, data.dims, name)
    orientation = canonical(image, data.dims)
    stated = tuple(image.spacing[axis] for axis in orientation.order)
    spacing = stated if image.unit == data.unit == "mm" else data.assumed_spacing
    if plan.task == "classify":  # each image becomes one patch
        return Grids(orientation, spacing, tuple(np.multiply(spacing, orientation.shape) / plan.patch))
    return Grids(orientation, spacing, plan.target_spacing)


def preprocess(image: Volume, plan: Plan, data: DataProfile, name: object) -> tuple[Tensor, InverseTransform]:
    """The normalised image on the network's grid, channels first, and the way back."""
    grids = grids_of(image, plan, data, name)
    if plan.preprocessing == "nnunet":
        return preprocess_as_nnunet(image, grids, plan.normalisation, name, crop=plan.crop)
    image = grids.orientation.apply(image)
    if plan.preprocessing == "robust":
        measured = measure_image(array_reader(image.array), image.shape, plan.normalisation, crop=plan.crop)
        return _robustly(image, grids, measured, plan, name)
    crop = _differing_box(image) if plan.crop else Box.of(image.shape)
    resize = Resize(crop.shape, grids.resized(crop.shape, name))
    result, scaling = torch.empty(image.channels, *resize.new), []
    for target, channel, how in zip(result, image.read(crop), plan.normalisation, strict=True):
        values, scaled = normalised(channel, how, channel.flat[0])
        scaling.append(scaled)
        target.copy_(resize.values(values[None])[0])
    return result, InverseTransform(grids.orientation, crop, resize, scaling=scaling)


class ChunkPreprocessor:
    """As `preprocess`, for boxes of large volumes. Each is normalised as its whole volume would be.

    It measures each volume once, so it is for one command, during which the files stay as they are.
    """

    def __init__(self, plan: Plan, data: DataProfile) -> None:
        self._plan = plan
        self._data = data
        self._sampled = cache(lambda paths: sampled(self._files(paths), plan.normalisation))
        self._measured = cache(self._measure)

    def preprocess(self, chunk: Volume, paths: tuple[Path, ...]) -> tuple[Tensor, InverseTransform]:
        """`paths` are the files of the chunk's volume."""
        if self._plan.preprocessing != "robust":
            fixed = self._plan.model_copy(update={"normalisation": self._sampled(paths)})
            return preprocess(chunk, fixed, self._data, paths[0])
        grids = grids_of(chunk, self._plan, self._data, paths[0])
        whole = Box.of(grids.orientation.shape)
        measured = self._measured(paths).model_copy(update={"content": (whole.start, whole.stop)})
        return _robustly(grids.orientation.apply(chunk), grids, measured, self._plan, paths[0])

    def _measure(self, paths: tuple[Path, ...]) -> Measured:
        files = self._files(paths)
        return measure_image(files.part_reader(), files.shape, self._plan.normalisation, crop=self._plan.crop)

    def _files(self, paths: tuple[Path, ...]) -> ImageFiles:
        return ImageFiles(paths, len(self._data.channels), self._data.reading)


def _robustly(
    image: Volume, grids: Grids, measured: Measured, plan: Plan, name: object
) -> tuple[Tensor, InverseTransform]:
    """`image` is in the network's orientation."""
    crop = measured.crop
    resize = Resize(crop.shape, plan.patch if plan.task == "classify" else grids.resized(crop.shape, name))
    result = torch.empty(image.channels, *resize.new)
    values = image.read(crop)
    for index, how in enumerate(plan.normalisation):
        result[index] = resize.values(measured.normalised_channel(values, index, how)[None])[0]
    scaling = [(levels.shift, levels.scale) for levels in measured.levels]
    return result, InverseTransform(grids.orientation, crop, resize, scaling=scaling)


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


def _differing_box(image: Volume) -> Box:
    """The box that leaves out a flat border, like that round a skull-stripped brain."""
    differs = np.zeros(image.shape, bool)
    for channel in image.array:
        differs |= channel != channel.flat[0]
    box = bounding_box(differs)
    return box.grown(CROP_MARGIN).clipped(image.shape) if box else Box.of(image.shape)
