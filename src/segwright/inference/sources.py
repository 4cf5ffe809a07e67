"""Sources of windows for the sliding window: a tensor, or files that are read box by box. Either may be padded."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import InverseTransform
from segwright.volumes.box import Array, Box, Shape

Source = Callable[[Box], Tensor]
"""Returns any box of a preprocessed image, channels first. What lies outside the image is 0, as in training."""

PadMode = Literal["reflect", "symmetric", "constant"]


def tensor_source(image: Tensor) -> Source:
    """Return the source of an image in memory."""
    return _surround_with_zeros(lambda box: image[:, *box.slices], tuple(image.shape[1:]))


def pad_source(source: Source, shape: Shape, pads: Sequence[tuple[int, int]], mode: PadMode) -> Source:
    """Return a padded source. `pads` has the number of voxels to add before and after each axis."""
    if mode == "constant":
        return lambda box: source(box.moved(tuple(-before for before, _ in pads)))
    axes = [np.pad(np.arange(length), pad, mode) for length, pad in zip(shape, pads, strict=True)]

    def read(box: Box) -> Tensor:
        padded_indices = [indices[span] for indices, span in zip(axes, box.slices, strict=True)]
        bounds = Box(tuple(int(i.min()) for i in padded_indices), tuple(int(i.max()) + 1 for i in padded_indices))
        values = source(bounds)
        for dim, (indices, first) in enumerate(zip(padded_indices, bounds.start, strict=True), 1):
            values = values.index_select(dim, torch.from_numpy(indices - first).to(values.device))
        return values

    return _surround_with_zeros(read, tuple(map(len, axes)))


def file_source(
    files: ImageFiles, inverse: InverseTransform, normalise: Callable[[Array], Tensor], region: Box
) -> Source:
    """Return a source for windows that lie in the region and are read in order. It caches only a few layers at a time.

    `normalise` gets one voxel more on each side than a window needs, since a hot pixel is detected from its neighbours.
    """
    resize = inverse.resize
    crop = inverse.crop
    whole = resize.source(region.clipped(resize.new)).moved(crop.start).grown(1) & crop
    cached: dict[Box, Array] = {}

    def read(box: Box) -> Tensor:
        needed = resize.source(box).moved(crop.start)
        wider = needed.grown(1) & crop
        if not any(layer & wider == wider for layer in cached):
            cached.clear()
            layer = Box(tuple(map(min, whole.start, wider.start)), tuple(map(max, whole.stop, wider.stop)))
            layer = layer.along(0, wider.start[0], min(wider.stop[0] + needed.shape[0], layer.stop[0]))
            cached[layer] = files.read(layer)
        ((layer, values),) = cached.items()
        normalised = normalise(values[:, *wider.within(layer).slices])
        return resize.piece(normalised[:, *needed.within(wider).slices], box)

    return _surround_with_zeros(read, resize.new)


def _surround_with_zeros(read: Source, shape: Shape) -> Source:
    def source(box: Box) -> Tensor:
        inside = box.clipped(shape)
        values = read(inside)
        window = values.new_zeros(len(values), *box.shape)
        window[:, *inside.within(box).slices] = values
        return window

    return source
