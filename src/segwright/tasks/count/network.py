"""The counting network: one encoder with a decoder for the mask, and another for the density."""

from collections.abc import Callable

from torch import Tensor, autocast, cat, nn
from torch.nn.functional import leaky_relu

from segwright.networks.blocks import layer_type
from segwright.networks.unet import UNet


class ChannelAttention(nn.Module):
    """Self-attention among the channels of a feature map, added to it."""

    def __init__(self, width: int, dims: int) -> None:
        super().__init__()
        self.projections = layer_type("Conv", dims)(width, 3 * width, 1)
        self.out = layer_type("Conv", dims)(width, width, 1)
        self.dropout = nn.Dropout(0.5)
        self.norm = layer_type("BatchNorm", dims)(width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.projections(x).flatten(2).chunk(3, 1)
        weights = (query @ key.transpose(1, 2) / query.shape[2]).softmax(2)  # a mean, so window size is irrelevant
        return x + self.norm(leaky_relu(self.out((self.dropout(weights) @ value).reshape(x.shape))))


class TwoDecoders(nn.Module):
    """Outputs two logits and a density. Only the density's decoder reads the bottleneck through attention.

    The encoder and the mask's decoder keep the U-Net's parameter names, so the two networks can exchange weights.
    """

    def __init__(self, build_unet: Callable[[int], UNet], *, attention: bool) -> None:
        super().__init__()
        mask = build_unet(2)
        self.density = build_unet(1)
        self.density.encoder = nn.ModuleList()
        self.config = mask.config
        self.encoder = mask.encoder
        self.up = mask.up
        self.decoder = mask.decoder
        self.head = mask.head
        dims = len(self.config.divisor)
        self.attention = ChannelAttention(self.config.widths[-1], dims) if attention else nn.Identity()
        for parameter in self.density.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        skips = self.encoder(x)
        (density_features,) = self.density.decode([*skips[:-1], self.attention(skips[-1])])
        (mask_features,) = UNet.decode(self, skips)  # type: ignore[arg-type]
        logits = self.head(mask_features)
        with autocast(x.device.type, enabled=False):  # a count sums many small values, which 16 bits would bias
            density = self.density.head(density_features.float())
        return cat([logits, density], 1)
