"""PyTorch's convolution and norm layers, run by the C kernels wherever these are faster.

The choice follows from shapes and the CPU's features alone, so results repeat bit for bit. The layers have PyTorch's
parameters and names, so stored networks do not depend on the kernels.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu_
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from segwright.kernels.bfloat16 import convolve_slices, is_autocast_on_cpu, needs_float32, suits_2d
from segwright.kernels.convolution import MAX_ROW_LENGTH, Convolution, Shape
from segwright.kernels.library import PANEL, can_launch
from segwright.kernels.norm import MAX_CHANNELS, normalise

_MIN_POSITIONS = 128  # a deep layer with fewer spends its time on reordering the weights
_TILES_PER_PASS = 6
MAX_SEPARATE_SAMPLES = 4  # more samples are normalised in one launch, which costs two more copies
_KERNEL_TRANSFORM_TILES = 8  # transforming the kernels takes as long as multiplying this many tiles
_TRANSFORM_CHANNELS = 16  # transforming a tile takes as long as multiplying it for this many more channels


class KernelLayer(nn.Module):
    """The forward pass that the four convolution layers share."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is not None:
            return super().forward(x, output_size)
        if is_autocast_on_cpu(x) and suits_2d(self, x):
            return convolve_slices(self, x)
        if is_autocast_on_cpu(x) and needs_float32(self, x):
            return _convolve_in_float32(self, x)
        convolution = choose_kernel(self, x, x.shape)
        if convolution is None:
            return super().forward(x)
        return convolution(x, self.weight, self.bias)  # type: ignore[arg-type]


