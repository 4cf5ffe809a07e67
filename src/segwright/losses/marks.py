"""The losses of counting, detection and classification."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from segwright.engine.terms import Term, ratio
from segwright.sampling.batch import Target


def at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32), memory_format=torch.contiguous_format)


def squared_error(predicted: Tensor, target: Target) -> Term:
    return Term(torch.stack([((predicted - target.values) ** 2 * target.weight).sum(), target.weight.sum()]), ratio)


def counts(density: Tensor, target: Target) -> Tensor:
    """Shape (2, samples): the predicted, and the true."""
    return torch.stack([(each * (target.weight > 0.5)).flatten(1).sum(1) for each in (density, target.values)])


def count_error(found: Tensor) -> Term:
    """The sum over the samples of the squared difference."""
    return Term(((found[0] - found[1]) ** 2).sum()[None], lambda sums: sums[0])


def centre_focal(logits: Tensor, heat: Target) -> Term:
    """CenterNet's: a false alarm costs less the nearer it lies to a centre. It is the mean over the objects."""
    scores, is_centre = logits.sigmoid(), heat.values == 1
    hits = (1 - scores) ** 2 * logsigmoid(logits)
    alarms = (1 - heat.values) ** 4 * scores**2 * logsigmoid(-logits)
    sums = torch.stack([-(torch.where(is_centre, hits, alarms) * heat.weight).sum(), (is_centre * heat.weight).sum()])
    return Term(sums, lambda pooled: pooled[0] / pooled[1].clamp_min(1))


def box_error(predicted: Tensor, target: Target) -> Term:
    sums = torch.stack([((predicted - target.values).abs() * target.weight).sum(), target.weight.sum()])
    return Term(sums, lambda pooled: pooled[0] / pooled[1].clamp_min(1))


def class_cross_entropy(logits: Tensor, target: Target) -> Term:
    return Term(
        torch.stack([-(logits.log_softmax(1) * target.values * target.weight).sum(), target.weight.sum()]), ratio
    )
