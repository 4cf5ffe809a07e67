"""Make the mask viewer's pictures of one case: for each plane and slice, the image and three layers to lay over it."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from segwright.metrics.objects import Contingency
from segwright.reports.drawing import data_url, outline, resize_picture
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


class View(NamedTuple):
    """The slices of one plane, of which the viewer opens at `start`."""

    title: str
    size: tuple[int, ...]
    slices: list[int]  # the slices' numbers, from 1
    frames: list[list[str]]
    """For each slice, as data URLs: the image, the true outlines, the predicted outlines and the errors."""
    start: int


def views(image: Volume | None, truth: Volume, predicted: Volume, legend: Legend) -> list[View]:
    """Return a view of each plane of a case, whose image and masks lie on one grid."""
    predicted = match_ids(predicted, truth) if legend.objects else predicted
    return [_view(plane, legend) for plane in planes(image, [truth, predicted], _SIDE[len(truth.shape)], legend.ignore)]


def match_ids(predicted: Volume, truth: Volume) -> Volume:
    """Return the predicted objects renumbered, each with the id of the true one that it matches, if any."""
    table = Contingency.from_masks(np.maximum(truth.array, 0), predicted.array)
    return predicted.holding(table.partners().astype(np.int32)[np.searchsorted(table.predicted_ids, predicted.array)])


def errors(truth: Array, predicted: Array) -> Array:
    """Return 0 where the two masks agree, and otherwise the kind of error as its position in `ERRORS`, from 1."""
    return np.select([truth == predicted, predicted == 0, truth == 0], [0, 1, 2], 3).astype(np.uint8)


def _view(plane: Plane, legend: Legend) -> View:
    """Return a view that opens at the slice with most errors, with as many others as fit its share of the page."""
    truth, predicted = plane.masks
    wrong = [np.count_nonzero((a != b) & (a != legend.ignore)) for a, b in zip(truth, predicted, strict=True)]
    start = int(np.argmax(wrong)) if any(wrong) else plane.fullest
    frames = {index: _frame(plane, index, legend) for index in {start, plane.fullest}}
    count = min(_BYTES_A_PLANE // max(sum(map(len, frame)) for frame in frames.values()), _MOST_SLICES) - len(frames)
    labelled = np.flatnonzero(plane.labelled) if plane.labelled.any() else [0, len(plane.labelled) - 1]
    for index in np.linspace(labelled[0], labelled[-1], max(count, 0)).round().astype(int).tolist():
        frames[index] = frames.get(index) or _frame(plane, index, legend)
    order = sorted(frames, key=plane.numbers.__getitem__)
    return View(
        plane.title, plane.size, [plane.numbers[i] for i in order], [frames[i] for i in order], order.index(start)
    )


def _frame(plane: Plane, index: int, legend: Legend) -> list[str]:
    labels = [mask[index] for mask in plane.masks]
    numbers = [legend.table_rows(label) for label in labels]
    share_colours = legend.objects or any(structure.bit is not None for structure in legend.structures)
    wrong = errors(*(labels if share_colours else numbers))
    wrong[labels[0] == legend.ignore] = 0
    truth, predicted, wrong = (_resize_keeping_specks(each, plane.size) for each in (*numbers, wrong))
    picture = Image.fromarray(plane.picture(index))
    picture = picture.resize((min(picture.width, plane.size[1]), min(picture.height, plane.size[0])))
    is_coarse = picture.width * picture.height < 6400  # JPEG's blocks would show when it is enlarged
    return [
        data_url(picture, "png") if is_coarse else data_url(picture, quality=82),
        _layer(truth * outline(truth, 2), legend.table),
        _layer(outline(predicted).view(np.uint8), _WHITE),
        _layer(wrong, _ERROR_COLOURS),
    ]


def _resize_keeping_specks(numbers: Array, size: tuple[int, ...]) -> Array:
    for axis, length in enumerate(size):
        if length < numbers.shape[axis]:
            numbers = np.maximum.reduceat(numbers, np.arange(length) * numbers.shape[axis] // length, axis)
    return resize_picture(numbers, size)


def _layer(numbers: Array, table: Array) -> str:
    if len(table) > _PALETTE_SIZE:
        return data_url(np.dstack([table[numbers], (numbers > 0) * np.uint8(255)]), "png")
    layer = Image.fromarray(np.ascontiguousarray(numbers, np.uint8))
    layer.putpalette(table.tobytes())
    return data_url(layer, "png", transparency=0)
