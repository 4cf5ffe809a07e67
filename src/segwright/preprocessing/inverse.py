"""How one input's grid becomes the network's, and the way back."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from segwright.errors import InputError, format_shape
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.filters import Filter
from segwright.volumes.orientation import Orientation, extent_dims
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

MAX_VOXELS = 2**31


@dataclass(frozen=True)
class Grids:
    """The part that a header decides. Voxel sizes are in the network's order of axes."""

    orientation: Orientation
    spacing: tuple[float, ...]
    target: tuple[float, ...]

    def resized(self, shape: Shape, name: object, limit: float = MAX_VOXELS) -> Shape:
        new = tuple(max(round(a / b * n), 1) for n, a, b in zip(shape, self.spacing, self.target, strict=True))
        if math.prod(new) > limit:
            raise InputError(
                f"{name}: would have {format_shape(new)} voxels at the model's voxel size, {format_shape(self.target)}, which is past the "
                f"limit of {limit:,}. Check the voxel size in its header, {format_shape(self.spacing)}, or cut it in parts."
            )
        return new


@dataclass(frozen=True)
class InverseTransform:
    """Reorient, crop, resize."""

    orientation: Orientation
    crop: Box
    resize: Resize
    """For labels."""
    back: tuple[Filter, ...] = ()
    """The filters that take scores back."""
    scaling: Sequence[tuple[float, float]] = ()
    """For each channel: what was subtracted from it, and what it was then divided by."""

    def classes(self, classes: Volume) -> Array:
        """Class indices on the input's grid, brought to the network's."""
        return self.resize.classes(self.orientation.apply(classes).read(self.crop)[0])

    def uncropped(self, values: Array) -> Array:
        """Channels-first values on the crop's grid, brought to the input's with zeros round them."""
        if self.crop.shape != self.orientation.shape:
            after = np.subtract(self.orientation.shape, self.crop.stop)
            values = np.pad(values, [(0, 0), *zip(self.crop.start, after, strict=True)])
        return self.orientation.undo(values)

    def to_network(self, ends: Array) -> Array:
        """Corners, shaped (marks, 2, axes), from the input's array to the network's. Voxel i spans i to i + 1."""
        return (self._flipped(ends)[..., self.orientation.order] - self.crop.start) * self._scale

    def to_input(self, ends: Array) -> Array:
        stored = np.zeros((len(ends), 2, len(self.orientation.stored))) + np.array([[0], [1]])
        stored[..., self.orientation.order] = ends / self._scale + self.crop.start
        return self._flipped(stored).clip(0, self.orientation.stored)

    @property
    def _scale(self) -> Array:
        return np.divide(self.resize.new, self.resize.old)

    def _flipped(self, ends: Array) -> Array:
        is_flipped = np.isin(range(ends.shape[2]), self.orientation.flipped)
        return np.where(is_flipped, self.orientation.stored - ends[:, ::-1], ends)

    def restore(self, slabs: Iterable[Tensor], decide: Callable[[Tensor], Tensor], kept: Array | None = None) -> Array:
        """Class indices on the input's grid, from channels-first scores on the network's, in consecutive slabs.

        The scores are interpolated and decided tile by tile, never all held at the input's resolution, unless they
        are `kept`, in a channels-first array in the network's orientation.
        """
        classes = np.zeros(self.orientation.shape, np.uint8)
        for box, scores in Resize(self.resize.new, self.resize.old, self.back).tiles(slabs):
            if kept is not None:
                kept[:, *self.crop.slices][:, *box.slices] = scores.cpu().numpy()
            decided = decide(scores).cpu().numpy()
            classes = classes.astype(decided.dtype, copy=False)
            classes[self.crop.slices][box.slices] = decided
        return self.orientation.undo(classes[None])[0]


def require_dims(image: Volume, dims: int, name: object) -> None:
    if not extent_dims(image) <= dims <= len(image.shape):
        raise InputError(
            f"{name}: has shape {format_shape(image.shape)}, but the model is {dims}D. Give {dims}D images."
        )
