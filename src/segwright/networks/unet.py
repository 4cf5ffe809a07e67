"""One U-Net, from a narrow one for a minute on a laptop to a residual encoder for hours on a GPU."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor, autocast, cat, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from segwright.config import Config
from segwright.volumes.box import Shape

_Count = Annotated[int, Field(ge=1, le=32)]


class UNetConfig(Config):
    """Each list has an entry for each stage, the finest first. The deepest stage has no decoder."""

    widths: tuple[Annotated[int, Field(ge=1, le=2048)], ...] = Field(min_length=1, max_length=12)
    kernels: tuple[tuple[Literal[1, 3, 5, 7], ...], ...]
    strides: tuple[tuple[Annotated[int, Field(ge=1, le=4)], ...], ...]
    encoder_blocks: tuple[_Count, ...]
    decoder_blocks: tuple[_Count, ...]
    residual: bool = False
    skips: Literal["add", "concatenate"] = "add"
    norm: Literal["batch", "instance"] = "batch"

    @model_validator(mode="after")
    def _one_entry_a_stage(self) -> Self:
        stages = len(self.widths)
        for name in ("kernels", "strides", "encoder_blocks", "decoder_blocks"):
            wanted = stages - (name == "decoder_blocks")
            if len(getattr(self, name)) != wanted:
                raise ValueError(f"{stages} widths need {wanted} {name}, not {len(getattr(self, name))}")
        if {len(entry) for entry in self.kernels + self.strides} not in ({2}, {3}):
            raise ValueError("each kernel and stride needs one number for each axis")
        if max(self.strides[0]) > 1:
            raise ValueError("the first stage's strides must be 1")
        return self

    @property
    def divisor(self) -> Shape:
        """What the input's size must be a multiple of."""
        return tuple(map(math.prod, zip(*self.strides, strict=True)))


class ConvBlock(nn.Module):
    def __init__(self, source: int, width: int, kernel: Shape, stride: Shape, norm: str, *, act: bool = True) -> None:
        super().__init__()
        flat = len(kernel) == 2
        padding = tuple(k // 2 for k in kernel)
        self.conv = (nn.Conv2d if flat else nn.Conv3d)(source, width, kernel, stride, padding, bias=False)  # type: ignore[arg-type]
        self.norm: nn.Module
        if norm == "batch":
            self.norm = (nn.BatchNorm2d if flat else nn.BatchNorm3d)(width)
        else:  # not GroupNorm: channels-last, it loses precision on large, flat patches
            self.norm = (nn.InstanceNorm2d if flat else nn.InstanceNorm3d)(width, affine=True)
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and any(n < k for n, k in zip(x.shape[2:], self.conv.kernel_size, strict=True)):
            # oneDNN's bfloat16 kernels give wrong results, or hang, on an input that is thinner than the kernel.
            with autocast("cpu", enabled=False):
                x = self.conv(x.to(self.conv.weight.dtype)).to(x.dtype)
        else:
            x = self.conv(x)
        x = self.norm(x)
        return x.relu_() if self.act else x


class ResidualBlock(nn.Module):
    def __init__(self, source: int, width: int, kernel: Shape, stride: Shape, norm: str) -> None:
        super().__init__()
        ones = (1,) * len(kernel)
        self.first = ConvBlock(source, width, kernel, stride, norm)
        self.second = ConvBlock(width, width, kernel, ones, norm, act=False)
        self.shortcut = nn.Sequential()
        if stride != ones:
            self.shortcut.append((nn.AvgPool2d if len(kernel) == 2 else nn.AvgPool3d)(stride))  # type: ignore[arg-type]
        if source != width:
            self.shortcut.append(ConvBlock(source, width, ones, ones, norm, act=False))

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x)) + self.shortcut(x)).relu_()


class UNet(nn.Module):
    """Maps (samples, channels, *size) to logits (samples, outputs, *size)."""

    def __init__(self, config: UNetConfig, channels: int, outputs: int) -> None:
        super().__init__()
        flat = len(config.divisor) == 2
        ones = config.strides[0]
        self.add_skips = config.skips == "add"
        self.encoder, self.up, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        source = channels
        for stage, (width, kernel, stride) in enumerate(
            zip(config.widths, config.kernels, config.strides, strict=True)
        ):
            blocks = nn.Sequential()
            if config.residual and stage == 0:
                blocks.append(ConvBlock(source, width, kernel, ones, config.norm))
                source = width
            for index in range(config.encoder_blocks[stage]):
                block = ResidualBlock if config.residual else ConvBlock
                blocks.append(block(source, width, kernel, ones if index else stride, config.norm))
                source = width
            self.encoder.append(blocks)
        for stage, count in enumerate(config.decoder_blocks):
            width, kernel, stride = config.widths[stage], config.kernels[stage], config.strides[stage + 1]
            transposed = nn.ConvTranspose2d if flat else nn.ConvTranspose3d
            self.up.append(transposed(config.widths[stage + 1], width, stride, stride, bias=False))  # type: ignore[arg-type]
            sources = [width if self.add_skips else 2 * width] + [width] * (count - 1)
            self.decoder.append(nn.Sequential(*(ConvBlock(s, width, kernel, ones, config.norm) for s in sources)))
        self.head = (nn.Conv2d if flat else nn.Conv3d)(config.widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        for up, blocks, skip in reversed(list(zip(self.up, self.decoder, skips, strict=False))):
            x = blocks(up(x).add_(skip) if self.add_skips else cat([up(x), skip], 1))
        return self.head(x)

    def fold_norms(self) -> None:
        """For prediction only: merges each batch norm into its convolution."""
        for block in list(self.eval().modules()):
            if isinstance(block, ConvBlock) and isinstance(block.norm, nn.BatchNorm2d | nn.BatchNorm3d):
                block.conv, block.norm = fuse_conv_bn_eval(block.conv, block.norm), nn.Identity()
