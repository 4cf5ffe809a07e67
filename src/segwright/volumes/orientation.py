"""Flips, axis orders and affines. Networks see an image as (z, y, x) or (y, x), with axes pointing towards S, A, R."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

import numpy as np

from segwright.volumes.base import AnyVolume, BaseVolume
from segwright.volumes.box import Array, Shape

_MIN_SLICE_RATIO = 1.5
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""The affine from the coordinates of DICOM and ITK (LPS) to a volume's coordinates (RAS). It is its own inverse."""


@dataclass(frozen=True)
class Orientation:
    """A flip of some stored axes, followed by a new axis order. Axes left out of `order` have length 1."""

    stored: Shape
    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @property
    def _full_order(self) -> tuple[int, ...]:
        return (*self.order, *(axis for axis in range(len(self.stored)) if axis not in self.order))

    @property
    def shape(self) -> Shape:
        return tuple(self.stored[axis] for axis in self.order)

    def apply(self, volume: AnyVolume) -> AnyVolume:
        """Return the volume in this orientation."""
        array = np.flip(volume.array, tuple(axis + 1 for axis in self.flipped))
        array = array.transpose(0, *(axis + 1 for axis in self._full_order)).reshape(-1, *self.shape)
        return replace(volume, voxels=array, affine=self.affine(volume), header=None)

    def affine(self, volume: BaseVolume) -> Array:
        """Return the affine that the volume has in this orientation."""
        affine = volume.affine.copy()
        for axis in self.flipped:
            affine[:, 3] += affine[:, axis] * (self.stored[axis] - 1)
            affine[:, axis] *= -1
        affine[:, : len(self.stored)] = affine[:, self._full_order]
        return affine

    def undo(self, array: Array) -> Array:
        """Return a channels-first array converted from this orientation back to the stored orientation."""
        array = array.reshape(-1, *(self.stored[axis] for axis in self._full_order))
        array = array.transpose(0, *(np.argsort(self._full_order) + 1))
        return np.flip(array, tuple(axis + 1 for axis in self.flipped))


def count_dims(volume: BaseVolume) -> int:
    """Return 2 for a 2D image or a single slice, and otherwise 3."""
    return 3 if len(volume.shape) == 3 and min(volume.shape) > 1 else 2


def canonical_orientation(volume: BaseVolume, dims: int) -> Orientation:
    """Return the orientation that brings the volume nearest to (z, y, x). A single slice can be taken as 2D."""
    axes = list(range(len(volume.shape)))
    if dims < len(axes):
        axes.remove(max(axis for axis in axes if volume.shape[axis] == 1))
    cosines = volume.affine[:3, :3] / np.linalg.norm(volume.affine[:3, :3], axis=0)
    worlds = max(permutations(range(3), len(axes)), key=lambda choice: np.abs(cosines[choice, axes]).sum())
    pairs = sorted(zip(worlds, axes, strict=True), reverse=True)
    flipped = tuple(axis for world, axis in pairs if cosines[world, axis] < 0)
    return Orientation(volume.shape, tuple(axis for _, axis in pairs), flipped)


def order_for_slices(spacing: Sequence[float] | Array, slice_axis: int | None) -> list[int]:
    """Return the order of axes that makes a volume's thick axis `slice_axis`. Without one, the order is kept."""
    order = list(range(len(spacing)))
    *_, in_plane, across = np.argsort(spacing, kind="stable").tolist()
    if slice_axis is not None and spacing[across] > _MIN_SLICE_RATIO * spacing[in_plane]:
        order.insert(slice_axis, order.pop(across))
    return order


def matching_orientation(volume: BaseVolume, like: BaseVolume) -> Orientation:
    """Return the orientation that brings the volume's axes nearest to the axes of `like`, which has the same number."""
    axes = list(range(len(volume.shape)))
    steps = np.linalg.solve(like.affine[:3, :3], volume.affine[:3, :3])
    steps /= np.linalg.norm(steps, axis=0)
    order = max(permutations(axes), key=lambda choice: np.abs(steps[axes, choice]).sum())
    return Orientation(volume.shape, order, tuple(axis for to, axis in enumerate(order) if steps[to, axis] < 0))


def corner_offsets(affine: Array, like: BaseVolume) -> Array:
    """Return how far `affine` moves each corner voxel of `like`, in world units, with shape (3, corners)."""
    ends = [(0, n - 1) for n in like.shape] + [(0,)] * (3 - len(like.shape)) + [(1,)]
    return ((affine - like.affine) @ np.array(list(product(*ends))).T)[:3]


def affine_from_steps(steps: Array, origin: Array) -> Array:
    """Return the 4 x 4 affine whose columns are `steps`, of shape (3, axes). In 2D the third is the unit normal."""
    if steps.shape[1] == 2:
        normal = np.cross(*steps.T)
        length = np.linalg.norm(normal) or 1.0  # parallel steps are refused by `BaseVolume`
        normal = normal / length * np.sign(normal[np.abs(normal).argmax()])
        steps = np.column_stack([steps, normal])
    affine = np.eye(4)
    affine[:3, :3] = steps
    affine[:3, 3] = origin
    return affine


def ras_affine(image: Any, spacing: Sequence[float] | Array) -> Array:
    """Return the affine of a SimpleITK image or reader, given the spacing of all its axes. A 2D image lies at z = 0."""
    stored = image.GetDimension()
    dims = min(stored, 3)
    affine = np.eye(4)
    affine[:dims, :dims] = (np.reshape(image.GetDirection(), (stored, stored)) * spacing)[:dims, :dims]
    affine[:dims, 3] = image.GetOrigin()[:dims]
    return LPS_TO_RAS @ affine


def channels_first(values: Array, size: Sequence[int]) -> Array:
    """Return ITK's values with axes (channel, i, j[, k]). Further axes, and a pixel's vector, become channels."""
    array = values.reshape(math.prod(size[3:]), *size[:3][::-1], -1)
    return np.moveaxis(array, 0, -1).T.reshape(-1, *size[:3])
