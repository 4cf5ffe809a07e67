"""Rebuild a trained network for fast prediction. It then returns the same outputs, but cannot be trained."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from segwright.engine.hardware import TYPES, Precision, move_network
from segwright.networks.blocks import ConvBlock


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
        block.conv.to(TYPES[precision])  # once, where autocast would do it at each call
    return move_network(network.eval(), device)


class _InstanceNorm(nn.modules.instancenorm._InstanceNorm):
    """In-place, channels-last instance norm for a CPU. PyTorch's copies to channels-first, and the next layer back."""

    def __init__(self, norm: Any) -> None:
        super().__init__(norm.num_features, norm.eps, affine=True)
        self.weight = norm.weight
        self.bias = norm.bias

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).contiguous()
        # The CPU's kernel adds a column up in single precision. Many short columns keep that exact on large patches.
        columns = math.gcd(math.prod(x.shape[1:-1]), 64)
        table = x.view(len(x), -1, columns, x.shape[-1])
        unused = torch.zeros(columns * x.shape[-1])  # requests single-precision statistics for a 16-bit input
        parts = [torch.batch_norm_update_stats(sample.flatten(1), unused, unused.clone(), 0) for sample in table]
        means = torch.stack([mean for mean, _ in parts]).view(len(x), 1, columns, -1)
        variances = torch.stack([variance for _, variance in parts]).view_as(means)
        mean = means.mean(2, keepdim=True)
        scale = self.weight * ((variances + (means - mean) ** 2).mean(2, keepdim=True) + self.eps).rsqrt()
        shift = (self.bias - mean * scale).expand_as(means).contiguous()
        scale = scale.expand_as(means).contiguous()
        if x.element_size() == 2:  # mixed types would take a slow path
            shift = shift.to(x.dtype)
            scale = scale.to(x.dtype)
        torch.addcmul(shift, table, scale, out=table)
        return x.movedim(-1, 1)
