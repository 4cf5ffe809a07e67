"""Draw masks over their image: as a grid of previews, and as layers for the report's viewer."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ImageColor import getrgb

from segwright.metrics.objects import Contingency
from segwright.reports.drawing import ERRORS, Legend, data_url, resize_picture, sheet
from segwright.reports.planes import Plane, planes
from segwright.volumes.box import Array, Box
from segwright.volumes.volume import Volume

_SHEET_SIDE = 420
_VIEW_SIDE = {2: 520, 3: 340}
_MAX_SLICES = 21
_PALETTE_SIZE = 256
_MAX_PLANE_BYTES = 600_000  # keeps a page with three cases of three planes far below 10 MB
_WHITE = np.array([[0, 0, 0], [255, 255, 255]], np.uint8)
_OBJECT_OUTLINES = {"truth": (0, 255, 255), "prediction": (255, 255, 0)}  # neither occurs in H&E
_MAX_REDUCTION = 1.25
_ERROR_COLOURS = np.array([(0, 0, 0), *map(getrgb, ERRORS.values())], np.uint8)


class View(NamedTuple):
    """The rendered slices of one plane. The viewer opens at the index `start`."""

    title: str
    size: tuple[int, ...]
    slices: list[int]  # the slices' numbers, from 1
    frames: list[list[str]]  # each slice's image, true outlines, predicted outlines and errors, as data URLs
    start: int


def draw_overlays(image: Volume, masks: Mapping[str, Volume], legend: Legend) -> Array:
    """Return the image and an overlay of each named mask. A volume gets a row per plane, at its most labelled slice.

    A large field of objects gets a second row, with a crop at full size.
    """
    rows = []
    shown = set()
    for plane in planes(image, list(masks.values()), _SHEET_SIDE, legend.ignore):
        picture = plane.enlarge(plane.fullest)
        labels = [resize_picture(legend.table_rows(mask[plane.fullest]), plane.size) for mask in plane.masks]
        rows.append([picture, *(_tint(picture, each, legend.table) for each in labels)])
        shown |= set(np.flatnonzero(np.bincount(np.ravel(labels))).tolist())
    box = find_dense_crop(next(iter(masks.values())), _SHEET_SIDE) if legend.objects else None
    if box:
        (plane,) = planes(image.cropped(box), [mask.cropped(box) for mask in masks.values()], max(box.shape))
        picture = plane.picture(0)
        colours = [np.array(_OBJECT_OUTLINES.get(name, _OBJECT_OUTLINES["prediction"]), np.uint8) for name in masks]
        outlines = [_outline(mask[0])[..., None] for mask in plane.masks]
        rows.append([picture, *(np.where(*pair, picture) for pair in zip(outlines, colours, strict=True))])
    key = {name: colour for row, (name, colour) in enumerate(legend.colours.items(), 1) if row in shown}
    return sheet(rows, ["image", *masks], None if legend.objects else key)


def draw_views(image: Volume | None, truth: Volume, predicted: Volume, legend: Legend) -> list[View]:
    """Return a view of each plane of a case, whose image and masks lie on one grid."""
    predicted = match_ids(predicted, truth) if legend.objects else predicted
    side = _VIEW_SIDE[len(truth.shape)]
    shown = planes(image, [truth, predicted], side, legend.ignore)
    box = find_dense_crop(truth, side) if legend.objects else None
    if box:
        crops = [truth.cropped(box), predicted.cropped(box)]
        shown += planes(image and image.cropped(box), crops, max(box.shape), legend.ignore)
    return [_render_view(plane, legend) for plane in shown]


def find_dense_crop(ids: Volume, side: int) -> Box | None:
    """Return the square of a 2D mask with most outlines, if the whole mask is too large to show at full size."""
    if len(ids.shape) != 2 or max(ids.shape) <= _MAX_REDUCTION * side:
        return None
    outlines = _outline(ids.array[0])
    shape = tuple(min(length, side) for length in ids.shape)
    starts = [np.linspace(0, length - size, 2 * length // size) for length, size in zip(ids.shape, shape, strict=True)]
    boxes = (Box.of(shape, (int(y), int(x))) for y, x in product(*starts))
    return max(boxes, key=lambda box: np.count_nonzero(outlines[box.slices]))


def match_ids(predicted: Volume, truth: Volume) -> Volume:
    """Return the predicted objects renumbered, so that each has the id of the true object that it matches, if any."""
    table = Contingency(np.maximum(truth.array, 0), predicted.array)
    return predicted.holding(table.partners().astype(np.int32)[np.searchsorted(table.predicted_ids, predicted.array)])


def errors(truth: Array, predicted: Array) -> Array:
    """Return 0 where the two masks agree, and otherwise the kind of error as its position in `ERRORS`, from 1."""
    return np.select([truth == predicted, predicted == 0, truth == 0], [0, 1, 2], 3).astype(np.uint8)


def _tint(picture: Array, labels: Array, table: Array) -> Array:
    """Return the picture with each label tinted and outlined in its colour from `table`. Label 0 is left as it is."""
    opacity = np.where(_outline(labels), 1, 0.3 * (labels > 0))[..., None]
    return (picture * (1 - opacity) + table[labels] * opacity).astype(np.uint8)


def _outline(labels: Array, width: int = 1) -> Array:
    """Return the pixels of each non-zero label that lie within `width` of a different label."""
    is_edge = np.zeros(labels.shape, bool)
    for lines, edges in ((labels, is_edge), (labels.T, is_edge.T)):
        for step in range(1, width + 1):
            differs = lines[step:] != lines[:-step]
            edges[step:] |= differs
            edges[:-step] |= differs
    return is_edge & (labels > 0)


def _render_view(plane: Plane, legend: Legend) -> View:
    """Return a view that opens at the slice with most errors, with as many slices as fit the byte limit."""
    truth, predicted = plane.masks
    error_counts = [np.count_nonzero((a != b) & (a != legend.ignore)) for a, b in zip(truth, predicted, strict=True)]
    start = int(np.argmax(error_counts)) if any(error_counts) else plane.fullest
    frames = {index: _render_frame(plane, index, legend) for index in {start, plane.fullest}}
    count = min(_MAX_PLANE_BYTES // max(sum(map(len, frame)) for frame in frames.values()), _MAX_SLICES) - len(frames)
    labelled = np.flatnonzero(plane.labelled) if plane.labelled.any() else [0, len(plane.labelled) - 1]
    for index in np.linspace(labelled[0], labelled[-1], max(count, 0)).round().astype(int).tolist():
        frames[index] = frames.get(index) or _render_frame(plane, index, legend)
    order = sorted(frames, key=plane.numbers.__getitem__)
    numbers = [plane.numbers[index] for index in order]
    return View(plane.title, plane.size, numbers, [frames[index] for index in order], order.index(start))


def _render_frame(plane: Plane, index: int, legend: Legend) -> list[str]:
    labels = [mask[index] for mask in plane.masks]
    table_rows = [legend.table_rows(label) for label in labels]
    colours_repeat = legend.objects or any(structure.bit is not None for structure in legend.structures)
    error_map = errors(*(labels if colours_repeat else table_rows))
    error_map[labels[0] == legend.ignore] = 0
    truth, predicted, error_map = (_resize_by_maximum(each, plane.size) for each in (*table_rows, error_map))
    picture = Image.fromarray(plane.picture(index))
    picture = picture.resize((min(picture.width, plane.size[1]), min(picture.height, plane.size[0])))
    is_coarse = picture.width * picture.height < 6400  # JPEG's blocks would show when it is enlarged
    true_colours = legend.table
    predicted_colours = _WHITE
    if legend.objects:
        true_colours[1:] = _OBJECT_OUTLINES["truth"]
        predicted_colours = np.array([(0, 0, 0), _OBJECT_OUTLINES["prediction"]], np.uint8)
    is_reduced = legend.objects and labels[0].size > truth.size
    return [
        data_url(picture, "png") if is_coarse else data_url(picture, quality=82),
        _encode_layer(truth * _outline(truth, 1 if is_reduced else 2), true_colours),
        _encode_layer(_outline(predicted).view(np.uint8), predicted_colours),
        _encode_layer(error_map, _ERROR_COLOURS),
    ]


def _resize_by_maximum(labels: Array, size: tuple[int, ...]) -> Array:
    for axis, length in enumerate(size):
        if length < labels.shape[axis]:
            labels = np.maximum.reduceat(labels, np.arange(length) * labels.shape[axis] // length, axis)
    return resize_picture(labels, size)


def _encode_layer(labels: Array, table: Array) -> str:
    if len(table) > _PALETTE_SIZE:
        return data_url(np.dstack([table[labels], (labels > 0) * np.uint8(255)]), "png")
    layer = Image.fromarray(np.ascontiguousarray(labels, np.uint8))
    layer.putpalette(table.tobytes())
    return data_url(layer, "png", transparency=0)
