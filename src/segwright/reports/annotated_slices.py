"""Choose one slice of an image for a picture, and place points and boxes on it."""

from collections.abc import Sequence

import numpy as np

from segwright.data.annotations import Annotations
from segwright.preprocessing.inverse import InverseTransform
from segwright.reports.drawing import resize_smoothly, sheet
from segwright.reports.planes import Plane, planes
from segwright.volumes.box import Array, Box
from segwright.volumes.orientation import canonical_orientation, count_dims
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

_SIDE = 520
_SMALL_SIDE = 256
_NEAR_SLICES = 2  # within which a point is drawn


def whole_plane(image: Volume, side: int = _SIDE) -> Plane:
    """Return the slices of the whole image across its first upright axis."""
    return planes(image, [image.holding(np.ones((1, *image.shape), np.uint8))], side)[0]


def draw_titled(image: Volume, title: str) -> Array:
    """Return a small picture of the image's middle slice under a title."""
    plane = whole_plane(image, _SMALL_SIDE)
    return sheet([[resize_smoothly(plane.picture(len(plane.labelled) // 2), plane.size)]], [title])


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
    """Return the slice that shows most objects, or else that with the largest amount, or else the middle one."""
    slices = np.arange(len(plane.labelled))
    objects = np.count_nonzero(is_in_slice(np.concatenate(corners), slices[:, None]), 1)
    for each in (objects, amounts):
        if each is not None and each.any():
            return int(each.argmax())
    return len(slices) // 2


def is_in_slice(corners: Array, index: Array | int) -> Array:
    """Return whether each box crosses the slice, or each point lies near it."""
    reach = _NEAR_SLICES * (corners[:, 0, 0] == corners[:, 1, 0])
    return (corners[:, 0, 0] - reach <= index + 0.5) & (index + 0.5 <= corners[:, 1, 0] + reach)
