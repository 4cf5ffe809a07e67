"""The losses of pre-training."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from segwright.engine.terms import Term
from segwright.losses.basic import weighted_mean
from segwright.sampling.batch import Target


def masked_loss(predicted: Tensor, hidden: Target) -> Term:
    """Return the squared error of the hidden patches, or the cross-entropy of the hidden words."""
    if hidden.values.is_floating_point():
        return weighted_mean(((predicted.float() - hidden.values) ** 2).mean(-1, keepdim=True), hidden.weight)
    return weighted_mean(cross_entropy(predicted.float(), hidden.values, reduction="none"), hidden.weight)


def feature_loss(student: Tensor, teacher: Tensor, attended: Tensor | None) -> Term:
    """Return the squared distance between features shaped (samples, tokens, channels), over the attended tokens."""
    errors = ((student.float() - teacher.detach().float()) ** 2).mean(-1)
    return weighted_mean(errors, torch.ones_like(errors) if attended is None else attended.float())
