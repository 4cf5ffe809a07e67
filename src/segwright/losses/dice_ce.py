"""Soft Dice and cross-entropy, for exclusive classes (softmax) or regions (sigmoid)."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from segwright.config import Config
from segwright.engine.terms import Term, ratio
from segwright.losses.marks import at_least_float32
from segwright.sampling.batch import Target

_SMOOTHING = 1e-5


class LossConfig(Config):
    dice: Literal["batch", "sample"] = "batch"
    """Whether overlaps are summed over the batch before they are divided."""
    dice_background: bool = False
    """Whether the background class counts in Dice. Regions have none."""
    dice_weight: NonNegativeFloat = 1.0
    cross_entropy_weight: NonNegativeFloat = 1.0
    exclusion_weight: NonNegativeFloat = 2.0
    """For labels that leave classes out: of the Dice between each class and where it is known not to be."""
    exclusion_cross_entropy_weight: NonNegativeFloat = 0.0


def dice_and_cross_entropy(logits: Tensor, target: Target, config: LossConfig, *, regions: bool) -> dict[str, Term]:
    """The `dice` term is minus the mean Dice, so the total can fall to -1."""
    logits = at_least_float32(logits)
    logits, truth, weight = logits.flatten(2), target.values.flatten(2), target.weight.flatten(2)
    weighted_truth = truth * weight
    if regions:
        scores = logits.sigmoid()
        surprise = (binary_cross_entropy_with_logits(logits, truth, reduction="none") * weight).sum()
        count = weight.expand_as(truth).sum()
    else:
        log_scores = logits.log_softmax(1)
        scores, surprise, count = log_scores.exp(), -(log_scores * weighted_truth).sum(), weighted_truth.sum()
    overlaps = torch.stack([(scores * weighted_truth).sum(2), (scores * weight).sum(2) + weighted_truth.sum(2)])
    if not (regions or config.dice_background):
        overlaps = overlaps[..., 1:]
    if config.dice == "batch":
        dice = Term(overlaps.sum(1), lambda sums: -soft_dice(sums).mean(), config.dice_weight)
    else:
        each = soft_dice(overlaps).mean(1)
        dice = Term(torch.stack([-each.sum(), each.new_full((), len(each))]), ratio, config.dice_weight)
    return {"cross_entropy": Term(torch.stack([surprise, count]), ratio, config.cross_entropy_weight), "dice": dice}


def pseudo_dice(logits: Tensor, target: Target, outputs: Sequence[int], *, regions: bool) -> Term:
    """Hard Dice of each of those outputs, pooled over all patches. NaN for one that is neither there nor predicted."""
    return Term(hard_counts(logits, target, regions=regions)[:, list(outputs)], lambda n: 2 * n[0] / (n[1] + n[2]))


def hard_counts(logits: Tensor, target: Target, *, regions: bool) -> Tensor:
    """Shape (4, outputs): the voxels that are shared, predicted, true, and counted at all."""
    logits = logits.flatten(2)
    if regions:
        predicted = logits > 0
    else:
        predicted = logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1], device=logits.device)[:, None]
    valid = target.counted.flatten(2) > 0.5
    predicted, truth = predicted & valid, (target.values.flatten(2) > 0.5) & valid
    return torch.stack([mask.sum((0, 2)) for mask in (predicted & truth, predicted, truth, valid.expand_as(truth))])


def soft_dice(overlaps: Tensor) -> Tensor:
    return (2 * overlaps[0] + _SMOOTHING) / (overlaps[1] + _SMOOTHING)
