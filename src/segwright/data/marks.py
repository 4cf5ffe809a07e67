"""Labels that are no masks: points, boxes, or one class for a whole image."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.volumes.box import Array, Box
from segwright.volumes.ids import compact, components, moments, sizes
from segwright.volumes.orientation import canonical, extent_dims
from segwright.volumes.volume import Volume

_OVERHANG = 1.5
_MOSTLY_INSIDE = 0.5
_MOST_TOUCHING = 4
_SPARSE, _ALONE, _FEWEST_DOTS = 0.02, 0.8, 5
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Marks:
    """Voxel i spans i to i + 1. As they are read, axes run (z, y, x); once `on` an image, as its array's do."""

    names: tuple[str, ...]
    """Each one's class."""
    ends: Array
    """Shape (marks, 2, axes): the low corner and the high. A point has both alike, and a whole image no axes."""
    sources: tuple[str, ...] = ()
    """Each one's file and row, for messages."""
    is_outlined: bool = False
    """Whether they are the centres of a mask's objects."""
    scores: tuple[float, ...] = ()
    """Of predicted boxes."""
    drawn_on: tuple[int, ...] = ()
    """The width and height of the image, if the file states them."""
    difficult: tuple[bool, ...] = ()
    """Pascal VOC's flag for each box. Such a box trains, but a score counts it neither as found nor as missed."""
    crowds: "Marks | None" = None
    """COCO's boxes round many objects at once, as they were read. A prediction within one counts for nothing."""

    @staticmethod
    def of_points(points: Array, *, is_outlined: bool = False) -> "Marks":
        return Marks(("",) * len(points), np.stack([points, points], 1).astype(float), is_outlined=is_outlined)

    @staticmethod
    def of_image(name: str) -> "Marks":
        return Marks((name,), np.zeros((1, 2, 0)))

    @property
    def centres(self) -> Array:
        return self.ends.mean(1)

    def __len__(self) -> int:
        return len(self.names)

    def only(self, kept: Array) -> "Marks":
        def of_kept(each: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(np.array(each)[kept].tolist()) if each else ()

        return replace(
            self,
            names=of_kept(self.names),
            ends=self.ends[kept],
            sources=of_kept(self.sources),
            scores=of_kept(self.scores),
            difficult=of_kept(self.difficult),
        )

    def on(self, image: Volume, *, check: bool = True) -> "Marks":
        """Refuses one that lies outside. A box that only reaches past the edge is cut there."""
        shape = np.array(image.shape if image.order == "zyx" else image.shape[::-1])
        ends = np.zeros((len(self), 2, len(shape))) + np.array([[0], [1]]) * shape
        if not self.ends.size:
            return replace(self, ends=ends if image.order == "zyx" else ends[..., ::-1])
        axes = np.flatnonzero((shape > 1) | (self.ends.shape[2] == len(shape)))
        if self.ends.shape[2] > len(shape) and not np.ptp(self.ends[..., 0]):  # a table's one slice
            return replace(self, ends=self.ends[..., 1:]).on(image, check=check)
        if len(axes) != self.ends.shape[2]:
            raise InputError(
                f"{self.sources[0]}: is {self.ends.shape[2]}D, but its image is {len(axes)}D. Give z, or leave it out."
            )
        if check:
            self._require_within(shape[axes])
        is_point = (self.ends[:, 0] == self.ends[:, 1]).all()
        ends = ends * 0 + 0.5 if is_point else ends
        ends[..., axes] = self.ends.clip(0, shape[axes])
        return replace(self, ends=ends if image.order == "zyx" else ends[..., ::-1])

    def within(self, box: Box | None) -> "Marks":
        """Those whose centres lie in it, from its corner."""
        if box is None:
            return self
        inside = self.only(np.asarray(((self.centres >= box.start) & (self.centres < box.stop)).all(1)))
        crowds = self.crowds.within(box) if self.crowds and len(box.shape) == 2 else None
        return replace(inside, ends=(inside.ends - box.start).clip(0, box.shape), crowds=crowds)

    def _require_within(self, shape: Array) -> None:
        size, extent = format_shape(shape[::-1].tolist()), np.ptp(self.ends, axis=1).prod(1)
        if all(self.drawn_on) and self.drawn_on not in ((), tuple(shape[::-1])):
            raise InputError(
                f"{self.sources[0]}: is for an image of {format_shape(self.drawn_on)}, but that has {size}. "
                "Give the image that was labelled, or correct the file."
            )
        is_off = np.where(
            extent > 0,
            np.ptp(self.ends.clip(0, shape), axis=1).prod(1) < _MOSTLY_INSIDE * extent,
            ((self.centres < -0.5) | (self.centres >= shape)).any(1),
        )
        if is_off.any():
            first, more = int(is_off.argmax()), f" So do {is_off.sum() - 1} more." * bool(is_off.sum() > 1)
            raise InputError(
                f"{self.sources[first]}: the {'box' if extent[first] else 'point'} lies outside its image, of {size} "
                f"({', '.join('xyz'[: len(shape)])}).{more} Give pixels from 0, and check the order of the axes."
            )
        if (reaches := ((self.ends < -_OVERHANG) | (self.ends > shape + _OVERHANG)).any((1, 2))).any():
            log.warning(
                "%s: the box reaches outside its image, of %s, and is cut there.", self.sources[reaches.argmax()], size
            )


def points_of(mask: Array) -> Marks:
    """Each set voxel of a dot image, since two dots may touch. Otherwise each object's centroid."""
    values, places = compact(mask)
    pieces = components(places)
    if not pieces.any() or _are_single(sizes(pieces)[1:]):
        return Marks.of_points(np.argwhere(mask) + 0.5)
    sums = moments(pieces if len(values) < np.sqrt(pieces.max()) + 2 else places)[1:]  # few values are not ids
    return Marks.of_points(sums[:, 1:] / sums[:, :1] + 0.5, is_outlined=True)


def are_dots(masks: Sequence[Array]) -> bool:
    if not masks or any(np.count_nonzero(mask) > _SPARSE * mask.size for mask in masks):
        return False
    voxels = np.concatenate([sizes(components(mask != 0))[1:] for mask in masks])
    return len(voxels) >= _FEWEST_DOTS and bool(np.mean(voxels == 1) > _ALONE) and _are_single(voxels)


def _are_single(voxels: Array) -> bool:
    """For the sizes of a mask's pieces. A few dots may touch, but specks beside true objects are no dots."""
    return bool(np.median(voxels) == 1 and voxels.max() <= _MOST_TOUCHING)


def as_read(ends: Array, image: Volume) -> Array:
    """Corners on the image's array, in the order (z, y, x), without the axis of a lone slice."""
    ends = ends[..., sorted(canonical(image, extent_dims(image)).order)]
    return ends if image.order == "zyx" else ends[..., ::-1]
