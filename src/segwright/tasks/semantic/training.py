"""Semantic segmentation: class targets, with Dice and cross-entropy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from segwright.engine.terms import Term
from segwright.errors import InputError
from segwright.losses.dice_ce import dice_and_cross_entropy
from segwright.losses.partial import marginal_and_exclusion
from segwright.methods.own_parts import as_terms, takes_weight
from segwright.methods.protocols import Setup
from segwright.sampling.batch import Batch
from segwright.sampling.targets import ClassTargets, TargetMaker, matte_targets
from segwright.training.patch_task import PatchTask

_RAREST_PRIOR = 0.01


class Semantic(PatchTask):
    @property
    def outside(self) -> int:
        return 0 if self._is_hard or self._loss_takes_no_weight else super().outside

    @property
    def targets(self) -> TargetMaker:
        return matte_targets if self.plan.soft_labels else ClassTargets(self.labels, hard=self._is_hard)

    def setup(self, shares: Sequence[float], epoch: int = 1) -> Setup:
        if self._loss_takes_no_weight and (self.plan.partial_labels or self.labels.ignore is not None):
            raise InputError("Parts of these labels do not count, so your loss needs an argument called weight.")
        return super().setup(shares, epoch)

    def criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        target, regions = batch.targets["classes"], self.data.labels.regions
        if self.own.loss:
            return as_terms(self.own.loss, "custom", outputs[0].float(), target)
        if target.undrawn is not None:
            return marginal_and_exclusion(outputs[0], target, self.plan.loss)
        return dice_and_cross_entropy(outputs[0], target, self.plan.loss, regions=regions)

    def prior(self, shares: Sequence[float]) -> Tensor:
        prior = torch.from_numpy(self.labels.membership() @ shares).clamp(_RAREST_PRIOR, 1 - _RAREST_PRIOR)
        return prior.logit() if self.labels.regions else prior.log()

    @property
    def _is_hard(self) -> bool:
        return self.plan.augmentation.recipe == "nnunet"

    @property
    def _loss_takes_no_weight(self) -> bool:
        return self.own.loss is not None and not takes_weight(self.own.loss)
