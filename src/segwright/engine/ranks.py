"""Collective operations over a run's ranks, and batch norm over their samples. With one process they do nothing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm

from segwright.errors import TrainingError


@dataclass(frozen=True)
class Ranks:
    """This process's `rank` among the `world` processes of a run."""

    rank: int = 0
    world: int = 1
    control: Any = None
    """A CPU process group for small values. It does not wait for a GPU, and its timeout allows waiting for hours."""

    @property
    def is_main(self) -> bool:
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
        """Return the totals over all ranks, in one message. Gradients flow to this rank's part of each total."""
        if self.world == 1:
            return dict(sums)
        totals = _sum_all([value.detach().double() for value in sums.values()])
        pairs = zip(sums.items(), totals, strict=True)
        return {name: total.to(local.dtype) + (local - local.detach()) for (name, local), total in pairs}

    @torch.no_grad()
    def take_first(self, tensors: Collection[Tensor]) -> None:
        """Broadcast rank 0's values to every rank, in place."""
        if self.world > 1:
            for tensor, first in zip(tensors, _sum_all([t.double() * self.is_main for t in tensors]), strict=True):
                tensor.copy_(first)

    def add_gradients(self, parameters: Collection[Tensor]) -> None:
        """Sum the gradients over the ranks, each of which differentiated the pooled loss through its own samples."""
        if self.world == 1:
            return
        has_gradient = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)
        used = _all_reduce(has_gradient, group=self.control)
        gradients = []
        for parameter in compress(parameters, used.tolist()):  # a branch may have run on only some ranks, or on none
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        torch._foreach_copy_(gradients, _sum_all(gradients))


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce sum. Each rank uses the total differently, so the gradient is summed over ranks too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return _all_reduce(values.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _all_reduce(gradient.clone(memory_format=torch.contiguous_format))


def _sum_all(tensors: list[Tensor]) -> list[Tensor]:
    totals = _all_reduce(torch.cat([tensor.flatten() for tensor in tensors]))
    parts = totals.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _all_reduce(values: Tensor, **options: Any) -> Tensor:
    try:
        distributed.all_reduce(values, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        remedy = "The last checkpoint is intact, and the same command resumes."
        raise TrainingError(f"Another rank has ended, or cannot be reached. {remedy}") from error
    return values


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Return the model's batch norm layers."""
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def pool_batch_norms(model: nn.Module, ranks: Ranks) -> None:
    """Make the batch norms use the statistics of all ranks, keeping their names. `SyncBatchNorm` needs GPUs."""
    if ranks.world > 1:
        for norm in batch_norms(model):
            norm.forward = partial(_pooled_forward, norm)  # type: ignore[method-assign]


def _pooled_forward(norm: _BatchNorm, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = map(Tensor.double, torch.var_mean(exact, (0, *range(2, x.ndim)), correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, total, squares = _SumOverRanks.apply(x[:, 0].numel() * moments)
    mean = total / count
    variance = (squares / count - (total / count) ** 2).clamp_min(0)
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        with torch.no_grad():
            batches = norm.num_batches_tracked.add_(1)
            for stored, new in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
                stored.add_((new - stored) * (1 / batches if norm.momentum is None else norm.momentum))
    scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.to(exact.dtype).view(shape), exact, scale.to(exact.dtype).view(shape)).to(x.dtype)
