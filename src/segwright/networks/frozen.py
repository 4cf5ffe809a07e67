"""A trained U-Net, rebuilt to predict quickly. It gives the same outputs, and cannot be trained."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from segwright.engine.hardware import TYPES, Precision, move_network
from segwright.networks import winograd
from segwright.networks.blocks import ConvBlock
from segwright.networks.unet import UNet, UNetConfig

_COLUMNS = 64


def outline(config: UNetConfig, channels: int, outputs: int, make: Callable[..., nn.Module] = UNet) -> nn.Module:
    """The network without any values, which costs no time or memory."""
    with torch.device("meta"):
        return make(config.model_copy(update={"init": "uniform"}), channels, outputs)


def frozen(
    network: nn.Module,
    weights: Mapping[str, Tensor],
    device: torch.device,
    precision: Precision,
    *,
    measures: bool = False,
) -> nn.Module:
    """Fills an outline with the weights, which must all be there. It is to run under autocast in that precision.

    If it `measures`, batch norm takes each sample's own statistics.
    """
    network.load_state_dict(weights, assign=True)
    for block in list(network.float().eval().requires_grad_(False).modules()):
        if isinstance(block, ConvBlock) and not isinstance(block.norm, nn.GroupNorm | nn.Identity):
            if isinstance(block.norm, nn.BatchNorm2d | nn.BatchNorm3d) and not measures:
                block.conv, block.norm = fuse_conv_bn_eval(block.conv, block.norm), nn.Identity()
            else:
                block.conv.bias, block.norm = None, _InstanceNorm(block.norm)  # the norm would subtract the bias
            if device.type == "cpu" and precision == "fp32" and winograd.suits(block.conv):
                block.add_module("conv", winograd.Winograd(block.conv))
            block.conv.to(TYPES[precision])  # once, where autocast would do it at each call
    return move_network(network.eval(), device)


class _InstanceNorm(nn.Module):
    """In place and channels-last. PyTorch's own copies to channels-first, and the next layer copies back."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).contiguous()
        # The CPU's kernel adds a column up in single precision. Many short columns keep that exact on large patches.
        columns = math.gcd(math.prod(x.shape[1:-1]), _COLUMNS)
        table = x.view(len(x), -1, columns, x.shape[-1])
        if x.is_cpu:
            unused = torch.zeros(columns * x.shape[-1])  # asks for single precision from a 16-bit input
            parts = [torch.batch_norm_update_stats(sample.flatten(1), unused, unused.clone(), 0) for sample in table]
            means, variances = (torch.stack(each).view(len(x), 1, columns, -1) for each in zip(*parts, strict=True))
        else:
            variances, means = torch.var_mean(table.float(), 1, correction=0, keepdim=True)
        mean = means.mean(2, keepdim=True)
        scale = self.weight * ((variances + (means - mean) ** 2).mean(2, keepdim=True) + self.eps).rsqrt()
        shift, scale = (each.expand_as(means).contiguous() for each in (self.bias - mean * scale, scale))
        if x.is_cpu and x.element_size() == 2:  # mixed types would take a slow path
            shift, scale = shift.to(x.dtype), scale.to(x.dtype)
        torch.addcmul(shift, table, scale, out=table)
        return x.movedim(-1, 1)
