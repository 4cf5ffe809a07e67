"""The networks that fine-tune a transformer: a decoder in the manner of UNETR, and classifiers."""

import math

from torch import Tensor, cat, nn
from torch.nn.functional import interpolate

from segwright.networks.blocks import ConvBlock, ResidualBlock, Style
from segwright.networks.transformer import Kind, Transformer, TransformerConfig, dense, mean_token
from segwright.networks.unet import UNetConfig

_TAPS = (4 / 12, 7 / 12, 10 / 12)  # of the depth


class FineTuned(TransformerConfig):
    """A section of the plan. `network` then describes the decoder, and one token is one voxel of its deepest stage."""

    enabled: bool = False


class _OnImages(nn.Module):
    def __init__(self, config: TransformerConfig, network: UNetConfig, channels: int) -> None:
        super().__init__()
        self._divisor = network.divisor
        self._kind: Kind = "2d" if len(network.divisor) == 2 else "3d"
        self._token, self.transformer = (
            config.token(self._kind),
            Transformer(config, [self._kind], {self._kind: channels}),
        )

    def grids(self, x: Tensor) -> list[Tensor]:
        """Each block's output, channels first. Where a token's size is not the strides', the image is resized."""
        grid = tuple(length // step for length, step in zip(x.shape[2:], self._divisor, strict=True))
        if self._token != self._divisor:
            size = [count * side for count, side in zip(grid, self._token, strict=True)]
            x = interpolate(x, size, mode="bilinear" if self._kind == "2d" else "trilinear")
        return [tokens[:, 1:].unflatten(1, grid).movedim(-1, 1) for tokens in self.transformer(self._kind, x)]


class Unetr(_OnImages):
    def __init__(self, config: TransformerConfig, network: UNetConfig, channels: int, outputs: int) -> None:
        super().__init__(config, network, channels)
        widths, strides, kernels = (*network.widths[:-1], config.width), network.strides, network.kernels
        style, is_flat, levels = Style(network.norm, network.leak, network.bias), self._kind == "2d", len(widths) - 1
        up: type[nn.Module] = nn.ConvTranspose2d if is_flat else nn.ConvTranspose3d
        self.taps = [max(math.ceil(config.depth * share - 1e-9), 1) - 1 for share in (_TAPS[0],) * levels + _TAPS][
            1 - levels :
        ]
        self.stem = ConvBlock(channels, widths[0], kernels[0], strides[0], style)
        self.skips = nn.ModuleList(
            nn.Sequential(
                *(
                    up(
                        config.width if deeper == levels else widths[level],
                        widths[level],
                        strides[deeper],
                        strides[deeper],
                    )
                    for deeper in range(levels, level, -1)
                )
            )
            for level in range(1, levels)
        )
        self.up = nn.ModuleList(
            up(widths[n + 1], widths[n], strides[n + 1], strides[n + 1], bias=False) for n in range(levels)
        )
        self._adds, block = network.skips == "add", ResidualBlock if network.residual else ConvBlock
        self.decoder = nn.ModuleList(
            block(widths[n] * (2 - self._adds), widths[n], kernels[n], strides[0], style) for n in range(levels)
        )
        self.head = (nn.Conv2d if is_flat else nn.Conv3d)(widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        grids = self.grids(x)
        skips, x = (
            [self.stem(x), *(skip(grids[tap]) for skip, tap in zip(self.skips, self.taps, strict=False))],
            grids[-1],
        )
        for up, block in zip(reversed(self.up), reversed(self.decoder), strict=True):
            x = block(up(x) + skips.pop() if self._adds else cat([up(x), skips.pop()], 1))
        return self.head(x)


class ImageClassifier(_OnImages):
    def __init__(self, config: TransformerConfig, network: UNetConfig, channels: int, classes: int) -> None:
        super().__init__(config, network, channels)
        self.norm, self.head = nn.LayerNorm(config.width), dense(config.width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.grids(x)[-1].float().flatten(2).mean(2)))


class TextClassifier(nn.Module):
    def __init__(self, config: TransformerConfig, classes: int) -> None:
        super().__init__()
        self.transformer = Transformer(config, ["text"])
        self.hidden = nn.Sequential(dense(config.width, config.width), nn.LayerNorm(config.width), nn.GELU())
        self.head = dense(config.width, classes)

    def forward(self, tokens: Tensor, attended: Tensor) -> Tensor:
        return self.head(self.hidden(mean_token(self.transformer("text", tokens, attended=attended)[-1], attended)))
