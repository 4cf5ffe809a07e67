"""From a crop of labels to a training target. Each kind of target decides how it goes through the warp."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from segwright.data.labels import LabelScheme
from segwright.data.mattes import OPAQUE
from segwright.sampling.batch import Target
from segwright.sampling.transfer import to_device
from segwright.volumes.box import Array, Shape


@dataclass(frozen=True)
class Placement:
    """Where a patch lies in its image."""

    marks: Array | None
    shape: Shape
    pose: Array
    centre: Array

    def in_patch(self, patch: Shape) -> tuple[Array, Array, Array]:
        """Each mark's class, its centre as an index, and its size. A box turns as the ellipse within it would."""
        assert self.marks is not None
        low, high = np.split(self.marks[:, 1:], 2, 1)
        back = np.linalg.inv(self.pose).T
        centres = ((low + high) / 2 - 0.5 - self.centre) @ back + (np.array(patch) - 1) / 2
        return self.marks[:, 0].astype(int), centres, np.sqrt((high - low) ** 2 @ back**2)

    def holds(self, indices: Array, patch: Shape) -> Array:
        """Whether the image has those voxels of the patch, or of its surroundings."""
        places = (indices - (np.array(patch) - 1) / 2) @ self.pose.T + self.centre
        return ((places > -0.5) & (places < np.array(self.shape) - 0.5)).all(-1)


@dataclass(frozen=True)
class Warp:
    grid: Tensor
    placements: Sequence[Placement]

    @property
    def patch(self) -> Shape:
        return tuple(self.grid.shape[1:-1])

    def __call__(self, values: Tensor, /, *, nearest: bool = False) -> Tensor:
        """Interpolates (samples, channels, *crop) to (samples, channels, *patch)."""
        return grid_sample(values, self.grid, "nearest" if nearest else "bilinear", align_corners=False)


TargetMaker = Callable[[Tensor, Warp, Tensor | None], Mapping[str, Target]]

_CLASSES_AT_ONCE = 8


class ClassTargets:
    """Each class is warped as its own indicator, so edges stay soft and keep their position within a voxel.

    With `hard`, as in nnU-Net, the largest takes the whole voxel, and what lies outside the image is background.
    """

    def __init__(self, scheme: LabelScheme, *, hard: bool = False) -> None:
        self._scheme = scheme
        self._membership = scheme.membership().astype(np.float32)
        self._regions = scheme.regions
        self._hard = hard

    def __call__(self, classes: Tensor, warp: Warp, undrawn: Tensor | None = None) -> dict[str, Target]:
        """`classes` holds class indices, shaped (samples, 1, *crop). `undrawn` marks each sample's missing outputs."""
        values, weight = self._warped(classes, warp)
        if undrawn is not None and self._regions:  # a sigmoid output can simply be left out
            return {"classes": Target(values, weight * (1 - undrawn))}
        return {"classes": Target(values, weight, undrawn)}

    def _warped(self, classes: Tensor, warp: Warp) -> tuple[Tensor, Tensor]:
        count = self._membership.shape[1]
        present = np.arange(count, dtype=self._scheme.index_type)
        if classes.is_cpu and count > 3 and not self._hard:  # a GPU would have to be waited for
            present = present[torch.bincount(classes.flatten(), minlength=count)[:count].numpy() > 0]
        shares = self._shares(classes, present, warp)
        if self._hard:
            ignored = self._shares(classes, np.array([self._scheme.ignored_index], present.dtype), warp)
            shares[:, :1] = 1 - shares[:, 1:].sum(1, keepdim=True) - ignored
            most, winner = shares.max(1, keepdim=True)
            shares = torch.zeros_like(shares).scatter_(1, winner, (most >= ignored).float())
        weight = shares.sum(1, keepdim=True)
        shares /= weight.clamp_min(1e-6)
        if not self._regions and len(present) == count:
            return shares, weight
        values = (
            to_device(self._membership[:, present], classes.device).expand(len(shares), -1, -1).bmm(shares.flatten(2))
        )
        return values.unflatten(2, shares.shape[2:]), weight

    @staticmethod
    def _shares(classes: Tensor, indices: Array, warp: Warp) -> Tensor:
        chosen = to_device(indices, classes.device).view(-1, *[1] * (classes.ndim - 2))
        parts = [warp((classes == some).float()) for some in chosen.split(_CLASSES_AT_ONCE)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def matte_targets(levels: Tensor, warp: Warp, undrawn: Tensor | None = None) -> dict[str, Target]:
    is_known = levels <= OPAQUE
    alpha, weight = warp(torch.cat([levels * is_known / OPAQUE, is_known], 1)).split(1, 1)
    alpha = (alpha / weight.clamp_min(1e-6)).clamp(0, 1)
    return {"classes": Target(torch.cat([1 - alpha, alpha], 1), weight)}
