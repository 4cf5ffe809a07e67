"""Move labels with their augmented patch, and make class targets from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from segwright.data.labels.scheme import LabelScheme
from segwright.sampling.batch import Target, to_device
from segwright.volumes.box import Array, Shape

_CLASSES_AT_ONCE = 8


@dataclass(frozen=True)
class Placement:
    """Where a patch lies in its image, with what the case's label holds besides voxels."""

    annotations: Array
    """The case's points, boxes or image-level label, as in `Example`."""
    shape: Shape
    pose: Array
    """The matrix that takes an offset from the patch's centre to an offset in the image, in voxels."""
    centre: Array
    undrawn: Array | None = None

    def transform_boxes(self, patch: Shape) -> tuple[Array, Array, Array]:
        """Return the class indices, centres and sizes of the boxes or points, in the patch's voxels."""
        low, high = np.split(self.annotations[:, 1:], 2, 1)
        inverse = np.linalg.inv(self.pose).T
        centres = ((low + high) / 2 - 0.5 - self.centre) @ inverse + (np.array(patch) - 1) / 2
        sizes = np.sqrt((high - low) ** 2 @ inverse**2)  # a box turns as the ellipse within it would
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
        return grid_sample(values, self.grid, "nearest" if nearest else "bilinear", align_corners=False)


class ClassTargets:
    """Makes the target `classes`, which is each output's share of each voxel.

    Each class is warped as its own indicator, so edges stay soft and keep their position within a voxel.
    With `hard`, as in nnU-Net, the largest takes the whole voxel, and what lies outside the image is background.
    """

    def __init__(self, scheme: LabelScheme, *, hard: bool = False) -> None:
        self._scheme = scheme
        self._membership = scheme.membership().astype(np.float32)
        self._hard = hard

    def __call__(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        """Return the target of class indices that are shaped (samples, 1, *crop)."""
        count = self._membership.shape[1]
        present = np.arange(count, dtype=self._scheme.index_type)
        if labels.is_cpu and count > 3 and not self._hard:  # a GPU would have to be waited for
            present = present[torch.bincount(labels.flatten(), minlength=count)[:count].numpy() > 0]
        shares = _warp_indicators(labels, present, warp)
        if self._hard:
            ignored = _warp_indicators(labels, np.array([self._scheme.ignored_index], present.dtype), warp)
            shares[:, :1] = 1 - shares[:, 1:].sum(1, keepdim=True) - ignored
            largest, winner = shares.max(1, keepdim=True)
            shares = torch.zeros_like(shares).scatter_(1, winner, (largest >= ignored).float())
        weight = shares.sum(1, keepdim=True)
        shares /= weight.clamp_min(1e-6)
        if self._scheme.regions or len(present) < count:
            membership = to_device(self._membership[:, present], labels.device).expand(len(shares), -1, -1)
            shares = membership.bmm(shares.flatten(2)).unflatten(2, shares.shape[2:])
        return {"classes": Target(shares, weight)}


def _warp_indicators(labels: Tensor, indices: Array, warp: Warp) -> Tensor:
    classes = to_device(indices, labels.device).view(-1, *[1] * (labels.ndim - 2))
    parts = [warp((labels == group).float()) for group in classes.split(_CLASSES_AT_ONCE)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
