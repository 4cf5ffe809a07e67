"""Labels that are not masks: points, bounding boxes, and one label for a whole image."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.logs import log
from segwright.volumes.box import Array, Box
from segwright.volumes.ids import compact_ids, compute_moments, count_voxels, label_components
from segwright.volumes.orientation import canonical_orientation, count_dims
from segwright.volumes.volume import Volume

_MAX_OVERHANG_VOXELS = 1.5


@dataclass(frozen=True)
class ImageLabel:
    """The label of a whole image, such as a class name or a number."""

    value: Any
    source: str  # the table row or folder that it came from, for messages


@dataclass(frozen=True, eq=False)
class Annotations:
    """The objects in one image, each with a class and two corners in voxels. Voxel i spans i to i + 1.

    Files give the axes in the order (z, y, x). `align_to` puts them in the order of an image's array.
    """

    names: tuple[str, ...] = ()  # the class name of each object
    corners: Array = field(default_factory=lambda: np.zeros((0, 2, 2)))  # (objects, low and high, axes)
    sources: tuple[str, ...] = ()  # the file and row of each object, for messages

    def __len__(self) -> int:
        return len(self.names)

    @property
    def centres(self) -> Array:
        """The centre of each object, shaped (objects, axes)."""
        return self.corners.mean(1)

    def select(self, keep: Array) -> Self:
        """Return the objects selected by a boolean array or an array of indices."""
        corners = self.corners[keep]
        return replace(self, names=_select(self.names, keep), corners=corners, sources=_select(self.sources, keep))

    def crop(self, box: Box) -> Self:
        """Return the objects whose centres lie in the box, with positions relative to its corner."""
        inside = self.select(np.asarray(((self.centres >= box.start) & (self.centres < box.stop)).all(1)))
        return replace(inside, corners=(inside.corners - box.start).clip(0, box.shape))

    def align_to(self, image: Volume, *, check: bool = True) -> Self:
        """Return the objects in the image's array axes, clipped to the image. `check` refuses objects outside it."""
        direction = 1 if image.order == "zyx" else -1
        shape = np.array(image.shape[::direction])
        corners = np.zeros((len(self), 2, len(shape)))
        if not len(self):
            return replace(self, corners=corners)
        dims = self.corners.shape[2]
        if dims > len(shape) and not np.ptp(self.corners[..., 0]):  # a z column for a single-slice image
            return replace(self, corners=self.corners[..., 1:]).align_to(image, check=check)
        axes = np.flatnonzero((shape > 1) | (dims == len(shape)))
        if len(axes) != dims:
            raise InputError(f"{self.sources[0]}: is {dims}D, but its image is {len(axes)}D. Give z, or leave it out.")
        if check:
            self._require_inside(shape[axes])
        # Along an axis of length 1, a point lies in the middle and a box spans the slice.
        corners[:] = [[0], [1]] if np.ptp(self.corners, axis=1).any() else 0.5
        corners[..., axes] = self.corners.clip(0, shape[axes])
        return replace(self, corners=corners[..., ::direction])

    def to_file_axes(self, image: Volume) -> Self:
        """Return the objects converted from the image's array axes to file axes: the inverse of `align_to`."""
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
        overhangs = ((self.corners < -_MAX_OVERHANG_VOXELS) | (self.corners > shape + _MAX_OVERHANG_VOXELS)).any((1, 2))
        if overhangs.any():
            source = self.sources[overhangs.argmax()]
            log.warning("%s: the box reaches outside its image, of %s, and is cut there.", source, size)


@dataclass(frozen=True, eq=False)
class Points(Annotations):
    """One point for each object in an image. A point has two equal corners and an empty class name."""

    mask: Array | None = None  # the mask that outlines the objects, if the points are their centroids

    @staticmethod
    def at(coordinates: Array, mask: Array | None = None) -> "Points":
        """Return points at these coordinates, shaped (points, axes)."""
        return Points(("",) * len(coordinates), np.stack([coordinates, coordinates], 1).astype(float), mask=mask)


@dataclass(frozen=True, eq=False)
class BoundingBoxes(Annotations):
    """One axis-aligned box for each object in an image."""

    scores: tuple[float, ...] = ()  # the confidence of each predicted box
    difficult: tuple[bool, ...] = ()  # Pascal VOC's flag: the box is used in training but not scored
    crowds: "BoundingBoxes | None" = None  # COCO `iscrowd` regions, in file axes. Predictions in them are not scored
    image_size: tuple[int, ...] = ()  # the width and height of the image, if the file specifies them

    def select(self, keep: Array) -> Self:
        return replace(super().select(keep), scores=_select(self.scores, keep), difficult=_select(self.difficult, keep))

    def crop(self, box: Box) -> Self:
        crowds = self.crowds.crop(box) if self.crowds and len(box.shape) == 2 else None
        return replace(super().crop(box), crowds=crowds)

    def _require_inside(self, shape: Array) -> None:
        size = tuple(shape[::-1].tolist())
        if all(self.image_size) and self.image_size not in ((), size):
            sizes = f"is for an image of {format_shape(self.image_size)}, but the image is {format_shape(size)}"
            raise InputError(f"{self.sources[0]}: {sizes}. Give the image that was labelled, or correct the file.")
        super()._require_inside(shape)


def _select(items: tuple[Any, ...], keep: Array) -> tuple[Any, ...]:
    return tuple(np.array(items)[keep].tolist()) if items else ()


def to_file_axes(corners: Array, image: Volume) -> Array:
    """Return array positions in the order (z, y, x), without the slice axis of a single-slice image."""
    corners = corners[..., sorted(canonical_orientation(image, count_dims(image)).order)]
    return corners if image.order == "zyx" else corners[..., ::-1]


def find_points(mask: Array) -> Points:
    """Return each object's centroid or, for a dot image, each non-zero voxel, since two dots may touch."""
    values, indices = compact_ids(mask)
    pieces = label_components(indices)
    if not pieces.any() or are_single_voxels(count_voxels(pieces)[1:]):
        return Points.at(np.argwhere(mask) + 0.5)
    sums = compute_moments(pieces if len(values) < np.sqrt(pieces.max()) + 2 else indices)[1:]  # few values: classes
    return Points.at(sums[:, 1:] / sums[:, :1] + 0.5, mask)


def are_single_voxels(component_sizes: Array) -> bool:
    """Return whether a mask's components are dots. A few dots may touch, but specks beside objects are not dots."""
    return bool(np.median(component_sizes) == 1 and component_sizes.max() <= 4)
