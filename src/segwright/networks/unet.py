"""One U-Net and its cost, from a narrow one for a minute on a laptop to a residual encoder for hours on a GPU."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal, Self, TypeGuard

from pydantic import Field, model_validator
from torch import Tensor, autocast, nn

from segwright.config import Config
from segwright.kernels.layers import apply_convolution
from segwright.networks.blocks import EXPANSION, ConvBlock, InvertedResidual, ResidualBlock, Style, layer_type
from segwright.networks.modules import Cost, MultiScaleNetwork, layer_cost
from segwright.volumes.box import Shape

Width = Annotated[int, Field(ge=1, le=2048)]
_Count = Annotated[int, Field(ge=1, le=32)]


class UNetConfig(Config):
    """The section `network`. Each list has an entry per stage, the finest first. The deepest stage has no decoder."""

    widths: tuple[Width, ...] = Field(min_length=1, max_length=12)
    kernels: tuple[tuple[Literal[1, 3, 5, 7], ...], ...]
    strides: tuple[tuple[Annotated[int, Field(ge=1, le=16)], ...], ...]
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
    """Whether the hidden convolutions have a bias."""
    init: Literal["uniform", "he"] = "uniform"
    """`uniform` is PyTorch's default. With `he`, each residual block also starts as the identity."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Applied after each of the encoder's stages but the first."""

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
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

    @property
    def style(self) -> Style:
        return Style(self.norm, self.leak, self.bias)


class Stages(nn.ModuleList):
    """An encoder that applies its modules in turn, and returns the output of each."""

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for stage in self:
            x = stage(x)
            features.append(x)
        return features


def build_stages(config: UNetConfig, channels: int, count: int) -> Stages:
    """Return the first `count` stages of the U-Net's encoder."""
    ones = config.strides[0]
    stages = Stages()
    for stage, width in enumerate(config.widths[:count]):
        kernel = config.kernels[stage]
        blocks = nn.Sequential()
        if config.residual and stage == 0:
            blocks.append(ConvBlock(channels, width, kernel, ones, config.style))
            channels = width
        block_type: type[nn.Module] = ResidualBlock if config.residual else ConvBlock
        if config.mobile and stage:
            block_type = InvertedResidual
        for index in range(config.encoder_blocks[stage]):
            blocks.append(block_type(channels, width, kernel, ones if index else config.strides[stage], config.style))
            channels = width
        if config.dropout and stage:
            blocks.append(nn.Dropout(config.dropout))
        stages.append(blocks)
    return stages


class UNet(MultiScaleNetwork):
    """Maps (samples, channels, *size) to logits (samples, outputs, *size).

    With side heads, and in training, it returns a list: the logits at each resolution, the finest first. An `encoder`
    replaces the built-in encoder, and must return a feature map for each of the config's stages.
    """

    def __init__(self, config: UNetConfig, channels: int, outputs: int, encoder: nn.Module | None = None) -> None:
        super().__init__()
        upsample = layer_type("ConvTranspose", len(config.divisor))
        self.config = config
        self.levels = len(config.widths)
        self.encoder = build_stages(config, channels, len(config.widths)) if encoder is None else encoder
        self.up = nn.ModuleList()
        self.decoder = nn.ModuleList()
        for stage, count in enumerate(config.decoder_blocks):
            width = config.widths[stage]
            stride = config.strides[stage + 1]
            self.up.append(upsample(config.widths[stage + 1], width, stride, stride, bias=config.bias))
            inputs = [width if config.skips == "add" else 2 * width] + [width] * (count - 1)
            blocks = [ConvBlock(n, width, config.kernels[stage], config.strides[0], config.style) for n in inputs]
            self.decoder.append(nn.Sequential(*blocks))
        self.head: nn.Conv2d | nn.Conv3d = layer_type("Conv", len(config.divisor))(config.widths[0], outputs, 1)
        self.side_head = nn.ModuleList()
        self._initialise(self)

    def add_side_heads(self, count: int) -> None:
        for width in self.config.widths[1 : count + 1]:
            self.side_head.append(type(self.head)(width, self.head.out_channels, 1))
        self._initialise(self.side_head)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        heads = [self.head, *self.side_head] if self.training else [self.head]
        logits = [head(features) for head, features in zip(heads, self.features(x, len(heads)), strict=True)]
        return logits if len(logits) > 1 else logits[0]

    def features(self, x: Tensor, count: int = 1) -> list[Tensor]:
        """Return the feature maps of the decoder's `count` finest stages, the finest first."""
        return self.decode(self.encoder(x), count)

    def decode(self, skips: list[Tensor], count: int = 1) -> list[Tensor]:
        """Run the decoder on the encoder's feature maps. It empties `skips`, so that each can be freed."""
        x = skips.pop()
        features = [x] if count > len(self.decoder) else []
        for stage in reversed(range(len(self.decoder))):
            first, *others = self.decoder[stage].children()
            if self.config.skips == "add":
                x = apply_convolution(self.up[stage], x, addend=skips.pop())
                x = first(x)
            else:
                x = self.up[stage](x)
                x = first(x, skips.pop())
            for block in others:  # one by one, so that each input can be freed
                x = block(x)
            if stage < count:
                features.insert(0, x)
        return features

    def _initialise(self, part: nn.Module) -> None:
        if self.config.init == "he":
            for name, parameter in part.named_parameters():
                if parameter.ndim > 1:
                    nn.init.kaiming_normal_(parameter, self.config.leak)
                elif name.endswith(("bias", "second.norm.weight")):
                    nn.init.zeros_(parameter)


