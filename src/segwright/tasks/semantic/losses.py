"""The marginal and exclusion losses, for labels that leave some exclusive classes out (Shi and others, 2021)."""

import torch
from torch import Tensor

from segwright.engine.terms import Term
from segwright.losses.basic import promote_to_float32, weighted_mean
from segwright.losses.dice_ce import LossConfig, dice_loss, soft_dice
from segwright.sampling.batch import Target


def marginal_and_exclusion(logits: Tensor, target: Target, config: LossConfig) -> dict[str, Term]:
    """Return the loss terms for labels in which 0 stands for the background or any undrawn class.

    A sample in which every class is drawn gets plain Dice and cross-entropy.
    """
    assert target.undrawn is not None
    log_scores = promote_to_float32(logits).flatten(2).log_softmax(1)
    scores = log_scores.exp()
    truth = target.values.flatten(2)
    weight = target.weight.flatten(2)
    undrawn = target.undrawn.flatten(2)
    is_partial = undrawn.amax(1, keepdim=True)

    in_background = undrawn.clone()
    in_background[:, 0] = 1
    log_background = (log_scores + in_background.log()).logsumexp(1, keepdim=True)
    log_likelihood = truth[:, :1] * log_background + (truth[:, 1:] * log_scores[:, 1:]).sum(1, keepdim=True)
    terms = {"cross_entropy": weighted_mean(-log_likelihood, weight, config.cross_entropy_weight)}

    drawn = weight * (1 - undrawn)
    drawn[:, :1] *= 1 - is_partial
    first_class = 0 if config.dice_background else 1
    terms["dice"] = dice_loss(_overlaps(scores, truth, drawn, drawn)[..., first_class:], _mean_dice, config)

    excluded = (1 - truth - truth[:, :1] * undrawn).clamp_min(0)
    weight = weight * is_partial
    if config.exclusion_weight:
        sums = _overlaps(scores, excluded, weight, excluded * weight)[..., 1:].sum(1)
        terms["exclusion"] = Term(sums, _mean_dice, config.exclusion_weight)
    if config.exclusion_cross_entropy_weight:
        errors = excluded * scores.log1p()
        terms["exclusion_cross_entropy"] = weighted_mean(errors, weight, config.exclusion_cross_entropy_weight)
    return terms


def _overlaps(scores: Tensor, truth: Tensor, weight: Tensor, evidence: Tensor) -> Tensor:
    """Return Dice's two sums and one that is 0 where a class does not count, shaped (3, samples, classes)."""
    weighted = truth * weight
    return torch.stack([(scores * weighted).sum(2), (scores * weight).sum(2) + weighted.sum(2), evidence.sum(2)])


def _mean_dice(sums: Tensor) -> Tensor:
    counts = sums[2] > 0
    return (soft_dice(sums) * counts).sum(-1) / counts.sum(-1).clamp_min(1)
