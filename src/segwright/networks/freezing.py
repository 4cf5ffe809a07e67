"""Rebuild a trained network for fast prediction. It then returns the same outputs, but cannot be trained."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.utils.fusion import fuse_conv_bn_eval

from segwright.engine.hardware import TYPES, Precision, move_network
from segwright.networks.blocks import ConvBlock

# Winograd's transforms, from Lavin and Gray (2016), for the points 0, 1, -1, 2, -2 and infinity.
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_OUTPUT_TRANSFORM = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_MAX_VALUES_AT_ONCE = 2**19  # per mixture, so that all six stay in the processor's cache
_MIN_WINOGRAD_WIDTH = 24  # with fewer channels, the mixing costs as much as it saves


def freeze(network: nn.Module, device: torch.device, precision: Precision, batch_statistics: bool = False) -> nn.Module:
    """Change a network in evaluation mode into its fastest form, to run under autocast in that precision.

    With `batch_statistics`, batch norm uses each sample's own statistics.
    """
    for block in list(network.modules()):
        if not isinstance(block, ConvBlock) or isinstance(block.norm, nn.GroupNorm | nn.Identity):
            continue
        if isinstance(block.norm, nn.BatchNorm2d | nn.BatchNorm3d) and not batch_statistics:
            block.conv = fuse_conv_bn_eval(block.conv, block.norm)
            block.norm = nn.Identity()
        else:
            block.conv.bias = None  # the norm would subtract it
            block.norm = _InstanceNorm(block.norm)
        conv = block.conv
        is_plain = conv.kernel_size == (3, 3, 3) and conv.stride == conv.dilation == (1, 1, 1) and conv.groups == 1
        if device.type == "cpu" and precision == "fp32" and is_plain and conv.in_channels >= _MIN_WINOGRAD_WIDTH:
            block.conv = Winograd(conv)
        block.conv.to(TYPES[precision])  # once, where autocast would do it at each call
    return move_network(network.eval(), device)


class _InstanceNorm(nn.Module):
    """In-place, channels-last instance norm. PyTorch's version copies to channels-first, and the next layer back."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).contiguous()
        # The CPU's kernel adds a column up in single precision. Many short columns keep that exact on large patches.
        columns = math.gcd(math.prod(x.shape[1:-1]), 64)
        table = x.view(len(x), -1, columns, x.shape[-1])
        if x.is_cpu:
            unused = torch.zeros(columns * x.shape[-1])  # requests single-precision statistics for a 16-bit input
            parts = [torch.batch_norm_update_stats(sample.flatten(1), unused, unused.clone(), 0) for sample in table]
            means = torch.stack([mean for mean, _ in parts]).view(len(x), 1, columns, -1)
            variances = torch.stack([variance for _, variance in parts]).view_as(means)
        else:
            variances, means = torch.var_mean(table.float(), 1, correction=0, keepdim=True)
        mean = means.mean(2, keepdim=True)
        scale = self.weight * ((variances + (means - mean) ** 2).mean(2, keepdim=True) + self.eps).rsqrt()
        shift = (self.bias - mean * scale).expand_as(means).contiguous()
        scale = scale.expand_as(means).contiguous()
        if x.is_cpu and x.element_size() == 2:  # mixed types would take a slow path
            shift = shift.to(x.dtype)
            scale = scale.to(x.dtype)
        torch.addcmul(shift, table, scale, out=table)
        return x.movedim(-1, 1)


class Winograd(nn.Module):
    """A 3 x 3 x 3 convolution with half the multiplications: F(4, 3) across the first axis, 2D convolutions within.

    Six mixtures of six slices, each convolved with its own mixture of the kernel's three planes, mix into four slices
    of the result. It pays in single precision on a CPU, where the plain convolution runs at the processor's peak.
    """

    kernel_size = dilation = (1, 1, 1)  # no input is too thin for it

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        kernels = torch.einsum("mz,oizyx->moiyx", torch.tensor(_KERNEL_TRANSFORM) / 24, conv.weight)
        self.kernels = [kernel.contiguous(memory_format=torch.channels_last) for kernel in kernels]
        # The second mixture goes once into each slice of the result.
        self.biases = [conv.bias if index == 1 else None for index in range(len(kernels))]

    def forward(self, x: Tensor) -> Tensor:
        samples, channels, depth, *plane = x.shape
        x = x.movedim(1, -1).reshape(samples, depth, -1)
        result = x.new_empty(samples, depth, *plane, len(self.kernels[0]))
        rows = 4 * min(max(_MAX_VALUES_AT_ONCE // x.shape[2], 1), 5)
        for source, target in zip(x, result.flatten(2), strict=True):
            for start in range(0, depth, rows):
                stop = min(start + rows, depth)
                low = max(start - 1, 0)
                high = min(stop + 1, depth)
                groups = -(-(stop - start) // 4)
                before, after = _mixing_matrices(groups)
                mixed = before[:, low - start + 1 : high - start + 1] @ source[low:high]
                mixed = mixed.view(6, groups, *plane, channels).movedim(-1, 2)
                mixtures = zip(mixed, self.kernels, self.biases, strict=True)
                parts = [conv2d(*mixture, padding=1).movedim(1, -1) for mixture in mixtures]
                torch.mm(after[: stop - start], torch.cat(parts).flatten(1), out=target[start:stop])
        return result.movedim(-1, 1)


@cache
def _mixing_matrices(groups: int) -> tuple[Tensor, Tensor]:
    """Return the input and output transforms for several groups of four slices, ordered by mixture, then by group."""
    before = torch.zeros(6, groups, 4 * groups + 2)
    after = torch.zeros(4 * groups, 6, groups)
    for group in range(groups):
        before[:, group, 4 * group : 4 * group + 6] = torch.tensor(_INPUT_TRANSFORM)
        after[4 * group : 4 * group + 4, :, group] = torch.tensor(_OUTPUT_TRANSFORM)
    return before.flatten(0, 1), after.flatten(1)
