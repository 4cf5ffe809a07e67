"""Collective operations over the ranks of a distributed run. With one process they do nothing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, distributed

from segwright.errors import TrainingError


@dataclass(frozen=True)
class Ranks:
    """This process's `rank` among the `world` processes of a run."""

    rank: int = 0
    world: int = 1
    control: Any = None
    """A group on the hosts, for single numbers. It needs no GPU to be idle, and may wait for hours."""

    @property
    def writes(self) -> bool:
        """Whether this is the rank that writes files."""
        return self.rank == 0

    def wait(self) -> None:
        """Wait until every rank has come this far."""
        self.highest(0)

    def highest(self, value: float) -> float:
        """Return the maximum of the value over all ranks."""
        if self.world == 1:
            return value
        values = torch.tensor(value, dtype=torch.float64)
        return _all_reduce(values, op=distributed.ReduceOp.MAX, group=self.control).item()

    def pool(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the totals over all ranks, in one message. Gradients flow to this rank's share of each."""
        if self.world == 1:
            return dict(sums)
        totals = _sum_all([value.detach().double() for value in sums.values()])
        return {
            name: total.to(local.dtype) + (local - local.detach())
            for (name, local), total in zip(sums.items(), totals, strict=True)
        }

    @torch.no_grad()
    def take_first(self, tensors: Collection[Tensor]) -> None:
        """Give every rank the first rank's values, in place."""
        if self.world > 1:
            for tensor, first in zip(tensors, _sum_all([t.double() * self.writes for t in tensors]), strict=True):
                tensor.copy_(first)

    def add_gradients(self, parameters: Collection[Tensor]) -> None:
        """Sum the gradients over the ranks, each of which differentiated the pooled loss through its own samples."""
        if self.world == 1:
            return
        used = _all_reduce(
            torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32), group=self.control
        )
        gradients = []
        for parameter in compress(parameters, used.tolist()):  # a branch may have run on only some ranks, or on none
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        torch._foreach_copy_(gradients, _sum_all(gradients))


class SumOverRanks(torch.autograd.Function):
    """A total that each rank then uses in its own way, so that its gradient is a total too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return _all_reduce(values.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _all_reduce(gradient.clone(memory_format=torch.contiguous_format))


def _sum_all(tensors: list[Tensor]) -> list[Tensor]:
    parts = _all_reduce(torch.cat([tensor.flatten() for tensor in tensors])).split(
        [tensor.numel() for tensor in tensors]
    )
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _all_reduce(values: Tensor, **options: Any) -> Tensor:
    try:
        distributed.all_reduce(values, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise TrainingError(
            "Another rank has ended, or cannot be reached. The last checkpoint is intact, and the same command resumes."
        ) from error
    return values
