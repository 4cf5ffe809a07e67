"""Soft Dice and cross-entropy, for exclusive classes (softmax) or regions (sigmoid)."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from segwright.config import Config
from segwright.engine.terms import Term, ratio
from segwright.losses.basic import promote_to_float32
from segwright.sampling.batch import Target

_SMOOTHING = 1e-5


class LossConfig(Config):
    """The settings `loss.*`, which weigh Dice and cross-entropy."""

    dice: Literal["batch", "sample"] = "batch"
    """Whether overlaps are summed over the batch before they are divided."""
    dice_background: bool = False
    """Whether the background class counts in Dice. Regions have none."""
    dice_weight: NonNegativeFloat = 1.0
    cross_entropy_weight: NonNegativeFloat = 1.0
    exclusion_weight: NonNegativeFloat = 2.0
    """For labels that leave classes out: the weight of the Dice between each class and where it is known not to be."""
    exclusion_cross_entropy_weight: NonNegativeFloat = 0.0


def dice_and_cross_entropy(logits: Tensor, target: Target, config: LossConfig, *, regions: bool) -> dict[str, Term]:
    """Return the terms `cross_entropy` and `dice` (the negative mean Dice). Logits are (samples, outputs, ...)."""
    logits = promote_to_float32(logits).flatten(2)
    truth = target.values.flatten(2)
    weight = target.weight.flatten(2)
    weighted_truth = truth * weight
    if regions:
        probs = logits.sigmoid()
        total = (binary_cross_entropy_with_logits(logits, truth, reduction="none") * weight).sum()
        count = weight.expand_as(truth).sum()
    else:
        log_probs = logits.log_softmax(1)
        probs = log_probs.exp()
        total = -(log_probs * weighted_truth).sum()
        count = weighted_truth.sum()
    overlaps = torch.stack([(probs * weighted_truth).sum(2), (probs * weight).sum(2) + weighted_truth.sum(2)])
    if not (regions or config.dice_background):
        overlaps = overlaps[..., 1:]
    return {
        "cross_entropy": Term(torch.stack([total, count]), ratio, config.cross_entropy_weight),
        "dice": dice_loss(overlaps, lambda sums: soft_dice(sums).mean(-1), config),
    }


def dice_loss(overlaps: Tensor, mean_dice: Callable[[Tensor], Tensor], config: LossConfig) -> Term:
    """Return the negative Dice, per batch or averaged over samples, from overlaps shaped (sums, samples, classes)."""
    if config.dice == "batch":
        return Term(overlaps.sum(1), lambda sums: -mean_dice(sums), config.dice_weight)
    dice = mean_dice(overlaps)
    return Term(torch.stack([-dice.sum(), dice.new_full((), len(dice))]), ratio, config.dice_weight)


def soft_dice(overlaps: Tensor) -> Tensor:
    """Return Dice from the intersection `overlaps[0]` and the sum of both sizes `overlaps[1]`."""
    return (2 * overlaps[0] + _SMOOTHING) / (overlaps[1] + _SMOOTHING)


def pseudo_dice(logits: Tensor, target: Target, outputs: Sequence[int], *, regions: bool) -> Term:
    """Return the hard Dice of each output, pooled over all patches, or NaN if neither present nor predicted.

    The term's sums are the numbers of overlapping, predicted, true and valid voxels, shaped (4, outputs).
    """
    logits = logits.flatten(2)
    if regions:
        predicted = logits > 0
    else:
        predicted = logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1], device=logits.device)[:, None]
    valid = target.counted.flatten(2) > 0.5
    predicted = predicted & valid
    truth = (target.values.flatten(2) > 0.5) & valid
    counts = torch.stack([mask.sum((0, 2)) for mask in (predicted & truth, predicted, truth, valid.expand_as(truth))])
    return Term(counts[:, list(outputs)], lambda n: 2 * n[0] / (n[1] + n[2]))
