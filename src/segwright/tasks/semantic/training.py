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
from segwright.losses.basic import promote_to_float32, weighted_mean
from segwright.losses.dice_ce import LossConfig, dice_and_cross_entropy, dice_loss, soft_dice
from segwright.methods.user_parts import compute_custom_terms, takes_weight
from segwright.sampling.batch import Batch, Target, to_device
from segwright.sampling.targets import ClassTargets, Warp
from segwright.training.base import Training

_MIN_PRIOR = 0.01


class SemanticTraining(Training):
    """Learns the fraction of each voxel that belongs to each class."""

    has_fixed_loss = True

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
        unannotated = to_device(np.array(rows, np.float32), labels.device).view(len(rows), -1, *[1] * self.data.dims)
        if self.classes.regions:  # a sigmoid output can simply be left out
            return {"classes": Target(target.values, target.weight * (1 - unannotated))}
        return {"classes": Target(target.values, target.weight, unannotated)}

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        target = batch.targets["classes"]
        if self.user_parts.loss:
            return compute_custom_terms(self.user_parts.loss, "custom", outputs[0].float(), target)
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
    def has_exclusive_classes(self) -> bool:
        return not self.classes.regions

    @property
    def outside(self) -> int:
        return 0 if self.plan.augmentation.recipe == "nnunet" or self._loss_lacks_weight else super().outside

    @cached_property
    def _class_targets(self) -> ClassTargets:
        return ClassTargets(self.classes, hard=self.plan.augmentation.recipe == "nnunet")

    @property
    def _loss_lacks_weight(self) -> bool:
        return self.user_parts.loss is not None and not takes_weight(self.user_parts.loss)


def _make_matte_target(levels: Tensor, warp: Warp) -> Target:
    is_known = levels <= OPAQUE
    alpha, weight = warp(torch.cat([levels * is_known / OPAQUE, is_known], 1)).split(1, 1)
    alpha = (alpha / weight.clamp_min(1e-6)).clamp(0, 1)
    return Target(torch.cat([1 - alpha, alpha], 1), weight)


def marginal_and_exclusion(logits: Tensor, target: Target, config: LossConfig) -> dict[str, Term]:
    """Return the loss terms for partial labels (Shi et al. 2021). Fully annotated samples get the usual terms."""
    assert target.undrawn is not None
    log_scores = promote_to_float32(logits).flatten(2).log_softmax(1)
    scores = log_scores.exp()
    truth = target.values.flatten(2)
    weight = target.weight.flatten(2)
    unannotated = target.undrawn.flatten(2)
    is_partial = unannotated.amax(1, keepdim=True)

    in_background = unannotated.clone()
    in_background[:, 0] = 1
    log_background = (log_scores + in_background.log()).logsumexp(1, keepdim=True)
    log_likelihood = truth[:, :1] * log_background + (truth[:, 1:] * log_scores[:, 1:]).sum(1, keepdim=True)
    terms = {"cross_entropy": weighted_mean(-log_likelihood, weight, config.cross_entropy_weight)}

    annotated = weight * (1 - unannotated)
    annotated[:, :1] *= 1 - is_partial
    first_class = 0 if config.dice_background else 1
    terms["dice"] = dice_loss(_sum_overlaps(scores, truth, annotated, annotated)[..., first_class:], _mean_dice, config)

    excluded = (1 - truth - truth[:, :1] * unannotated).clamp_min(0)
    weight = weight * is_partial
    if config.exclusion_weight:
        sums = _sum_overlaps(scores, excluded, weight, excluded * weight)[..., 1:].sum(1)
        terms["exclusion"] = Term(sums, _mean_dice, config.exclusion_weight)
    if config.exclusion_cross_entropy_weight:
        errors = excluded * scores.log1p()
        terms["exclusion_cross_entropy"] = weighted_mean(errors, weight, config.exclusion_cross_entropy_weight)
    return terms


def _sum_overlaps(scores: Tensor, truth: Tensor, weight: Tensor, evidence: Tensor) -> Tensor:
    """Return Dice's two sums and a third that is 0 where a class is left out, shaped (3, samples, classes)."""
    weighted = truth * weight
    return torch.stack([(scores * weighted).sum(2), (scores * weight).sum(2) + weighted.sum(2), evidence.sum(2)])


def _mean_dice(sums: Tensor) -> Tensor:
    counts = sums[2] > 0
    return (soft_dice(sums) * counts).sum(-1) / counts.sum(-1).clamp_min(1)
