"""Batch and instance norm by the C kernels, fused with the activation that follows."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from segwright.kernels import library
from segwright.kernels.library import Job, memory_format

MAX_CHANNELS = 2048
"""As in norm.c."""
_MAX_RANGES = 32
_MIN_RANGE_ROWS = 256


class _NormJob(Job):
    """`struct norm` in norm.c."""

    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("input", "output", "weight", "bias", "moments", "sums")],
        *[(name, ctypes.c_void_p) for name in ("running_mean", "running_variance")],
        *[(name, ctypes.c_void_p) for name in ("gradient", "weight_gradient", "bias_gradient")],
        *[(name, ctypes.c_int64) for name in ("samples", "rows", "channels", "ranges")],
        *[(name, ctypes.c_double) for name in ("epsilon", "momentum", "slope")],
    )


def normalise(layer: Any, x: Tensor, slope: float) -> Tensor:
    """Return `leaky_relu(layer(x), slope)`. Where no gradient is recorded, `x` may be overwritten.

    The layer is an affine instance norm, or an affine batch norm in training, whose running statistics are updated.
    Its channels must be whole panels, and at most `MAX_CHANNELS`.
    """
    x = x.contiguous(memory_format=memory_format(x.ndim))
    samples = 1 if layer.track_running_stats else len(x)
    rows = x.numel() // (samples * layer.num_features)
    # The ranges do not follow from the threads, whose number would then change the rounding.
    ranges = min(1 << (rows // (2 * _MIN_RANGE_ROWS)).bit_length(), _MAX_RANGES)
    job = _NormJob(samples=samples, rows=rows, channels=layer.num_features, ranges=ranges)
    job.epsilon = layer.eps
    job.slope = slope
    job = job.bind(
        moments=x.new_empty(samples, 2, job.channels),
        sums=x.new_empty(samples, ranges, 2, job.channels, dtype=torch.float64),
        running_mean=layer.running_mean,
        running_variance=layer.running_var,
    )
    if layer.track_running_stats:
        job.momentum = layer.momentum
        layer.num_batches_tracked.add_(1)
    if torch.is_grad_enabled():
        return _Function.apply(x, layer.weight, layer.bias, job)
    _launch_passes("norm_sum", "norm_apply", job.bind(input=x, output=x, weight=layer.weight, bias=layer.bias))
    return x


class _Function(torch.autograd.Function):
    """A norm and its activation in PyTorch's graph. Only the input is kept for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, job: _NormJob) -> Tensor:
        y = library.allocate(x.shape)
        _launch_passes("norm_sum", "norm_apply", job.bind(input=x, output=y, weight=weight, bias=bias))
        context.save_for_backward(x, weight, bias)
        context.job = job
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = context.saved_tensors
        if torch.is_grad_enabled():  # the gradients will be differentiated too
            return *_record_gradients(x, weight, bias, gradient, context.job), None
        x_gradient = library.allocate(x.shape)
        weight_gradient = torch.empty_like(weight)
        bias_gradient = torch.empty_like(bias)
        job = context.job.bind(
            input=x,
            output=x_gradient,
            weight=weight,
            bias=bias,
            gradient=gradient.contiguous(memory_format=memory_format(x.ndim)),
            weight_gradient=weight_gradient,
            bias_gradient=bias_gradient,
        )
        _launch_passes("norm_sum_gradients", "norm_input_gradient", job)
        return x_gradient, weight_gradient, bias_gradient, None


def _record_gradients(x: Tensor, weight: Tensor, bias: Tensor, gradient: Tensor, job: _NormJob) -> tuple[Tensor, ...]:
    """Return the gradients by PyTorch's operators, which can themselves be differentiated."""

    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        table = x.movedim(1, -1).reshape(job.samples, job.rows, job.channels)
        variance, mean = torch.var_mean(table, 1, correction=0, keepdim=True)
        y = leaky_relu((table - mean) * (variance + job.epsilon).rsqrt() * weight + bias, job.slope)
        return y.view_as(x.movedim(1, -1)).movedim(-1, 1)

    return torch.autograd.functional.vjp(forward, (x, weight, bias), gradient, create_graph=True)[1]


def _launch_passes(summing: str, applying: str, job: _NormJob) -> None:
    library.launch(summing, job.samples * job.ranges, job)
    library.launch(applying, job.samples * job.ranges, job)
