"""The report's pictures of one case: for each plane and slice, the image and three layers to lay over it."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from segwright.metrics.objects import Contingency
from segwright.reports.drawing import outline, resize_picture
from segwright.reports.palette import ERRORS, Legend, rgb
from segwright.reports.planes import Plane, planes
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_SIDE = {2: 520, 3: 340}
_MOST_SLICES = 21
_PALETTE_SIZE = 256
_BYTES_A_PLANE = 600_000  # three cases of three planes then leave the page far below 10 MB
_WHITE = np.array([[0, 0, 0], [255, 255, 255]], np.uint8)
_ERROR_COLOURS = np.array([(0, 0, 0), *map(rgb, ERRORS.values())], np.uint8)


@dataclass(frozen=True)
class View:
    title: str
    size: tuple[int, ...]
    slices: list[int]
    """Their numbers, from 1."""
    frames: list[list[str]]
    """For each slice, as data URLs: the image, the true outlines, the predicted outlines and the errors."""
    start: int


def views(image: Volume | None, truth: Volume, predicted: Volume, legend: Legend) -> list[View]:
    predicted = paired(predicted, truth) if legend.objects else predicted
    return [_view(plane, legend) for plane in planes(image, [truth, predicted], _SIDE[len(truth.shape)], legend.ignore)]


def paired(predicted: Volume, truth: Volume) -> Volume:
    """Each predicted object with the id of the true one that it stands for, if any."""
    table = Contingency.of(np.maximum(truth.array, 0), predicted.array)
    return predicted.holding(table.partners().astype(np.int32)[np.searchsorted(table.predicted_ids, predicted.array)])


def errors(truth: Array, predicted: Array) -> Array:
    """0 where the two agree, and otherwise the place in `ERRORS`, from 1."""
    return np.select([truth == predicted, predicted == 0, truth == 0], [0, 1, 2], 3).astype(np.uint8)


def _view(plane: Plane, legend: Legend) -> View:
    """It opens at the slice with most errors. As many others as fit its share of the page are spread round that."""
    truth, predicted = plane.masks
    wrong = [np.count_nonzero((a != b) & (a != legend.ignore)) for a, b in zip(truth, predicted, strict=True)]
    start = int(np.argmax(wrong)) if any(wrong) else plane.fullest
    frames = {index: _frame(plane, index, legend) for index in {start, plane.fullest}}
    count = min(_BYTES_A_PLANE // max(sum(map(len, frame)) for frame in frames.values()), _MOST_SLICES) - len(frames)
    held = np.flatnonzero(plane.marked) if plane.marked.any() else [0, len(plane.marked) - 1]
    for index in np.linspace(held[0], held[-1], max(count, 0)).round().astype(int).tolist():
        frames[index] = frames.get(index) or _frame(plane, index, legend)
    order = sorted(frames, key=plane.numbers.__getitem__)
    return View(
        plane.title, plane.size, [plane.numbers[i] for i in order], [frames[i] for i in order], order.index(start)
    )


def _frame(plane: Plane, index: int, legend: Legend) -> list[str]:
    labels = [mask[index] for mask in plane.masks]
    numbers = [legend.numbered(label) for label in labels]
    wrong = errors(
        *(labels if legend.objects or any(structure.bit is not None for structure in legend.structures) else numbers)
    )
    wrong[labels[0] == legend.ignore] = 0
    truth, predicted, wrong = (_unlost(each, plane.size) for each in (*numbers, wrong))
    picture = Image.fromarray(plane.picture(index))
    picture = picture.resize((min(picture.width, plane.size[1]), min(picture.height, plane.size[0])))
    is_coarse = picture.width * picture.height < 6400  # JPEG's blocks would show when it is enlarged
    return [
        data_url(picture, "png", compress_level=3) if is_coarse else data_url(picture, "jpeg", quality=82),
        _layer(truth * outline(truth, 2), legend.table),
        _layer(outline(predicted).view(np.uint8), _WHITE),
        _layer(wrong, _ERROR_COLOURS),
    ]


def _unlost(numbers: Array, size: tuple[int, ...]) -> Array:
    """At that size. Where it shrinks, a pixel takes the highest number that it covers, so that no speck vanishes."""
    for axis, length in enumerate(size):
        if length < numbers.shape[axis]:
            numbers = np.maximum.reduceat(numbers, np.arange(length) * numbers.shape[axis] // length, axis)
    return resize_picture(numbers, size)


def _layer(numbers: Array, table: Array) -> str:
    if len(table) > _PALETTE_SIZE:
        opacity = (numbers > 0) * np.uint8(255)
        return data_url(Image.fromarray(np.dstack([table[numbers], opacity])), "png", compress_level=3)
    layer = Image.fromarray(np.ascontiguousarray(numbers, np.uint8))
    layer.putpalette(table.tobytes())
    return data_url(layer, "png", transparency=0, compress_level=3)


def data_url(picture: Image.Image, kind: str, **options: Any) -> str:
    picture.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
