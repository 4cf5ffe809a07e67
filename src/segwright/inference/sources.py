"""Where the predictor gets its windows from: a tensor, or files that are read by box. Either may be padded."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import InverseTransform
from segwright.volumes.box import Array, Box, Shape

Source = Callable[[Box], Tensor]
"""Any box of a preprocessed image, channels first. What lies outside is 0, as in training."""

PadMode = Literal["reflect", "symmetric", "constant"]


def of_tensor(image: Tensor) -> Source:
    return _framed(lambda box: image[:, *box.slices], tuple(image.shape[1:]))


def padded(source: Source, shape: Shape, pads: Sequence[tuple[int, int]], mode: PadMode) -> Source:
    """The image with so many voxels before and after it on each axis."""
    if mode == "constant":
        return lambda box: source(box.moved(tuple(-before for before, _ in pads)))
    places = [np.pad(np.arange(length), pad, mode) for length, pad in zip(shape, pads, strict=True)]

    def inside(box: Box) -> Tensor:
        wanted = [indices[span] for indices, span in zip(places, box.slices, strict=True)]
        around = Box(tuple(int(i.min()) for i in wanted), tuple(int(i.max()) + 1 for i in wanted))
        values = source(around)
        for dim, (indices, first) in enumerate(zip(wanted, around.start, strict=True), 1):
            values = values.index_select(dim, torch.from_numpy(indices - first).to(values.device))
        return values

    return _framed(inside, tuple(map(len, places)))


def of_files(files: ImageFiles, frame: InverseTransform, normalise: Callable[[Array], Tensor], around: Box) -> Source:
    """For windows within `around`, in order. Only a few of their layers are held, and as they are stored.

    `normalise` gets one voxel more on each side than a window needs, since a hot pixel is known by its neighbours.
    """
    resize, crop = frame.resize, frame.crop
    whole = resize.source(around.clipped(resize.new)).moved(crop.start).grown(1) & crop
    held: dict[Box, Array] = {}

    def inside(box: Box) -> Tensor:
        needed = resize.source(box).moved(crop.start)
        wider = needed.grown(1) & crop
        if not any(layer & wider == wider for layer in held):
            held.clear()
            layer = Box(tuple(map(min, whole.start, wider.start)), tuple(map(max, whole.stop, wider.stop)))
            layer = layer.along(0, wider.start[0], min(wider.stop[0] + needed.shape[0], layer.stop[0]))
            held[layer] = files.read(layer)
        ((layer, values),) = held.items()
        normalised = normalise(values[:, *wider.within(layer).slices])
        return resize.piece(normalised[:, *needed.within(wider).slices], box)

    return _framed(inside, resize.new)


def _framed(inside: Source, shape: Shape) -> Source:
    def source(box: Box) -> Tensor:
        values = inside(part := box.clipped(shape))
        window = values.new_zeros(len(values), *box.shape)
        window[:, *part.within(box).slices] = values
        return window

    return source
