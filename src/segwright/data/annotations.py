"""Labels that are not masks: points, bounding boxes, and one label for a whole image."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.volumes.box import Array, Box
from segwright.volumes.ids import compact_ids, compute_moments, count_voxels, label_components
from segwright.volumes.orientation import canonical_orientation, count_dims
from segwright.volumes.volume import Volume

_OVERHANG_VOXELS = 1.5
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageLabel:
    """The label of a whole image, such as a class name or a number."""

    value: Any
    source: str  # the row or the folder that gives it, for messages


@dataclass(frozen=True, eq=False)
class Annotations:
    """The objects in one image, each with a class and two corners in voxels. Voxel i spans i to i + 1.

    Files give the axes in the order (z, y, x). `align_to` puts them in the order of an image's array.
    """

    names: tuple[str, ...] = ()  # of their classes
    corners: Array = field(default_factory=lambda: np.zeros((0, 2, 2)))  # (objects, low and high, axes)
    sources: tuple[str, ...] = ()  # the file and row of each object, for messages

    def __len__(self) -> int:
        return len(self.names)

    @property
    def centres(self) -> Array:
        """The centre of each object, shaped (objects, axes)."""
        return self.corners.mean(1)

    def select(self, keep: Array) -> Self:
        """Return the objects that a boolean array or an array of indices picks."""
        corners = self.corners[keep]
        return replace(self, names=_select(self.names, keep), corners=corners, sources=_select(self.sources, keep))

    def crop(self, box: Box) -> Self:
        """Return the objects whose centres lie in the box, with positions relative to its corner."""
        inside = self.select(np.asarray(((self.centres >= box.start) & (self.centres < box.stop)).all(1)))
        return replace(inside, corners=(inside.corners - box.start).clip(0, box.shape))

    def align_to(self, image: Volume, *, check: bool = True) -> Self:
        """Return the objects on the axes of the image's array, clipped to it. With `check`, refuse any outside it."""
        direction = 1 if image.order == "zyx" else -1
        shape = np.array(image.shape[::direction])
        corners = np.zeros((len(self), 2, len(shape)))
        if not len(self):
            return replace(self, corners=corners)
        dims = self.corners.shape[2]
        if dims > len(shape) and not np.ptp(self.corners[..., 0]):  # a table that gives z for its one slice
            return replace(self, corners=self.corners[..., 1:]).align_to(image, check=check)
        axes = np.flatnonzero((shape > 1) | (dims == len(shape)))
        if len(axes) != dims:
            raise InputError(f"{self.sources[0]}: is {dims}D, but its image is {len(axes)}D. Give z, or leave it out.")
        if check:
            self._require_inside(shape[axes])
        # Across a lone slice, a point lies in the middle and a box spans it.
        corners[:] = [[0], [1]] if np.ptp(self.corners, axis=1).any() else 0.5
        corners[..., axes] = self.corners.clip(0, shape[axes])
        return replace(self, corners=corners[..., ::direction])

    def to_file_axes(self, image: Volume) -> Self:
        """Return objects that are on the image's array with the axes that files give them. It undoes `align_to`."""
        return replace(self, corners=to_file_axes(self.corners, image))

    def _require_inside(self, shape: Array) -> None:
        size = format_shape(shape[::-1].tolist())
        areas = np.ptp(self.corners, axis=1).prod(1)
        is_box_outside = np.ptp(self.corners.clip(0, shape), axis=1).prod(1) < 0.5 * areas
        is_outside = np.where(areas > 0, is_box_outside, ((self.centres < -0.5) | (self.centres >= shape)).any(1))
        if is_outside.any():
            first = is_outside.argmax()
            more = f" So do {is_outside.sum() - 1} more." if is_outside.sum() > 1 else ""
            raise InputError(
                f"{self.sources[first]}: the {'box' if areas[first] else 'point'} lies outside its image, of {size} "
                f"({', '.join('xyz'[: len(shape)])}).{more} Give pixels from 0, and check the order of the axes."
            )
        overhangs = ((self.corners < -_OVERHANG_VOXELS) | (self.corners > shape + _OVERHANG_VOXELS)).any((1, 2))
        if overhangs.any():
            source = self.sources[overhangs.argmax()]
            log.warning("%s: the box reaches outside its image, of %s, and is cut there.", source, size)


@dataclass(frozen=True, eq=False)
class Points(Annotations):
    """One point for each object in an image. Its two corners are equal, and its class name is empty."""

    mask: Array | None = None  # the mask that outlines the objects, if the points are their centroids

    @staticmethod
    def at(coordinates: Array, mask: Array | None = None) -> "Points":
        """Return points at these coordinates, shaped (points, axes)."""
        return Points(("",) * len(coordinates), np.stack([coordinates, coordinates], 1).astype(float), mask=mask)


@dataclass(frozen=True, eq=False)
class BoundingBoxes(Annotations):
    """One axis-aligned box for each object in an image."""

    scores: tuple[float, ...] = ()  # the confidence of each predicted box
    difficult: tuple[bool, ...] = ()  # Pascal VOC's flag: such a box trains, but is neither found nor missed
    crowds: "BoundingBoxes | None" = None  # COCO's, on the file's axes. A prediction within one is not scored
    image_size: tuple[int, ...] = ()  # the width and height of the image, if the file states them

    def select(self, keep: Array) -> Self:
        return replace(super().select(keep), scores=_select(self.scores, keep), difficult=_select(self.difficult, keep))

    def crop(self, box: Box) -> Self:
        crowds = self.crowds.crop(box) if self.crowds and len(box.shape) == 2 else None
        return replace(super().crop(box), crowds=crowds)

    def _require_inside(self, shape: Array) -> None:
        size = tuple(shape[::-1].tolist())
        if all(self.image_size) and self.image_size not in ((), size):
            sizes = f"is for an image of {format_shape(self.image_size)}, but that has {format_shape(size)}"
            raise InputError(f"{self.sources[0]}: {sizes}. Give the image that was labelled, or correct the file.")
        super()._require_inside(shape)


def _select(items: tuple[Any, ...], keep: Array) -> tuple[Any, ...]:
    return tuple(np.array(items)[keep].tolist()) if items else ()


def to_file_axes(corners: Array, image: Volume) -> Array:
    """Return positions on the image's array in the order (z, y, x), without the axis of a lone slice."""
    corners = corners[..., sorted(canonical_orientation(image, count_dims(image)).order)]
    return corners if image.order == "zyx" else corners[..., ::-1]


def find_points(mask: Array) -> Points:
    """Return each object's centroid, or for a dot image each set voxel, since two dots may touch."""
    values, indices = compact_ids(mask)
    pieces = label_components(indices)
    if not pieces.any() or are_single_voxels(count_voxels(pieces)[1:]):
        return Points.at(np.argwhere(mask) + 0.5)
    sums = compute_moments(pieces if len(values) < np.sqrt(pieces.max()) + 2 else indices)[1:]  # few values are not ids
    return Points.at(sums[:, 1:] / sums[:, :1] + 0.5, mask)


def are_single_voxels(piece_sizes: Array) -> bool:
    """Return whether a mask's pieces are dots. A few dots may touch, but specks beside true objects are not dots."""
    return bool(np.median(piece_sizes) == 1 and piece_sizes.max() <= 4)
