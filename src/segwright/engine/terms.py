"""Losses and metrics as functions of sums, so that they pool exactly over ranks and over batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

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
