"""The marginal and exclusion losses, for labels that leave some exclusive classes out (Shi and others, 2021)."""

import torch
from torch import Tensor

from segwright.engine.terms import Term, ratio
from segwright.losses.dice_ce import LossConfig, soft_dice
from segwright.losses.marks import at_least_float32
from segwright.sampling.batch import Target


def marginal_and_exclusion(logits: Tensor, target: Target, config: LossConfig) -> dict[str, Term]:
    """The label 0 stands for the background or any undrawn class. A sample with none gets the plain loss."""
    logits = at_least_float32(logits)
    assert target.undrawn is not None
    log_scores, truth = logits.flatten(2).log_softmax(1), target.values.flatten(2)
    weight, undrawn = target.weight.flatten(2), target.undrawn.flatten(2)
    scores, is_partial = log_scores.exp(), undrawn.amax(1, keepdim=True)

    hidden = undrawn.clone()
    hidden[:, 0] = 1
    log_rest = (log_scores + hidden.log()).logsumexp(1, keepdim=True)
    surprise = -((truth[:, :1] * log_rest + (truth[:, 1:] * log_scores[:, 1:]).sum(1, keepdim=True)) * weight).sum()
    cross_entropy = Term(torch.stack([surprise, weight.sum()]), ratio, config.cross_entropy_weight)

    counted = weight * (1 - undrawn)
    counted[:, :1] *= 1 - is_partial
    overlaps = _overlaps(scores, truth, counted, counted)[..., int(not config.dice_background) :]
    if config.dice == "batch":
        dice = Term(overlaps.sum(1), lambda sums: -_mean_dice(sums), config.dice_weight)
    else:
        each = _mean_dice(overlaps)
        dice = Term(torch.stack([-each.sum(), each.new_full((), len(each))]), ratio, config.dice_weight)

    terms = {"cross_entropy": cross_entropy, "dice": dice}
    wrong, weight = (1 - truth - truth[:, :1] * undrawn).clamp_min(0), weight * is_partial
    if config.exclusion_weight:
        sums = _overlaps(scores, wrong, weight, wrong * weight)[..., 1:].sum(1)
        terms["exclusion"] = Term(sums, _mean_dice, config.exclusion_weight)
    if config.exclusion_cross_entropy_weight:
        sums = torch.stack([(wrong * scores.log1p() * weight).sum(), weight.sum()])
        terms["exclusion_cross_entropy"] = Term(sums, ratio, config.exclusion_cross_entropy_weight)
    return terms


def _overlaps(scores: Tensor, truth: Tensor, weight: Tensor, evidence: Tensor) -> Tensor:
    """Shape (3, samples, classes): Dice's two sums, and one that is 0 where a class does not count."""
    weighted = truth * weight
    return torch.stack([(scores * weighted).sum(2), (scores * weight).sum(2) + weighted.sum(2), evidence.sum(2)])


def _mean_dice(sums: Tensor) -> Tensor:
    counts = sums[2] > 0
    return (soft_dice(sums) * counts).sum(-1) / counts.sum(-1).clamp_min(1)
