"""A convolution with its norm and activation, and the residual blocks made of them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor, cat, nn

from segwright.kernels import layers
from segwright.kernels.layers import activate, apply_convolution, apply_norm, apply_to_concatenation, is_fusable
from segwright.volumes.box import Shape

_CHANNELS_PER_GROUP = 16
EXPANSION = 3
"""The expansion ratio of an inverted residual: its hidden width over its input width."""


@dataclass(frozen=True)
class Style:
    """A block's norm, its activation's slope below 0, and whether its convolution has a bias."""

    norm: Literal["batch", "instance", "group", "none"]
    leak: float = 0.0
    bias: bool = False


def layer_type(name: str, dims: int) -> Any:
    """Return the layer class for `dims` spatial axes, such as `Conv3d` for `Conv` and 3."""
    return getattr(layers if name.startswith("Conv") else nn, f"{name}{dims}d")


class ConvBlock(nn.Module):
    """A convolution from `channels` to `width`, a norm, and with `act` an activation."""

    def __init__(
        self,
        channels: int,
        width: int,
        kernel: Shape,
        stride: Shape,
        style: Style,
        *,
        act: bool = True,
        groups: int = 1,
        dilation: int = 1,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        dims = len(kernel)
        layer = layer_type("ConvTranspose" if transposed else "Conv", dims)
        options = {"output_padding": tuple(step - 1 for step in stride)} if transposed else {}
        padding = tuple(dilation * (k // 2) for k in kernel)
        self.conv = layer(
            channels, width, kernel, stride, padding, dilation=dilation, groups=groups, bias=style.bias, **options
        )
        self.norm: nn.Module = nn.Identity()
        if style.norm == "batch":
            self.norm = layer_type("BatchNorm", dims)(width)
        elif style.norm == "instance":  # not GroupNorm: channels-last, it loses precision on large, flat patches
            self.norm = layer_type("InstanceNorm", dims)(width, affine=True)
        elif style.norm == "group":
            self.norm = nn.GroupNorm(1 if width % _CHANNELS_PER_GROUP else width // _CHANNELS_PER_GROUP, width)
        self.slope = style.leak if act else 1.0

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Apply the block to `x`, or to its concatenation with `skip`."""
        has_norm = not isinstance(self.norm, nn.Identity)
        slope = 1.0 if has_norm else self.slope
        is_instance_norm = isinstance(self.norm, nn.modules.instancenorm._InstanceNorm)
        if is_instance_norm and not x.is_cpu and is_fusable(self.conv) and not self.conv.transposed:
            # The norm would subtract the bias, on which a GPU spends three passes.
            y = self.conv._conv_forward(x if skip is None else cat([x, skip], 1), self.conv.weight, None)
            return apply_norm(self.norm, y, self.slope)
        y = None if skip is None else apply_to_concatenation(self.conv, x, skip, slope)
        if y is None:
            y = apply_convolution(self.conv, x if skip is None else cat([x, skip], 1), slope=slope)
        return apply_norm(self.norm, y, self.slope) if has_norm else y


class ResidualBlock(nn.Module):
    """Two convolutions, added to a shortcut that pools and projects where the size or the width changes."""

    def __init__(self, channels: int, width: int, kernel: Shape, stride: Shape, style: Style) -> None:
        super().__init__()
        ones = (1,) * len(kernel)
        self.first = ConvBlock(channels, width, kernel, stride, style)
        self.second = ConvBlock(width, width, kernel, ones, style, act=False)
        self.shortcut = nn.Sequential()
        if stride != ones:
            self.shortcut.append(layer_type("AvgPool", len(kernel))(stride))
        if channels != width:
            self.shortcut.append(ConvBlock(channels, width, ones, ones, replace(style, bias=False), act=False))
        self.leak = style.leak

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        if x.is_cpu and len(self.shortcut) and x.element_size() == 2:  # PyTorch cannot average 16-bit volumes there
            x = x.float()
        return activate(y + self.shortcut(x).to(y.dtype), self.leak)


class InvertedResidual(nn.Sequential):
    """MobileNetV2's block: expansion, depthwise convolution and projection."""

    def __init__(self, channels: int, width: int, kernel: Shape, stride: Shape, style: Style) -> None:
        ones = (1,) * len(kernel)
        wide = EXPANSION * channels
        super().__init__(
            ConvBlock(channels, wide, ones, ones, style),
            ConvBlock(wide, wide, kernel, stride, style, groups=wide),
            ConvBlock(wide, width, ones, ones, style, act=False),
        )
        self._adds = channels == width and stride == ones

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) if self._adds else super().forward(x)
