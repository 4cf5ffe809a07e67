"""One U-Net, from a narrow one for a minute on a laptop to a residual encoder for hours on a GPU."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor, cat, nn

from segwright.config import Config
from segwright.networks.blocks import ConvBlock, InvertedResidual, ResidualBlock, Style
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
    mobile: bool = False
    """Whether the encoder's blocks, past the first stage, are inverted residuals."""
    skips: Literal["add", "concatenate"] = "add"
    norm: Literal["batch", "instance"] = "batch"
    leak: float = Field(default=0.0, ge=0, lt=1)
    """The activation's slope below 0."""
    bias: bool = False
    """Whether the hidden convolutions have one."""
    init: Literal["uniform", "he"] = "uniform"
    """`uniform` is PyTorch's own. With `he`, each residual block also starts as the identity."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """After each of the encoder's stages but the first."""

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


class UNet(nn.Module):
    """Maps (samples, channels, *size) to logits (samples, outputs, *size).

    With side heads, and in training, it returns a list: the logits at each resolution, the finest first.
    """

    def __init__(self, config: UNetConfig, channels: int, outputs: int) -> None:
        super().__init__()
        flat, ones = len(config.divisor) == 2, config.strides[0]
        style = Style(config.norm, config.leak, config.bias)
        self.config = config
        self.encoder, self.up, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        source = channels
        for stage, width in enumerate(config.widths):
            kernel, blocks = config.kernels[stage], nn.Sequential()
            if config.residual and stage == 0:
                blocks.append(ConvBlock(source, width, kernel, ones, style))
                source = width
            for index in range(config.encoder_blocks[stage]):
                block = InvertedResidual if config.mobile and stage else ResidualBlock if config.residual else ConvBlock
                blocks.append(block(source, width, kernel, ones if index else config.strides[stage], style))
                source = width
            if config.dropout and stage:
                blocks.append(nn.Dropout(config.dropout))
            self.encoder.append(blocks)
        for stage, count in enumerate(config.decoder_blocks):
            width, kernel, stride = config.widths[stage], config.kernels[stage], config.strides[stage + 1]
            transposed = nn.ConvTranspose2d if flat else nn.ConvTranspose3d
            self.up.append(transposed(config.widths[stage + 1], width, stride, stride, bias=config.bias))  # type: ignore[arg-type]
            sources = [width if config.skips == "add" else 2 * width] + [width] * (count - 1)
            self.decoder.append(nn.Sequential(*(ConvBlock(s, width, kernel, ones, style) for s in sources)))
        self.head = (nn.Conv2d if flat else nn.Conv3d)(config.widths[0], outputs, 1)
        self.side_head = nn.ModuleList()
        self._initialise(self)

    def add_side_heads(self, count: int) -> None:
        """Heads for the decoder's next coarser stages."""
        for width in self.config.widths[1 : count + 1]:
            self.side_head.append(type(self.head)(width, self.head.out_channels, 1))
        self._initialise(self.side_head)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        heads = [self.head, *self.side_head] if self.training else [self.head]
        logits = [head(features) for head, features in zip(heads, self.features(x, len(heads)), strict=True)]
        return logits if len(logits) > 1 else logits[0]

    def features(self, x: Tensor, count: int = 1) -> list[Tensor]:
        """What the decoder's finest stages put out, the finest first."""
        return self.decoded(self.encoded(x), count)

    def encoded(self, x: Tensor) -> list[Tensor]:
        """What each of the encoder's stages puts out."""
        skips = []
        for blocks in self.encoder:
            x = blocks(x)
            skips.append(x)
        return skips

    def decoded(self, skips: list[Tensor], count: int = 1) -> list[Tensor]:
        """It empties the list."""
        x = skips.pop()
        found = [x] if count > len(self.decoder) else []
        for stage in reversed(range(len(self.decoder))):
            x = self.up[stage](x)
            x = x.add_(skips.pop()) if self.config.skips == "add" else cat([x, skips.pop()], 1)
            for block in self.decoder[stage].children():  # one by one, so that each input can be freed
                x = block(x)
            if stage < count:
                found.insert(0, x)
        return found

    def _initialise(self, part: nn.Module) -> None:
        if self.config.init == "he":
            for name, parameter in part.named_parameters():
                if parameter.ndim > 1:
                    nn.init.kaiming_normal_(parameter, self.config.leak)
                elif name.endswith(("bias", "second.norm.weight")):
                    nn.init.zeros_(parameter)
