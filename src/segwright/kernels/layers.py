"""PyTorch's convolution and norm layers, run by the C kernels wherever these are faster.

The choice follows from shapes and the CPU's features alone, so results repeat bit for bit. The layers have PyTorch's
parameters and names, so stored networks do not depend on the kernels.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu_
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from segwright.kernels.convolution import MAX_ROW_LENGTH, Geometry, convolve
from segwright.kernels.library import PANEL, can_launch
from segwright.kernels.norm import MAX_CHANNELS, normalise

_MIN_CHANNELS = 8  # for a network's first layer, copying the voxels costs more than multiplying them
_MIN_POSITIONS = 128  # for a deep layer with fewer, reordering the weights does
_TILES_PER_PASS = 6
_KERNEL_TRANSFORM_TILES = 8  # transforming the kernels takes as long as multiplying this many tiles
_TRANSFORM_CHANNELS = 16  # transforming a tile takes as long as multiplying it for this many more channels


class _Convolution(nn.Module):
    """The forward pass that the four convolution layers share."""

    def forward(self, x: Tensor) -> Tensor:
        geometry = choose_kernel(self, x)
        if geometry is None:
            return super().forward(x)
        return convolve(x, self.weight, self.bias, geometry)  # type: ignore[arg-type]


class Conv2d(_Convolution, nn.Conv2d):
    """`nn.Conv2d` on the C kernels."""


class Conv3d(_Convolution, nn.Conv3d):
    """`nn.Conv3d` on the C kernels."""


class ConvTranspose2d(_Convolution, nn.ConvTranspose2d):  # type: ignore[misc]
    """`nn.ConvTranspose2d` on the C kernels."""


class ConvTranspose3d(_Convolution, nn.ConvTranspose3d):  # type: ignore[misc]
    """`nn.ConvTranspose3d` on the C kernels."""


def choose_kernel(layer: Any, x: Tensor) -> Geometry | None:
    """Return how the C kernels should run a convolution layer on `x`, or None if PyTorch should."""
    if not can_launch(x, layer.weight, layer.bias):
        return None
    is_plain = layer.groups == max(layer.dilation) == 1 and layer.padding_mode == "zeros"
    if not is_plain or isinstance(layer.padding, str) or x.ndim != layer.weight.ndim or x.shape[1] != layer.in_channels:
        return None
    geometry = Geometry.of(layer, tuple(x.shape[2:]))
    if min(geometry.output_size) < 1:
        return None  # PyTorch raises the error
    # In prediction, a window's scores must not depend on how many others are in its batch.
    samples = len(x) if torch.is_grad_enabled() else 1
    taps = math.prod(geometry.kernel)
    positions = samples * math.prod(geometry.input_size if layer.transposed else geometry.output_size)
    direct_cost = positions * taps * layer.in_channels * layer.out_channels
    if geometry.suits_winograd and _estimate_winograd_cost(layer, geometry, samples) < direct_cost:
        return replace(geometry, uses_winograd=True)
    fits = taps * max(layer.in_channels, layer.out_channels) <= MAX_ROW_LENGTH
    return geometry if fits and layer.in_channels >= _MIN_CHANNELS and positions >= _MIN_POSITIONS else None


def _estimate_winograd_cost(layer: Any, geometry: Geometry, samples: int) -> float:
    """Return the time of Winograd's method, in multiplications of a direct convolution."""
    axes = zip(geometry.input_size, geometry.kernel, strict=True)
    tiles = samples * math.prod(math.ceil(size / 4) if taps == 3 else size for size, taps in axes)
    tiles = math.ceil(tiles / _TILES_PER_PASS) * _TILES_PER_PASS + _KERNEL_TRANSFORM_TILES
    inputs, outputs = (math.ceil(count / PANEL) * PANEL for count in (layer.in_channels, layer.out_channels))
    return tiles * 6 ** geometry.kernel.count(3) * inputs * outputs * (1 + _TRANSFORM_CHANNELS / min(inputs, outputs, 64))


def apply_convolution(layer: Any, x: Tensor, *, addend: Tensor | None = None, slope: float = 1) -> Tensor:
    """Return `leaky_relu(layer(x) + addend, slope)`, in one pass over the output where the kernels can do that."""
    is_fusable = isinstance(layer, _Convolution) and _is_unmodified(layer) and can_launch(addend)
    geometry = choose_kernel(layer, x) if is_fusable else None
    if geometry:
        return convolve(x, layer.weight, layer.bias, geometry, addend, slope)
    y = layer(x)
    return activate(y if addend is None else y.add_(addend), slope)


def apply_norm(layer: Any, x: Tensor, slope: float) -> Tensor:
    """Return `leaky_relu(layer(x), slope)`. `x` may be overwritten."""
    per_sample = isinstance(layer, _InstanceNorm) and not layer.track_running_stats
    per_batch = isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats and layer.momentum
    if not ((per_sample or per_batch) and layer.affine and _is_unmodified(layer) and can_launch(x, layer.weight)):
        return activate(layer(x), slope)
    channels = layer.num_features
    count = x.numel() // channels // (len(x) if per_sample else 1)
    if channels % PANEL or channels > MAX_CHANNELS or x.shape[1] != channels or count == 1:
        return activate(layer(x), slope)
    y, moments = normalise(x, layer.weight, layer.bias, layer.eps, slope, per_sample=per_sample)
    if per_batch:
        layer.running_mean.lerp_(moments[0, 0], layer.momentum)
        layer.running_var.lerp_(moments[0, 1] * (count / (count - 1)), layer.momentum)
        layer.num_batches_tracked.add_(1)
    return y


def activate(x: Tensor, slope: float) -> Tensor:
    """Apply in place the leaky ReLU with that slope below 0. A slope of 1 changes nothing."""
    if slope == 1:
        return x
    return leaky_relu_(x, slope) if slope else x.relu_()


def _is_unmodified(layer: nn.Module) -> bool:
    """Return whether calling the layer would run its class's `forward` and nothing else."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    return not any(hooks) and "forward" not in vars(layer)
