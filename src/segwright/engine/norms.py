"""Batch norm over the samples of all ranks. PyTorch's own runs only on GPUs."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from segwright.engine.ranks import Ranks, SumOverRanks


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Return the model's batch norm layers."""
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def pool_batch_norms(model: nn.Module, ranks: Ranks) -> None:
    """Make the batch norms use the statistics of all ranks. Names and stored weights stay as they are."""
    if ranks.world > 1:
        for norm in batch_norms(model):
            norm.forward = partial(_pooled_forward, norm)  # type: ignore[method-assign]


def _pooled_forward(norm: _BatchNorm, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = map(Tensor.double, torch.var_mean(exact, (0, *range(2, x.ndim)), correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, total, squares = SumOverRanks.apply(x[:, 0].numel() * moments)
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
