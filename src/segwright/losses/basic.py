"""The weighted mean on which most losses are built, mean squared error, and cross-entropy."""

import torch
from torch import Tensor

from segwright.engine.terms import Term, ratio
from segwright.sampling.batch import Target


def promote_to_float32(logits: Tensor) -> Tensor:
    """Return the logits contiguous, and in float32 unless their type has higher precision."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32), memory_format=torch.contiguous_format)


def weighted_mean(errors: Tensor, weight: Tensor, scale: float = 1.0) -> Term:
    """Return the loss term `scale * sum(errors * weight) / sum(weight)`, which is 0 if all weights are 0."""
    return Term(torch.stack([(errors * weight).sum(), weight.sum()]), ratio, scale)


def squared_error(predicted: Tensor, target: Target) -> Term:
    """Return the mean squared error of a prediction that has the target's shape."""
    return weighted_mean((promote_to_float32(predicted) - target.values) ** 2, target.weight)


def cross_entropy(logits: Tensor, target: Target) -> Term:
    """Return the mean cross-entropy of logits against soft class targets, both shaped (samples, classes, ...)."""
    return weighted_mean(-promote_to_float32(logits).log_softmax(1) * target.values, target.weight)
