"""Train semantic segmentation on class targets, with Dice and cross-entropy."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from segwright.data.labels.mattes import OPAQUE
from segwright.data.labels.scheme import LabelScheme
from segwright.engine.terms import Term
from segwright.errors import InputError
from segwright.losses.dice_ce import dice_and_cross_entropy
from segwright.methods.user_parts import compute_custom_terms, takes_weight
from segwright.sampling.batch import Batch, Target
from segwright.sampling.targets import ClassTargets, Warp
from segwright.sampling.transfer import to_device
from segwright.tasks.semantic.losses import marginal_and_exclusion
from segwright.training.base import Training

_MIN_PRIOR = 0.01


class SemanticTraining(Training):
    """Learns the share of each class in each voxel."""

    def build_network(self, shares: Sequence[float]) -> nn.Module:
        if self._loss_lacks_weight and (self.plan.partial_labels or self.classes.ignore is not None):
            raise InputError("Parts of these labels do not count, so your loss needs an argument called weight.")
        return super().build_network(shares)

    def make_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        if self.plan.soft_labels:
            return {"classes": _make_matte_target(labels, warp)}
        target = self._class_targets(labels, warp)["classes"]
        rows = [placement.undrawn for placement in warp.placements if placement.undrawn is not None]
        if not rows:
            return {"classes": target}
        undrawn = to_device(np.array(rows, np.float32), labels.device).view(len(rows), -1, *[1] * self.data.dims)
        if self.classes.regions:  # a sigmoid output can simply be left out
            return {"classes": Target(target.values, target.weight * (1 - undrawn))}
        return {"classes": Target(target.values, target.weight, undrawn)}

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        target = batch.targets["classes"]
        if self.own.loss:
            return compute_custom_terms(self.own.loss, "custom", outputs[0].float(), target)
        if target.undrawn is not None:
            return marginal_and_exclusion(outputs[0], target, self.plan.loss)
        return dice_and_cross_entropy(outputs[0], target, self.plan.loss, regions=self.classes.regions)

    def prior(self, shares: Sequence[float]) -> Tensor:
        prior = torch.from_numpy(self.classes.membership() @ shares).clamp(_MIN_PRIOR, 1 - _MIN_PRIOR)
        return prior.logit() if self.classes.regions else prior.log()

    @property
    def classes(self) -> LabelScheme:
        return self.data.labels

    @property
    def outside(self) -> int:
        return 0 if self._has_hard_targets or self._loss_lacks_weight else super().outside

    @cached_property
    def _class_targets(self) -> ClassTargets:
        return ClassTargets(self.classes, hard=self._has_hard_targets)

    @property
    def _has_hard_targets(self) -> bool:
        return self.plan.augmentation.recipe == "nnunet"

    @property
    def _loss_lacks_weight(self) -> bool:
        return self.own.loss is not None and not takes_weight(self.own.loss)


def _make_matte_target(levels: Tensor, warp: Warp) -> Target:
    is_known = levels <= OPAQUE
    alpha, weight = warp(torch.cat([levels * is_known / OPAQUE, is_known], 1)).split(1, 1)
    alpha = (alpha / weight.clamp_min(1e-6)).clamp(0, 1)
    return Target(torch.cat([1 - alpha, alpha], 1), weight)
