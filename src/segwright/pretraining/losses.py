"""The masked task's loss, and the distance from a teacher's features."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from segwright.engine.terms import Term, ratio
from segwright.sampling.batch import Target


def masked_loss(predicted: Tensor, hidden: Target) -> Term:
    """Over the chosen words, or the hidden patches. With none it is 0."""
    if hidden.values.is_floating_point():
        each = ((predicted.float() - hidden.values) ** 2).mean(-1, keepdim=True)
    else:
        each = cross_entropy(predicted.float(), hidden.values, reduction="none")
    return Term(torch.stack([(each * hidden.weight).sum(), hidden.weight.sum()]), ratio)


def feature_loss(student: Tensor, teacher: Tensor, attended: Tensor | None) -> Term:
    each = ((student.float() - teacher.detach().float()) ** 2).mean(-1)
    weight = torch.ones_like(each) if attended is None else attended.float()
    return Term(torch.stack([(each * weight).sum(), weight.sum()]), ratio)
