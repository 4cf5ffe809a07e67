"""The collectives. With one process they do nothing."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, distributed

from segwright.errors import TrainingError


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world: int = 1
    control: Any = None
    """A group on the hosts, for single numbers. It needs no GPU to be idle, and may wait for hours."""

    def __deepcopy__(self, memo: object) -> "Ranks":
        """A layer that is copied stays in its group."""
        return self

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        """Until every rank has come this far."""
        self.highest(0)

    def highest(self, value: float) -> float:
        if self.world == 1:
            return value
        return _reduced(
            torch.tensor(value, dtype=torch.float64), op=distributed.ReduceOp.MAX, group=self.control
        ).item()

    def pool(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Totals over all ranks, in one message. Gradients flow to this rank's own share of each."""
        if self.world == 1:
            return dict(sums)
        totals = _added([value.detach().double() for value in sums.values()])
        return {
            name: total.to(own.dtype) + (own - own.detach())
            for (name, own), total in zip(sums.items(), totals, strict=True)
        }

    def summed(self, values: Tensor) -> Tensor:
        """A total that each rank goes on to use in its own way, so its gradient is a total too."""
        return _Summed.apply(values)

    @torch.no_grad()
    def take_first(self, tensors: Collection[Tensor]) -> None:
        """Gives every rank the first one's values, in place."""
        if self.world > 1:
            for tensor, first in zip(tensors, _added([t.double() * self.writes for t in tensors]), strict=True):
                tensor.copy_(first)

    def add_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Every rank differentiated the same pooled loss through its own samples, so the gradient is their sum."""
        if self.world > 1:
            each, gradients = list(parameters), []
            used = _reduced(torch.tensor([p.grad is not None for p in each], dtype=torch.int32), group=self.control)
            for parameter in compress(each, used.tolist()):  # a branch may have run on only some ranks, or on none
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients.append(parameter.grad)
            torch._foreach_copy_(gradients, _added(gradients))


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return _reduced(values.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _reduced(gradient.clone(memory_format=torch.contiguous_format))


def _added(tensors: list[Tensor]) -> list[Tensor]:
    parts = _reduced(torch.cat([tensor.flatten() for tensor in tensors])).split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _reduced(values: Tensor, **options: Any) -> Tensor:
    try:
        distributed.all_reduce(values, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise TrainingError(
            "Another rank has ended, or cannot be reached. The last checkpoint is intact, and the same command resumes."
        ) from error
    return values
