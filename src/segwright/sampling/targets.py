"""From a crop of labels to a training target. Each kind of target decides how it goes through the warp."""

from collections.abc import Callable

import torch
from torch import Tensor

from segwright.datasets.labels import IGNORED, LabelScheme
from segwright.sampling.batch import Target

Warp = Callable[[Tensor], Tensor]
"""Interpolates (samples, channels, *crop) to (samples, channels, *patch)."""

TargetMaker = Callable[[Tensor, Warp], Target]


class ClassTargets:
    """Each class is warped as its own indicator, so edges stay soft and keep their position within a voxel."""

    def __init__(self, scheme: LabelScheme) -> None:
        self._membership = torch.from_numpy(scheme.membership())
        self._regions = scheme.regions

    def __call__(self, classes: Tensor, warp: Warp) -> Target:
        """`classes` holds class indices, shaped (samples, 1, *crop)."""
        present = torch.bincount(classes.flatten(), minlength=IGNORED)[:IGNORED].nonzero()[:, 0]
        indicators = classes == present.to(classes.dtype).view(-1, *[1] * (classes.ndim - 2))
        shares = warp(indicators.float())
        weight = shares.sum(1, keepdim=True)
        shares /= weight.clamp_min(1e-6)
        outputs, count = self._membership.shape
        if not self._regions and len(present) == count:
            return Target(shares, weight)
        output, column = self._membership.to(classes.device)[:, present].nonzero().T
        values = shares.new_zeros(len(shares), outputs, *shares.shape[2:])
        return Target(values.index_add_(1, output, shares[:, column]), weight)
