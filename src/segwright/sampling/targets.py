"""Warp labels with their augmented patch, and make class targets from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from segwright.data.labels.scheme import LabelScheme
from segwright.kernels.warp import sample_linearly
from segwright.sampling.batch import Target, to_device
from segwright.volumes.box import Array, Shape

_CLASSES_AT_ONCE = 8


@dataclass(frozen=True)
class Placement:
    """Where a patch lies in its image, with the case's annotations other than its mask."""

    annotations: Array
    """The case's points, boxes or image-level label, as in `Example`."""
    shape: Shape
    pose: Array
    """The matrix that maps an offset from the patch's centre to an offset in the image, in voxels."""
    centre: Array
    undrawn: Array | None = None

    def transform_boxes(self, patch: Shape) -> tuple[Array, Array, Array]:
        """Return the class indices, centres and sizes of the boxes or points, in the patch's voxels."""
        low, high = np.split(self.annotations[:, 1:], 2, 1)
        inverse = np.linalg.inv(self.pose).T
        centres = ((low + high) / 2 - 0.5 - self.centre) @ inverse + (np.array(patch) - 1) / 2
        sizes = np.sqrt((high - low) ** 2 @ inverse**2)  # a box rotates like its inscribed ellipse
        return self.annotations[:, 0].astype(int), centres, sizes

    def is_in_image(self, indices: Array, patch: Shape) -> Array:
        """Return whether each voxel of the patch or its surroundings, indexed as (..., axes), lies in the image."""
        positions = (indices - (np.array(patch) - 1) / 2) @ self.pose.T + self.centre
        return ((positions > -0.5) & (positions < np.array(self.shape) - 0.5)).all(-1)


@dataclass(frozen=True)
class Warp:
    """The spatial augmentation of a batch, which images and labels share."""

    grid: Tensor
    placements: Sequence[Placement]

    @property
    def patch(self) -> Shape:
        return tuple(self.grid.shape[1:-1])

    def __call__(self, values: Tensor, /, *, nearest: bool = False) -> Tensor:
        """Resample floats from (samples, channels, *crop) to (samples, channels, *patch)."""
        if nearest:
            return grid_sample(values, self.grid, "nearest", align_corners=False)
        return sample_linearly(values, self.grid)


class ClassTargets:
    """Makes the target `classes`, which is the fraction of each voxel that belongs to each output.

    Each class is warped as a separate binary mask, so edges stay soft and keep their position within a voxel.
    With `hard`, as in nnU-Net, the largest class takes the whole voxel, and outside the image is background.
    """

    def __init__(self, scheme: LabelScheme, *, hard: bool = False) -> None:
        self._scheme = scheme
        self._membership = scheme.membership().astype(np.float32)
        self._hard = hard

    def __call__(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        """Return the target for a label map of class indices, shaped (samples, 1, *crop)."""
        count = self._membership.shape[1]
        present = np.arange(count, dtype=self._scheme.index_type)
        if labels.is_cpu and count > 3 and not self._hard:  # on a GPU this would force a synchronisation
            present = present[torch.bincount(labels.flatten(), minlength=count)[:count].numpy() > 0]
        fractions = _warp_indicators(labels, present, warp)
        if self._hard:
            ignored = _warp_indicators(labels, np.array([self._scheme.ignored_index], present.dtype), warp)
            fractions[:, :1] = 1 - fractions[:, 1:].sum(1, keepdim=True) - ignored
            largest, winner = fractions.max(1, keepdim=True)
            fractions = torch.zeros_like(fractions).scatter_(1, winner, (largest >= ignored).float())
        weight = fractions.sum(1, keepdim=True)
        fractions /= weight.clamp_min(1e-6)
        if self._scheme.regions or len(present) < count:
            membership = to_device(self._membership[:, present], labels.device).expand(len(fractions), -1, -1)
            fractions = membership.bmm(fractions.flatten(2)).unflatten(2, fractions.shape[2:])
        return {"classes": Target(fractions, weight)}


def _warp_indicators(labels: Tensor, indices: Array, warp: Warp) -> Tensor:
    classes = to_device(indices, labels.device).view(-1, *[1] * (labels.ndim - 2))
    parts = [warp((labels == group).float()) for group in classes.split(_CLASSES_AT_ONCE)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
