"""One transformer for text, 2D images and volumes, each with its own tokenizer, and the networks that fine-tune it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn.functional import embedding, interpolate, linear, scaled_dot_product_attention

from segwright.choices import flatten_section
from segwright.config import Config
from segwright.networks.architecture import Architecture
from segwright.networks.blocks import ConvBlock, ResidualBlock, layer_type
from segwright.networks.modules import Cost
from segwright.networks.unet import UNetConfig
from segwright.networks.unet_rules import isotropic_stages
from segwright.volumes.box import Shape

Kind = Literal["text", "2d", "3d"]
CHANNELS = {"2d": 3, "3d": 1}
"""The channels of each kind of image in pre-training. A greyscale 2D image's channel is repeated."""

_Length = Annotated[int, Field(ge=1, le=1024)]
_SKIP_DEPTHS = (4 / 12, 7 / 12, 10 / 12)  # the blocks that feed the decoder, as fractions of the depth


class TransformerConfig(Config):
    """The sizes of a transformer, and of its tokens."""

    width: int = Field(default=128, ge=2, le=4096)
    depth: int = Field(default=4, ge=1, le=64)
    heads: int = Field(default=4, ge=1, le=64)
    stochastic_depth: float = Field(default=0.0, ge=0, lt=1)
    gain: PositiveFloat = 1.0
    """The initial value of each residual branch's gains."""
    token_2d: _Length = 16
    token_3d: _Length = 8
    """The side of the square, and of the cube, that is one token."""
    size_2d: tuple[_Length, _Length] = (128, 128)
    size_3d: tuple[_Length, _Length, _Length] = (32, 32, 32)
    """The size of a sample in pre-training. The learnt positions are interpolated for other sizes."""
    words: _Length = 64
    """The number of word pieces in a sample of text."""
    vocabulary: int = Field(default=2048, ge=3, le=2**20)
    """The number of pieces, with the padding and the mask, which come last."""
    token_norm: bool = True
    """Whether an image's tokens pass through a layer norm before the blocks."""
    eps: PositiveFloat = 1e-6

    def token(self, kind: Kind) -> Shape:
        """Return the size of an image's token, in voxels."""
        return (self.token_2d,) * 2 if kind == "2d" else (self.token_3d,) * 3

    def size(self, kind: Kind) -> Shape:
        """Return the size of an image in pre-training, in voxels."""
        return self.size_2d if kind == "2d" else self.size_3d

    def grid(self, kind: Kind) -> Shape:
        """Return the number of tokens along each axis of an image in pre-training."""
        return tuple(length // side for length, side in zip(self.size(kind), self.token(kind), strict=True))

    def tokens(self, kind: Kind) -> int:
        """Return the number of tokens in a sample."""
        return self.words if kind == "text" else math.prod(self.grid(kind))

    @property
    def block_weights(self) -> int:
        """The number of weights in all blocks' matrices."""
        return 12 * self.depth * self.width**2

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.width % self.heads:
            raise ValueError("the heads must divide the width")
        if any(n % self.token_2d for n in self.size_2d) or any(n % self.token_3d for n in self.size_3d):
            raise ValueError("token_2d must divide size_2d, and token_3d size_3d")
        if min(self.tokens("2d"), self.tokens("3d"), self.words) < 2:
            raise ValueError("a sample needs at least two tokens")
        return self


def image_kind(dims: int) -> Kind:
    """Return the kind of an image with `dims` spatial axes."""
    return "2d" if dims == 2 else "3d"


def patchify(images: Tensor, token: Shape) -> Tensor:
    """Cut images (samples, channels, *size) into patches (samples, tokens, channels x voxels)."""
    dims = len(token)
    split = [n for length, side in zip(images.shape[2:], token, strict=True) for n in (length // side, side)]
    order = (0, *range(2, 2 * dims + 2, 2), 1, *range(3, 2 * dims + 2, 2))
    return images.reshape(*images.shape[:2], *split).permute(order).flatten(dims + 1).flatten(1, dims)


def unpatchify(patches: Tensor, token: Shape, size: Shape) -> Tensor:
    """Join patches (samples, tokens, channels x voxels) into images (samples, channels, *size)."""
    dims = len(token)
    grid = [length // side for length, side in zip(size, token, strict=True)]
    order = (0, dims + 1, *(n for axis in range(dims) for n in (1 + axis, dims + 2 + axis)))
    return patches.reshape(len(patches), *grid, -1, *token).permute(order).reshape(len(patches), -1, *size)


def random_parameter(*shape: int) -> nn.Parameter:
    """Return a parameter with small random values."""
    values = torch.empty(shape)
    return nn.Parameter(values if values.is_meta else values.normal_(0, 0.02))


def sinusoidal_positions(width: int, grid: Shape) -> Tensor:
    """Return sinusoids (width, *grid) to initialise learnt positions, which a short run cannot learn from noise."""
    empty = torch.empty(width, *grid)
    if empty.is_meta:  # arithmetic on the meta device would import the compiler
        return empty
    channels = torch.arange(width)
    coordinates = torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"))
    rates = math.pi / 2 * (2.0 * max(grid)) ** -(channels // (2 * len(grid)) * 2 * len(grid) / width)
    phases = math.pi / 2 * (channels // len(grid) % 2)
    return (coordinates[channels % len(grid)].movedim(0, -1) * rates + phases).sin().movedim(-1, 0).contiguous()


def dense(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer with Xavier's initialisation."""
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    """Self-attention and an MLP, each a residual branch with a norm before it and learnt gains after it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.drop = config.stochastic_depth
        self.norms = nn.ModuleList(nn.LayerNorm(width, config.eps) for _ in range(2))
        self.projections = dense(width, 3 * width)
        self.out = dense(width, width)
        self.mlp = nn.Sequential(dense(width, 4 * width), nn.GELU(), dense(4 * width, width))
        self.gains = nn.ParameterList(torch.full((width,), config.gain) for _ in range(2))

    def forward(self, x: Tensor, attended: Tensor | None = None) -> Tensor:
        """Map tokens (samples, tokens, width) to the same shape. `attended` (samples, tokens) is false for padding."""
        query, key, value = self.projections(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(query, key, value, None if attended is None else attended[:, None, None])
        x = x + self._scale(self.out(mixed.transpose(1, 2).flatten(2)), self.gains[0])
        return x + self._scale(self.mlp(self.norms[1](x)), self.gains[1])

    def _scale(self, branch: Tensor, gain: Tensor) -> Tensor:
        if self.training and self.drop:
            gain = gain * (torch.rand(len(branch), 1, 1, device=gain.device) >= self.drop) / (1 - self.drop)
        return branch * gain


class ImageTokens(nn.Module):
    """Embeds an image's patches, or only those `kept`, with their positions."""

    def __init__(self, config: TransformerConfig, kind: Kind, channels: int | None) -> None:
        super().__init__()
        channels = channels or CHANNELS[kind]
        self.token = config.token(kind)
        layer = dense(channels * math.prod(self.token), config.width)
        self.weight = nn.Parameter(layer.weight.detach().view(-1, channels, *self.token))
        self.bias = layer.bias
        self.positions = nn.Parameter(sinusoidal_positions(config.width, config.grid(kind))[None])
        self.norm = nn.LayerNorm(config.width, config.eps) if config.token_norm else nn.Identity()

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        grid = tuple(length // side for length, side in zip(images.shape[2:], self.token, strict=True))
        patches = patchify(images, self.token)
        positions = resize_positions(self.positions, grid).flatten(2).transpose(1, 2)
        if kept is not None:
            patches = patches.take_along_dim(kept[..., None], 1)
            positions = positions.take_along_dim(kept[..., None], 1)
        return self.norm(linear(patches, self.weight.flatten(1), self.bias) + positions)


def resize_positions(positions: Tensor, grid: Shape) -> Tensor:
    """Interpolate position embeddings (1, width, *tokens) to another grid of tokens."""
    if positions.shape[2:] == grid:
        return positions
    return interpolate(positions, grid, mode="bicubic" if len(grid) == 2 else "trilinear")


class TextTokens(nn.Module):
    """Embeds a text's pieces with their positions."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.embedding = random_parameter(config.vocabulary, config.width)
        self.positions = random_parameter(1, config.words, config.width)
        self.bias = random_parameter(config.width)
        self.norm = nn.LayerNorm(config.width, config.eps)

    def forward(self, tokens: Tensor, kept: None = None) -> Tensor:
        return self.norm(embedding(tokens, self.embedding) + self.positions[:, : tokens.shape[1]] + self.bias)


class Transformer(nn.Module):
    """A tokenizer for each of the `kinds`, and the blocks that they share. By default, images have `CHANNELS`."""

    def __init__(self, config: TransformerConfig, kinds: Collection[Kind], channels: int | None = None) -> None:
        super().__init__()
        self.class_token = random_parameter(config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.tokenizers = nn.ModuleDict()
        for kind in kinds:
            self.tokenizers[kind] = TextTokens(config) if kind == "text" else ImageTokens(config, kind, channels)

    def forward(
        self, kind: Kind, values: Tensor, *, kept: Tensor | None = None, attended: Tensor | None = None
    ) -> list[Tensor]:
        """Return each block's output. An image's first token is the class token, and the others are those `kept`."""
        x = self.tokenizers[kind](values, kept)
        outputs = []
        if kind != "text":
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x], 1)
        for block in self.blocks:
            x = block(x, attended)
            outputs.append(x)
        return outputs


def mean_token(tokens: Tensor, attended: Tensor | None) -> Tensor:
    """Return the mean of each sample's tokens that are not padding, shaped (samples, width)."""
    if attended is None:
        return tokens.float().mean(1)
    return (tokens.float() * attended[..., None]).sum(1) / attended.sum(1, keepdim=True).clamp_min(1)


class _ImageTransformer(nn.Module):
    def __init__(self, config: TransformerConfig, network: UNetConfig, channels: int) -> None:
        super().__init__()
        self._divisor = network.divisor
        self._kind = image_kind(len(network.divisor))
        self._token = config.token(self._kind)
        self.transformer = Transformer(config, [self._kind], channels)

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        """Return each block's output, channels first. The image is resized if the token size is not the stride."""
        grid = tuple(length // step for length, step in zip(x.shape[2:], self._divisor, strict=True))
        if self._token != self._divisor:
            size = [count * side for count, side in zip(grid, self._token, strict=True)]
            x = interpolate(x, size, mode="bilinear" if self._kind == "2d" else "trilinear")
        return [tokens[:, 1:].unflatten(1, grid).movedim(-1, 1) for tokens in self.transformer(self._kind, x)]


class Unetr(_ImageTransformer):
    """A transformer with a convolutional decoder, whose skip connections are upsampled from its blocks' tokens."""

    def __init__(self, config: TransformerConfig, network: UNetConfig, channels: int, outputs: int) -> None:
        super().__init__(config, network, channels)
        widths = (*network.widths[:-1], config.width)
        strides = network.strides
        levels = len(widths) - 1
        up = layer_type("ConvTranspose", len(network.divisor))
        depths = (_SKIP_DEPTHS[0],) * levels + _SKIP_DEPTHS
        self.taps = [max(math.ceil(config.depth * fraction - 1e-9), 1) - 1 for fraction in depths[1 - levels :]]
        self.stem = ConvBlock(channels, widths[0], network.kernels[0], strides[0], network.style)
        self.skips = nn.ModuleList()
        for level in range(1, levels):
            layers = [
                up(config.width if deeper == levels else widths[level], widths[level], strides[deeper], strides[deeper])
                for deeper in range(levels, level, -1)
            ]
            self.skips.append(nn.Sequential(*layers))
        self.up = nn.ModuleList(
            up(widths[n + 1], widths[n], strides[n + 1], strides[n + 1], bias=False) for n in range(levels)
        )
        self._adds = network.skips == "add"
        block = ResidualBlock if network.residual else ConvBlock
        self.decoder = nn.ModuleList(
            block(width if self._adds else 2 * width, width, kernel, strides[0], network.style)
            for width, kernel in zip(widths[:-1], network.kernels, strict=False)
        )
        self.head = layer_type("Conv", len(network.divisor))(widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.feature_maps(x)
        skips = [self.stem(x), *(skip(maps[tap]) for skip, tap in zip(self.skips, self.taps, strict=False))]
        x = maps[-1]
        for up, block in zip(reversed(self.up), reversed(self.decoder), strict=True):
            x = block(up(x) + skips.pop() if self._adds else torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class ImageClassifier(_ImageTransformer):
    """Maps images to logits (samples, classes), from the mean of the last block's tokens."""

    def __init__(self, config: TransformerConfig, network: UNetConfig, channels: int, classes: int) -> None:
        super().__init__(config, network, channels)
        self.norm = nn.LayerNorm(config.width)
        self.head = dense(config.width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.feature_maps(x)[-1].float().flatten(2).mean(2)))


class TextClassifier(nn.Module):
    """Maps tokens (samples, words) to logits (samples, classes). `attended` is false for padding."""

    def __init__(self, config: TransformerConfig, classes: int) -> None:
        super().__init__()
        self.transformer = Transformer(config, ["text"])
        self.hidden = nn.Sequential(dense(config.width, config.width), nn.LayerNorm(config.width), nn.GELU())
        self.head = dense(config.width, classes)

    def forward(self, tokens: Tensor, attended: Tensor) -> Tensor:
        return self.head(self.hidden(mean_token(self.transformer("text", tokens, attended=attended)[-1], attended)))


class TransformerSection(TransformerConfig):
    """The section `transformer` of a plan."""

    enabled: bool = False


@dataclass(frozen=True, kw_only=True)
class TransformerArchitecture(Architecture):
    """A transformer as the encoder. `network` describes the decoder, and a token is a voxel of its deepest stage."""

    transformer: TransformerSection

    dropout_remedy = "Leave the repeats out."
    has_fixed_window = True
    learns_positions = True

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes + 4 * self.transformer.block_weights  # for the upsampling layers

    def _build_plain(self) -> nn.Module:
        network_type = Unetr if self.head.decoders else ImageClassifier
        return network_type(self.transformer, self.network, self.channels, self.head.outputs)

    def _plain_cost(self, patch: Shape) -> Cost:
        """Return a rough cost, in which the U-Net's encoder stands in for the layers that upsample the tokens."""
        tokens = math.prod(patch) // math.prod(self.divisor)
        weights = self.transformer.block_weights
        activations = 4 * tokens * self.transformer.width * self.transformer.depth
        return super()._plain_cost(patch) + Cost(tokens * (2 * weights + activations), activations, weights)

    def kept_settings(self) -> dict[str, Any]:
        return super().kept_settings() | flatten_section("transformer", self.transformer)


def fine_tuning_settings(config: TransformerConfig, dims: int, given: Collection[str]) -> dict[str, Any]:
    """Return the default decoder and learning rates for a pre-trained transformer. `given` are the user's keys."""
    levels = max(round(math.log2(config.token(image_kind(dims))[0])), 1)
    widths = [16 * 2**level for level in range(levels)]
    stages = {f"network.{key}": value for key, value in isotropic_stages([*widths, widths[-1]], dims).items()}
    settings = {"optimizer.slow": ["transformer."], "optimizer.slow_share": 0.03}
    if config.width > 256:  # too wide for the lean decoder
        settings |= {"network.residual": True, "network.skips": "concatenate", "network.norm": "instance"}
        settings["optimizer.slow_share"] = 0.02
    return settings | stages if stages.keys().isdisjoint(given) else settings
