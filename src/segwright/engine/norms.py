"""Batch norm over the samples of all ranks. PyTorch's own runs only on GPUs."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from segwright.engine.ranks import Ranks


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def pool_batch_norms(model: nn.Module, ranks: Ranks) -> None:
    """So that several ranks train as one process would. Names and stored weights stay as they are."""
    for norm in batch_norms(model) if ranks.world > 1 else ():
        norm.forward = partial(_pooled, norm, ranks)  # type: ignore[method-assign]


def _pooled(norm: _BatchNorm, ranks: Ranks, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = (part.double() for part in torch.var_mean(exact, (0, *range(2, x.ndim)), correction=0))
    count, total, squares = ranks.summed(
        x[:, 0].numel() * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    )
    mean, variance = total / count, (squares / count - (total / count) ** 2).clamp_min(0)
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        with torch.no_grad():
            seen = norm.num_batches_tracked.add_(1)
            for stored, new in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
                stored.add_((new - stored) * (1 / seen if norm.momentum is None else norm.momentum))
    scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - mean * scale
    shift, scale = (part.to(exact.dtype).view(-1, *[1] * (x.ndim - 2)) for part in (shift, scale))
    return torch.addcmul(shift, exact, scale).to(x.dtype)
