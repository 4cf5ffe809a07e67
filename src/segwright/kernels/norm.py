"""Batch and instance norm by the C kernels, fused with the activation that follows."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from segwright.kernels import library
from segwright.kernels.library import Job, memory_format

MAX_CHANNELS = 2048
_MAX_RANGES = 64
_MIN_RANGE_ROWS = 512


class _NormJob(Job):
    """`struct norm` in norm.c."""

    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("input", "gradient", "output", "weight", "bias", "moments", "sums")],
        *[(name, ctypes.c_int64) for name in ("rows", "channels", "ranges")],
        *[(name, ctypes.c_double) for name in ("epsilon", "slope")],
    )


def normalise(
    x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, slope: float, *, per_sample: bool
) -> tuple[Tensor, Tensor]:
    """Return `leaky_relu(norm(x), slope)`, and the means and variances, shaped (samples or 1, 2, channels).

    The channels must be whole panels, and at most `MAX_CHANNELS`. Where no gradient is recorded, `x` is overwritten.
    """
    x = x.contiguous(memory_format=memory_format(x.ndim))
    samples = len(x) if per_sample else 1
    if torch.is_grad_enabled():
        return _Norm.apply(x, weight, bias, epsilon, slope, samples)
    return x, _forward(x, x, weight, bias, epsilon, slope, samples)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, slope: float, samples: int
    ) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(x)
        moments = _forward(x, y, weight, bias, epsilon, slope, samples)
        context.save_for_backward(x, weight, bias, moments)
        context.mark_non_differentiable(moments)
        context.epsilon = epsilon
        context.slope = slope
        return y, moments

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, moments = context.saved_tensors
        gradient = gradient.contiguous(memory_format=memory_format(x.ndim))
        x_gradient = torch.empty_like(x)
        fields = {"gradient": gradient, "output": x_gradient, "epsilon": context.epsilon, "slope": context.slope}
        sums = _run_passes(("norm_sum_gradients", "norm_input_gradient"), x, weight, bias, moments, fields).sum(1)
        weight_gradient = (sums[:, 1] * (moments[:, 1] + context.epsilon).rsqrt()).sum(0)
        return x_gradient, weight_gradient.float(), sums[:, 0].sum(0).float(), None, None, None


def _forward(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, epsilon: float, slope: float, samples: int) -> Tensor:
    moments = x.new_empty(samples, 2, x.shape[1])
    _run_passes(("norm_sum", "norm_apply"), x, weight, bias, moments, {"output": y, "epsilon": epsilon, "slope": slope})
    return moments


def _run_passes(
    functions: tuple[str, str], x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, fields: dict[str, Any]
) -> Tensor:
    """Run a kernel that sums and one that uses the sums, and return them, shaped (samples, ranges, 2, channels)."""
    samples, _, channels = moments.shape
    rows = x.numel() // (samples * channels)
    ranges = min(2 * (rows // (2 * _MIN_RANGE_ROWS)) or 1, _MAX_RANGES)  # not by threads, which would change the bits
    sums = x.new_empty(samples, ranges, 2, channels, dtype=torch.float64)
    tensors = {"input": x, "weight": weight.contiguous(), "bias": bias.contiguous(), "moments": moments, "sums": sums}
    job = _NormJob(rows=rows, channels=channels, ranges=ranges, **tensors, **fields)
    for function in functions:
        library.launch(function, samples * ranges, job)
    return sums
