"""Losses and metrics as functions of sums, so that they pool exactly over ranks and over batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segwright.sampling.batch import Batch


@dataclass(frozen=True)
class Term:
    sums: Tensor
    """Additive: those of two batches add up to those of both together."""
    value: Callable[[Tensor], Tensor]
    """From the pooled sums to a scalar loss, or to a metric of any shape."""
    weight: float = 1.0


Objective = Callable[[nn.Module, Batch], Mapping[str, Term]]
"""Runs the forward pass, and names what it measured."""


def ratio(sums: Tensor) -> Tensor:
    """The mean from (total, count). With a count of 0 it is 0."""
    return sums[0] / sums[1].clamp_min(1e-8)


def combined(terms: Sequence[Term], weight: float = 1.0) -> Term:
    """Several scalar terms as one, whose value is their weighted sum."""

    def value(sums: Tensor) -> Tensor:
        parts = sums.split([term.sums.numel() for term in terms])
        return torch.stack(
            [t.weight * t.value(part.view_as(t.sums)) for t, part in zip(terms, parts, strict=True)]
        ).sum()

    return Term(torch.cat([term.sums.flatten() for term in terms]), value, weight)
