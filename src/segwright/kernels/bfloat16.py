"""Keep convolutions from the shapes at which oneDNN's bfloat16 gives wrong results, hangs or crashes."""

import math
from typing import Any

import torch
from torch import Tensor

_MAX_PLANE_VALUES = 150_000  # of input and output together. The gradient was seen to fail from about 210,000
_CHANNEL_BLOCK = 16


def is_autocast_on_cpu(x: Tensor) -> bool:
    """Return whether a convolution of `x` would run in oneDNN's 16 bits."""
    return x.is_cpu and torch.is_autocast_enabled("cpu")


def needs_float32(layer: Any, x: Tensor) -> bool:
    """Return whether the input is thinner than the kernel, or has planes too large for the weights' gradient."""
    return _is_thinner_than_kernel(layer, x) or _overflows_amx_gradient(layer, x)


def _is_thinner_than_kernel(layer: Any, x: Tensor) -> bool:
    axes = zip(x.shape[-len(layer.kernel_size) :], layer.kernel_size, layer.dilation, strict=True)
    return any(size <= dilation * (taps - 1) for size, taps, dilation in axes)


def _overflows_amx_gradient(layer: Any, x: Tensor) -> bool:
    """With AMX, a 3D gradient overruns its buffers once a plane no longer fits a thread's share of the cache."""
    if len(layer.kernel_size) != 3 or not torch.is_grad_enabled() or not torch.cpu._is_amx_tile_supported():
        return False
    steps = math.prod(layer.stride[1:])
    growth = steps if layer.transposed else 1 / steps
    rows, columns = x.shape[-2:]
    channels = _round_up(layer.in_channels) + growth * _round_up(layer.out_channels)
    return bool(rows * _round_up(columns) * channels > _MAX_PLANE_VALUES)


def _round_up(count: int) -> int:
    return math.ceil(count / _CHANNEL_BLOCK) * _CHANNEL_BLOCK


def suits_2d(layer: Any, x: Tensor) -> bool:
    """Return whether a 3D convolution treats each slice along the first axis by itself, and can do so in 16 bits."""
    is_flat = x.ndim == 5 and (layer.kernel_size[0], layer.stride[0], layer.padding[0]) == (1, 1, 0)
    return is_flat and not _is_thinner_than_kernel(layer, x)


def convolve_slices(layer: Any, x: Tensor) -> Tensor:
    """Apply a 3D layer that suits 2D as a 2D convolution. In channels-last, nothing is copied."""
    dtype = torch.get_autocast_dtype("cpu")
    slices = x.movedim(2, 1).flatten(0, 1).to(dtype)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    geometry = (layer.stride[1:], layer.padding[1:], layer.dilation[1:], layer.transposed, layer.output_padding[1:])
    y = torch.convolution(slices, layer.weight.squeeze(2).to(dtype), bias, *geometry, layer.groups)
    return y.unflatten(0, (len(x), -1)).movedim(1, 2)
