"""Losses and metrics as functions of sums, so that they pool exactly over ranks and over batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segwright.sampling.batch import Batch


@dataclass(frozen=True)
class Term:
    """One loss or metric: sums over a batch, and the function that turns them into its value."""

    sums: Tensor
    """Additive statistics: adding the sums of two batches gives the sums of the combined batch."""
    value: Callable[[Tensor], Tensor]
    """The function from the pooled sums to a scalar loss, or to a metric of any shape."""
    weight: float = 1.0


Objective = Callable[[nn.Module, Batch], Mapping[str, Term]]
"""A function that runs the forward pass on a batch, and returns its terms by name."""


def ratio(sums: Tensor) -> Tensor:
    """Return the mean from (total, count). With a count of 0 it is 0."""
    return sums[0] / sums[1].clamp_min(1e-8)


def combine_terms(terms: Sequence[Term], weight: float = 1.0) -> Term:
    """Return one term whose value is the weighted sum of several scalar terms."""

    def value(sums: Tensor) -> Tensor:
        parts = sums.split([term.sums.numel() for term in terms])
        values = [term.weight * term.value(part.view_as(term.sums)) for term, part in zip(terms, parts, strict=True)]
        return torch.stack(values).sum()

    return Term(torch.cat([term.sums.flatten() for term in terms]), value, weight)
