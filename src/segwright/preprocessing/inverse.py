"""The geometry of preprocessing: from an input's grid to the network's, and back."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from segwright.errors import InputError, format_shape
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.orientation import Orientation, count_dims
from segwright.volumes.resampling import Filter, Resize
from segwright.volumes.volume import Volume

MAX_VOXELS = 2**31


@dataclass(frozen=True)
class Grids:
    """An input's orientation and voxel size, and the network's `target` voxel size, in the network's axis order."""

    orientation: Orientation
    spacing: tuple[float, ...]
    target: tuple[float, ...]
    fixed_shape: Shape | None = None
    """The shape that any crop is resized to, if the network takes whole images of one shape."""
    side: int | None = None
    """If set, any crop is first scaled to the area of a square of this side."""

    def network_shape(self, shape: Shape, name: object, limit: float = MAX_VOXELS) -> Shape:
        """Return a crop's shape on the network's grid. Refuse a result of more than `limit` voxels."""
        scale = self.side / math.sqrt(math.prod(shape)) if self.side else 1
        new = tuple(max(round(a / b * n * scale), 1) for n, a, b in zip(shape, self.spacing, self.target, strict=True))
        if math.prod(new) > limit:
            raise InputError(
                f"{name}: would have {format_shape(new)} voxels at the model's voxel size, "
                f"{format_shape(self.target)}, which is past the limit of {limit:,}. Check the voxel size in its "
                f"header or in the setting spacing, {format_shape(self.spacing)} mm, or cut it in parts."
            )
        return self.fixed_shape or new


@dataclass(frozen=True)
class InverseTransform:
    """How one image was reoriented, cropped and resized. It maps labels to the network, and predictions back."""

    orientation: Orientation
    crop: Box
    resize: Resize
    """From the crop to the network's grid, with the filters for labels."""
    score_filters: tuple[Filter, ...] = ()
    """For each axis, the filter that resamples scores to the input's grid."""
    scaling: Sequence[tuple[float, float]] = ()
    """For each channel: what was subtracted from it, and what it was then divided by."""

    def uncrop(self, values: Array) -> Array:
        """Return the crop's channels-first values, zero-padded and reoriented to the input's grid."""
        if self.crop.shape != self.orientation.shape:
            after = np.subtract(self.orientation.shape, self.crop.stop)
            values = np.pad(values, [(0, 0), *zip(self.crop.start, after, strict=True)])
        return self.orientation.undo(values)

    def resample_mask(self, mask: Volume, interpolation: str) -> Array:
        """Return a mask on the network's grid, without its channel axis. See `Resize.resample`."""
        return self.resize.resample(self.orientation.apply(mask).read(self.crop)[0], interpolation)

    def to_network(self, corners: Array) -> Array:
        """Map corners, shaped (boxes, 2, axes), from the input's array to the network's. Voxel i spans i to i + 1."""
        return (self._flip(corners)[..., self.orientation.order] - self.crop.start) * self._scale

    def to_input(self, corners: Array) -> Array:
        """Map corners, shaped (boxes, 2, axes), from the network's array to the input's."""
        stored = np.zeros((len(corners), 2, len(self.orientation.stored)))
        stored[:, 1] = 1  # along an axis of length 1 that the network does not have
        stored[..., self.orientation.order] = corners / self._scale + self.crop.start
        return self._flip(stored).clip(0, self.orientation.stored)

    @property
    def _scale(self) -> Array:
        return np.divide(self.resize.new, self.resize.old)

    def _flip(self, corners: Array) -> Array:
        is_flipped = np.isin(range(corners.shape[2]), self.orientation.flipped)
        return np.where(is_flipped, self.orientation.stored - corners[:, ::-1], corners)

    def restore(
        self,
        slabs: Iterable[Tensor],
        decide: Callable[[Tensor], Tensor],
        kept: Array | None = None,
        *,
        is_convex: bool = False,
    ) -> Array:
        """Return class indices on the input's grid, from consecutive slabs of channels-first scores on the network's.

        The scores are resampled and passed to `decide` tile by tile, to save memory at the input's resolution.
        To keep the scores, pass `kept`: a channels-first array of the input's size, in the network's orientation.
        `is_convex` says that any weighted mean of background scores is background, which then needs no resampling.
        """
        back = Resize(self.resize.new, self.resize.old, self.score_filters)
        is_finer = math.prod(back.new) > math.prod(back.old)
        skips_background = is_convex and is_finer and kept is None and "cubic" not in back.filters
        classes = np.zeros(self.orientation.shape, np.uint8)
        for box, scores in back.tiles(slabs, select=decide if skips_background else None):
            region = box.moved(self.crop.start).slices
            if kept is not None:
                kept[:, *region] = scores.cpu().numpy()
            decided = decide(scores).cpu().numpy()
            classes = classes.astype(decided.dtype, copy=False)
            classes[region] = decided
        return self.orientation.undo(classes[None])[0]


def require_dims(image: Volume, dims: int, name: object) -> None:
    """Refuse an image that a model of `dims` dimensions cannot take. Axes of length 1 may be dropped."""
    if not count_dims(image) <= dims <= len(image.shape):
        raise InputError(
            f"{name}: has shape {format_shape(image.shape)}, but the model is {dims}D. Give {dims}D images."
        )
