"""Cut a case into slices for display, upright and in physical proportions, and locate points and boxes on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segwright.data.annotations import Annotations
from segwright.preprocessing.inverse import InverseTransform
from segwright.reports.drawing import display_size, resize_smoothly, sheet, to_rgb
from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.orientation import canonical_orientation, count_dims
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

_MARGIN_FRACTION = 0.2  # the crop's margin, relative to the labelled region's longest side
_MIN_MARGIN_VOXELS = 12
_MIN_SLICES = 4
_SAMPLE_SIZE = 30000
_CT_AIR = -900
_MIN_CT_WINDOW = 400
_DARK_GREY = np.uint8(30)
_POINT_REACH = 2  # a point is also shown this many slices away


@dataclass(frozen=True)
class Plane:
    """The slices across one axis. The image is (channels, slices, height, width), and masks have no channel axis."""

    title: str
    image: Array
    masks: Sequence[Array]
    window: Array  # the values that are shown as black and white
    size: tuple[int, ...]  # the display height and width, in pixels
    labelled: Array  # for each slice, the number of voxels that any mask labels
    numbers: Sequence[int]  # each slice's position in the file, from 1

    def picture(self, index: int) -> Array:
        """Return one slice of the image as a picture."""
        return to_rgb(self.image[:, index], self.window)

    def enlarge(self, index: int) -> Array:
        """Return one slice of the image as a picture at display size."""
        return resize_smoothly(self.picture(index), self.size)

    @property
    def fullest(self) -> int:
        """The index of the slice with most labelled voxels, or of the middle slice if nothing is labelled."""
        return int(self.labelled.argmax()) if self.labelled.any() else len(self.labelled) // 2


def planes(image: Volume | None, masks: Sequence[Volume], side: int, ignore: int | None = None) -> list[Plane]:
    """Return the planes of an image and its masks, which lie on one grid. A volume is cropped round the labels.

    Anatomy is shown as radiologists see it: the patient's right, or front, on the left. A missing image is dark grey.
    """
    orientation = canonical_orientation(masks[0], count_dims(masks[0]))
    spacing = np.array([masks[0].spacing[axis] for axis in orientation.order])
    labels = [orientation.apply(mask).array[0] for mask in masks]
    labelled = np.logical_or.reduce([(label != 0) & (label != ignore) for label in labels])
    is_volume = labelled.ndim == 3
    box = _find_crop(labelled, spacing)
    values = np.broadcast_to(_DARK_GREY, (3, *box.shape)) if image is None else orientation.apply(image).read(box)
    window = _find_window(values, labelled[box.slices])
    extent = spacing * box.shape
    direction = slice(None, None, -1 if masks[0].placed else 1)

    def slice_along(array: Array, axis: int) -> Array:
        array = np.moveaxis(array, axis - 3, -3) if is_volume else array[..., None, :, :]
        return array[..., direction, direction]

    def numbers(axis: int) -> range:
        return range(1, orientation.shape[axis] + 1)[:: -1 if orientation.order[axis] in orientation.flipped else 1]

    titles = ("Axial", "Coronal", "Sagittal") if masks[0].placed else ("Across z", "Across y", "Across x")
    axes = [axis for axis in range(3) if is_volume and min(np.delete(box.shape, axis)) >= _MIN_SLICES]
    return [
        Plane(
            titles[axis] if is_volume else "",
            slice_along(values, axis),
            [slice_along(label[box.slices], axis) for label in labels],
            window,
            display_size(np.delete(extent, axis) if is_volume else extent, side, extent.max()),
            np.count_nonzero(slice_along(labelled[box.slices], axis), (1, 2)),
            numbers(axis)[box.slices[axis]] if is_volume else [1],
        )
        for axis in axes or [0]
    ]


def _find_crop(labelled: Array, spacing: Array) -> Box:
    box = bounding_box(labelled) if labelled.ndim == 3 else None
    if not box:
        return Box.of(labelled.shape)
    margin = max(_MARGIN_FRACTION * (spacing * box.shape).max(), _MIN_MARGIN_VOXELS * spacing.min()) / spacing
    start, stop = np.round([box.start - margin, box.stop + margin]).astype(int).tolist()
    return Box(tuple(start), tuple(stop)).clipped(labelled.shape)


def _find_window(values: Array, labelled: Array) -> Array:
    """Return the values shown as black and white: 0 and 255 for RGB, and for CT a window round the labelled voxels."""
    if values.dtype == np.uint8 and len(values) == 3:
        return np.array([[0, 255]])
    stride = (slice(None, None, max(round((labelled.size / _SAMPLE_SIZE) ** (1 / labelled.ndim)), 1)),) * labelled.ndim
    sample = values[: 3 if len(values) == 3 else 1, *stride]
    low, high = np.percentile(sample, [0.2, 99.8])
    inside = sample[:, labelled[stride]]
    if low < _CT_AIR and high > 0 and inside.size:
        first, last = np.percentile(inside, [5, 95])
        half = max(last - first, _MIN_CT_WINDOW) * 0.6
        return (first + last) / 2 + np.array([[-half, half]])
    return np.array([[low, high] if low < high else [values.min(), values.max()]])


def whole_plane(image: Volume, side: int = 520) -> Plane:
    """Return the slices of the whole image across its first upright axis."""
    return planes(image, [image.holding(np.ones((1, *image.shape), np.uint8))], side)[0]


def draw_titled(image: Volume, title: str) -> Array:
    """Return a small picture of the image's middle slice under a title."""
    plane = whole_plane(image, side=256)
    return sheet([[plane.enlarge(len(plane.labelled) // 2)]], [title])


def place_annotations(annotations: Annotations, image: Volume, plane: Plane) -> Array:
    """Return the corners of points or boxes as (slice, row, column) of the plane, with the shape (objects, 2, 3)."""
    if not annotations:
        return np.zeros((0, 2, 3))
    orientation = canonical_orientation(image, count_dims(image))
    shape = orientation.shape
    transform = InverseTransform(orientation, Box.of(shape), Resize(shape, (*shape[:-2], *plane.size)))
    corners = transform.to_network(annotations.align_to(image, check=False).corners)
    if image.placed:
        corners[..., -2:] = plane.size - corners[:, ::-1, -2:]
    return corners if len(shape) == 3 else np.insert(corners, 0, [0, 1], axis=2)


def choose_slice(plane: Plane, corners: Sequence[Array], amounts: Array | None = None) -> int:
    """Return the index of the slice with most objects, or else with the largest `amounts`, or else of the middle."""
    slices = np.arange(len(plane.labelled))
    objects = np.count_nonzero(is_in_slice(np.concatenate(corners), slices[:, None]), 1)
    for each in (objects, amounts):
        if each is not None and each.any():
            return int(each.argmax())
    return len(slices) // 2


def is_in_slice(corners: Array, index: Array | int) -> Array:
    """Return whether each box crosses the slice, or each point lies near it."""
    reach = _POINT_REACH * (corners[:, 0, 0] == corners[:, 1, 0])
    return (corners[:, 0, 0] - reach <= index + 0.5) & (index + 0.5 <= corners[:, 1, 0] + reach)
