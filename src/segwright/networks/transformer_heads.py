"""The networks that fine-tune a transformer: a decoder in the manner of UNETR, and classifiers."""

import math

from torch import Tensor, cat, nn
from torch.nn.functional import interpolate

from segwright.networks.blocks import ConvBlock, ResidualBlock, conv_type, transposed_conv_type
from segwright.networks.transformer import Transformer, TransformerConfig, dense, image_kind, mean_token
from segwright.networks.unet import UNetConfig

_SKIP_DEPTHS = (4 / 12, 7 / 12, 10 / 12)  # the blocks that feed the decoder, as shares of the depth


class _ImageTransformer(nn.Module):
    def __init__(self, config: TransformerConfig, network: UNetConfig, channels: int) -> None:
        super().__init__()
        self._divisor = network.divisor
        self._kind = image_kind(len(network.divisor))
        self._token = config.token(self._kind)
        self.transformer = Transformer(config, [self._kind], {self._kind: channels})

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        """Return each block's output, channels first. If a token's size is not the strides', the image is resized."""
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
        up = transposed_conv_type(len(network.divisor))
        depths = (_SKIP_DEPTHS[0],) * levels + _SKIP_DEPTHS
        self.taps = [max(math.ceil(config.depth * share - 1e-9), 1) - 1 for share in depths[1 - levels :]]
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
        self.head = conv_type(len(network.divisor))(widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.feature_maps(x)
        skips = [self.stem(x), *(skip(maps[tap]) for skip, tap in zip(self.skips, self.taps, strict=False))]
        x = maps[-1]
        for up, block in zip(reversed(self.up), reversed(self.decoder), strict=True):
            x = block(up(x) + skips.pop() if self._adds else cat([up(x), skips.pop()], 1))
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