def _convolve_in_float32(layer: Any, x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        x = x.float()
        convolution = choose_kernel(layer, x, x.shape)
        if convolution:
            y = convolution(x, layer.weight, layer.bias)
        else:
            bias = None if layer.bias is None else layer.bias.float()
            geometry = (layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding)
            y = torch.convolution(x, layer.weight.float(), bias, *geometry, layer.groups)
    return y.to(torch.get_autocast_dtype("cpu"))


class Conv2d(KernelLayer, nn.Conv2d):
    """`nn.Conv2d` on the C kernels."""


class Conv3d(KernelLayer, nn.Conv3d):
    """`nn.Conv3d` on the C kernels."""


class ConvTranspose2d(KernelLayer, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` on the C kernels."""


class ConvTranspose3d(KernelLayer, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` on the C kernels."""


def choose_kernel(layer: Any, x: Tensor, shape: Shape) -> Convolution | None:
    """Return how the C kernels should run a convolution layer on an input like `x`, or None if PyTorch should."""
    weight = layer.weight
    if not can_launch(x, weight, layer.bias) or x.ndim != weight.ndim:
        return None
    if layer.groups > 1 or max(layer.dilation) > 1 or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    extra = layer.output_padding if layer.transposed else None
    return _choose_for_shapes(shape, weight.shape, layer.stride, layer.padding, extra, torch.is_grad_enabled())


@lru_cache(maxsize=1024)
def _choose_for_shapes(
    shape: Shape, weight_shape: Shape, stride: Shape, padding: Shape, output_padding: Shape | None, is_training: bool
) -> Convolution | None:
    """Apply the rule. `output_padding` is None unless the convolution is transposed."""
    width, channels, *kernel = weight_shape
    growths = [size - 2 * margin for size, margin in zip(kernel, padding, strict=True)]
    if output_padding is None:
        output_size = [(n - growth) // step + 1 for n, growth, step in zip(shape[2:], growths, stride, strict=True)]
    else:
        width, channels = channels, width
        axes = zip(shape[2:], growths, stride, output_padding, strict=True)
        output_size = [(n - 1) * step + growth + extra for n, growth, step, extra in axes]
    if shape[1] != channels or min(output_size) < 1:
        return None  # PyTorch raises the error
    convolution = Convolution(
        samples=shape[0],
        channels=channels,
        width=width,
        input_size=tuple(shape[2:]),
        output_size=tuple(output_size),
        kernel=tuple(kernel),
        stride=stride,
        padding=padding,
        is_transposed=output_padding is not None,
    )
    # In prediction, a window's scores must not depend on how many others are in its batch.
    samples = shape[0] if is_training else 1
    positions = samples * math.prod(shape[2:] if convolution.is_transposed else output_size)
    direct_cost = positions * math.prod(weight_shape)
    if convolution.suits_winograd and _estimate_winograd_cost(convolution, samples) < direct_cost:
        return replace(convolution, uses_winograd=True)
    fits = math.prod(kernel) * max(channels, width) <= MAX_ROW_LENGTH
    return convolution if fits and positions >= _MIN_POSITIONS else None


def _estimate_winograd_cost(convolution: Convolution, samples: int) -> float:
    """Return the time of Winograd's method, in multiplications of a direct convolution."""
    axes = zip(convolution.input_size, convolution.kernel, strict=True)
    tiles = samples * math.prod(math.ceil(size / 4) if taps == 3 else size for size, taps in axes)
    tiles = math.ceil(tiles / _TILES_PER_PASS) * _TILES_PER_PASS + _KERNEL_TRANSFORM_TILES
    channels = math.ceil(convolution.channels / PANEL) * PANEL
    width = math.ceil(convolution.width / PANEL) * PANEL
    transforms = _TRANSFORM_CHANNELS / min(channels, width, 64)
    return tiles * 6 ** convolution.kernel.count(3) * channels * width * (1 + transforms)


def apply_convolution(layer: Any, x: Tensor, *, addend: Tensor | None = None, slope: float = 1) -> Tensor:
    """Return `leaky_relu(layer(x) + addend, slope)`, in one pass over the output where the kernels can do that."""
    convolution = choose_kernel(layer, x, x.shape) if can_launch(addend) and is_fusable(layer) else None
    if convolution:
        return convolution(x, layer.weight, layer.bias, addend, slope)
    y = layer(x)
    return activate(y if addend is None else y.add_(addend), slope)


def apply_to_concatenation(layer: Any, first: Tensor, second: Tensor, slope: float) -> Tensor | None:
    """Return `leaky_relu(layer(cat([first, second], 1)), slope)` without copying the inputs, if the kernels can."""
    if not (can_launch(first, second) and is_fusable(layer)) or torch.is_grad_enabled() or first.shape != second.shape:
        return None
    convolution = choose_kernel(layer, first, (len(first), 2 * first.shape[1], *first.shape[2:]))
    if convolution is None or not convolution.uses_winograd or first.shape[1] % PANEL or convolution.width % PANEL:
        return None
    return convolution.compute_joined_output(first, second, layer.weight, layer.bias, slope)


def apply_norm(layer: Any, x: Tensor, slope: float) -> Tensor:
    """Return `leaky_relu(layer(x), slope)`. Where no gradient is recorded, `x` may be overwritten."""
    if _suits_norm_kernel(layer, x):
        return normalise(layer, x, slope)
    is_instance_norm = isinstance(layer, _InstanceNorm) and layer.affine and not layer.track_running_stats
    if is_instance_norm and not x.is_cpu and _is_unmodified(layer):
        return activate(_normalise_instances(layer, x), slope)
    return activate(layer(x), slope)


def _normalise_instances(layer: Any, x: Tensor) -> Tensor:
    """Instance norm as batch norm, whose GPU kernels keep channels-last and 16 bits, which instance norm's do not."""

    def normalise_columns(table: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.native_batch_norm(table, weight, bias, None, None, True, 0, layer.eps)[0]

    rows = x.movedim(1, -1)
    samples, channels = x.shape[:2]
    if samples <= MAX_SEPARATE_SAMPLES:
        tables = [normalise_columns(table, layer.weight, layer.bias) for table in rows.flatten(1, -2)]
        y = torch.stack(tables) if samples > 1 else tables[0]
    else:
        table = rows.flatten(1, -2).transpose(0, 1).reshape(-1, samples * channels)
        y = normalise_columns(table, layer.weight.repeat(samples), layer.bias.repeat(samples))
        y = y.view(-1, samples, channels).transpose(0, 1).contiguous()
    return y.view(rows.shape).movedim(-1, 1)


def _suits_norm_kernel(layer: Any, x: Tensor) -> bool:
    if isinstance(layer, _BatchNorm):
        is_supported = layer.training and layer.track_running_stats and layer.momentum is not None
    else:
        is_supported = isinstance(layer, _InstanceNorm) and not layer.track_running_stats
    if not (is_supported and layer.affine and can_launch(x, layer.weight, layer.running_mean)):
        return False
    channels = layer.num_features
    fits = channels % PANEL == 0 and channels <= MAX_CHANNELS and x.shape[1] == channels
    return fits and x.shape[2:].numel() > 1 and _is_unmodified(layer)


def activate(x: Tensor, slope: float) -> Tensor:
    """Apply in place the leaky ReLU with that slope below 0. A slope of 1 changes nothing."""
    if slope == 1:
        return x
    return leaky_relu_(x, slope) if slope else x.relu_()


def is_fusable(layer: nn.Module) -> bool:
    """Return whether a layer is one of these convolutions, with nothing added to its call."""
    return isinstance(layer, KernelLayer) and _is_unmodified(layer)


def _is_unmodified(layer: nn.Module) -> bool:
    """Return whether calling the layer would run its class's `forward` and nothing else."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    return not any(hooks) and "forward" not in vars(layer)
