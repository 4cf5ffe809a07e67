"""A convolution with its norm and activation, and a residual pair of them."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, autocast, get_autocast_dtype, is_autocast_enabled, nn
from torch.nn.functional import conv2d, conv3d, leaky_relu_

from segwright.volumes.box import Shape


@dataclass(frozen=True)
class Style:
    norm: Literal["batch", "instance"]
    leak: float = 0.0
    bias: bool = False


class ConvBlock(nn.Module):
    def __init__(
        self, source: int, width: int, kernel: Shape, stride: Shape, style: Style, *, act: bool = True
    ) -> None:
        super().__init__()
        flat = len(kernel) == 2
        padding = tuple(k // 2 for k in kernel)
        self.conv = (nn.Conv2d if flat else nn.Conv3d)(source, width, kernel, stride, padding, bias=style.bias)  # type: ignore[arg-type]
        self.norm: nn.Module
        if style.norm == "batch":
            self.norm = (nn.BatchNorm2d if flat else nn.BatchNorm3d)(width)
        else:  # not GroupNorm: channels-last, it loses precision on large, flat patches
            self.norm = (nn.InstanceNorm2d if flat else nn.InstanceNorm3d)(width, affine=True)
        self.leak = style.leak if act else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(_convolved(self.conv, x))
        return x if self.leak is None else _activated(x, self.leak)


class ResidualBlock(nn.Module):
    def __init__(self, source: int, width: int, kernel: Shape, stride: Shape, style: Style) -> None:
        super().__init__()
        ones = (1,) * len(kernel)
        self.first = ConvBlock(source, width, kernel, stride, style)
        self.second = ConvBlock(width, width, kernel, ones, style, act=False)
        self.shortcut = nn.Sequential()
        if stride != ones:
            self.shortcut.append((nn.AvgPool2d if len(kernel) == 2 else nn.AvgPool3d)(stride))  # type: ignore[arg-type]
        if source != width:
            self.shortcut.append(ConvBlock(source, width, ones, ones, replace(style, bias=False), act=False))
        self.leak = style.leak

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        if x.is_cpu:  # PyTorch cannot average 16-bit volumes there
            x = x.float() if len(self.shortcut) and x.element_size() == 2 else x
        return _activated(y + self.shortcut(x).to(y.dtype), self.leak)


def _convolved(conv: nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    is_thin = any(n < k for n, k in zip(x.shape[2:], conv.kernel_size, strict=True))
    if not (is_thin and x.is_cpu and is_autocast_enabled("cpu")):
        return conv(x)
    # oneDNN's bfloat16 kernels give wrong results, or hang, on an input that is thinner than the kernel.
    with autocast("cpu", enabled=False):
        bias = None if conv.bias is None else conv.bias.float()
        y = (conv2d if x.ndim == 4 else conv3d)(x.float(), conv.weight.float(), bias, conv.stride, conv.padding)
    return y.to(get_autocast_dtype("cpu"))


def _activated(x: Tensor, leak: float) -> Tensor:
    return leaky_relu_(x, leak) if leak else x.relu_()