def has_separable_head(network: nn.Module) -> TypeGuard[UNet]:
    """Return whether `network.head` can be applied to any piece of `network.features`. With dendrites it cannot."""
    return isinstance(network, UNet) and not network.head._forward_hooks


class Classifier(nn.Module):
    """Averages an encoder's deepest features, and maps them to logits (samples, outputs, 1, 1), or (..., 1, 1, 1).

    Its parameters have the U-Net's names, so either can start from the other's weights.
    """

    def __init__(self, encoder: nn.Module, width: int, outputs: int, dims: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.dropout = nn.Dropout(0.2)
        self.head = layer_type("Conv", dims)(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.encoder(x)[-1].float().mean(list(range(2, x.ndim)), keepdim=True)
        with autocast(x.device.type, enabled=False):
            return self.head(self.dropout(pooled))


def unet_cost(config: UNetConfig, channels: int, outputs: int, patch: Shape, decoders: int = 1) -> Cost:
    """Return the cost of a U-Net with `decoders` decoders."""
    return sum(stage_costs(config, channels, patch), decoder_cost(config, outputs, patch, decoders))


def stage_voxels(config: UNetConfig, patch: Shape) -> list[float]:
    """Return the number of voxels in each stage's feature map."""
    voxels = [float(math.prod(patch))]
    for stride in config.strides[1:]:
        voxels.append(voxels[-1] / math.prod(stride))
    return voxels


def stage_costs(config: UNetConfig, channels: int, patch: Shape) -> Iterator[Cost]:
    """Yield the cost of each stage of the U-Net's encoder."""
    for stage, voxels in enumerate(stage_voxels(config, patch)):
        width = config.widths[stage]
        taps = math.prod(config.kernels[stage])
        blocks = config.encoder_blocks[stage]
        cost = Cost()
        if config.residual and stage and channels != width:  # the shortcut
            cost += layer_cost(channels * width, width, voxels)
        if config.mobile and stage:
            for index, inputs in enumerate([channels] + [width] * (blocks - 1)):
                wide = EXPANSION * inputs
                cost += layer_cost(inputs * wide, wide, voxels * (1 if index else math.prod(config.strides[stage])))
                cost += layer_cost(wide * taps, wide, voxels) + layer_cost(wide * width, width, voxels)
        else:
            convolutions = 2 * blocks + (stage == 0) if config.residual else blocks
            cost += layer_cost((channels + width * (convolutions - 1)) * width * taps, width * convolutions, voxels)
        yield cost
        channels = width


def decoder_cost(config: UNetConfig, outputs: int, patch: Shape, decoders: int) -> Cost:
    """Return the cost of the U-Net's decoders and its head."""
    voxels = stage_voxels(config, patch)
    cost = Cost()
    for stage, blocks in enumerate(config.decoder_blocks):
        width = config.widths[stage]
        upsampled = width * math.prod(config.strides[stage + 1])
        cost += layer_cost(config.widths[stage + 1] * upsampled, upsampled, voxels[stage + 1])
        inputs = width * (blocks if config.skips == "add" else blocks + 1)
        cost += layer_cost(inputs * width * math.prod(config.kernels[stage]), width * blocks, voxels[stage])
    return cost * decoders + layer_cost(config.widths[0] * outputs, outputs, voxels[0])
