"""Other networks on the U-Net's encoder. They keep its parameters' names, so any of them can start from any other."""

from torch import Tensor, autocast, cat, nn
from torch.nn.functional import leaky_relu

from segwright.networks.unet import UNet, UNetConfig


class Attention(nn.Module):
    """Among the channels, at the bottleneck."""

    def __init__(self, width: int, dims: int) -> None:
        super().__init__()
        conv = nn.Conv2d if dims == 2 else nn.Conv3d
        self.projections, self.out, self.dropout = conv(width, 3 * width, 1), conv(width, width, 1), nn.Dropout(0.5)
        self.norm = (nn.BatchNorm2d if dims == 2 else nn.BatchNorm3d)(width)

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = self.projections(x).flatten(2).chunk(3, 1)
        weights = (first @ second.transpose(1, 2) / first.shape[2]).softmax(2)  # a mean, whatever the window's size
        return x + self.norm(leaky_relu(self.out((self.dropout(weights) @ third).reshape(x.shape))))


class TwoDecoders(nn.Module):
    """Two logits from one decoder, and a density from another, which alone reads the bottleneck through attention."""

    def __init__(self, config: UNetConfig, channels: int, *, attention: bool) -> None:
        super().__init__()
        first, self.density = UNet(config, channels, 2), UNet(config, channels, 1)
        self.encoder, self.up, self.decoder, self.head = first.encoder, first.up, first.decoder, first.head
        self.config, self.density.encoder = config, nn.ModuleList()
        self.attention = Attention(config.widths[-1], len(config.divisor)) if attention else nn.Identity()
        for parameter in self.density.head.parameters():
            nn.init.zeros_(parameter)

    encoded, decoded = UNet.encoded, UNet.decoded

    def forward(self, x: Tensor) -> Tensor:
        skips = self.encoded(x)  # type: ignore[misc]
        (second,) = self.density.decoded([*skips[:-1], self.attention(skips[-1])])
        (first,) = self.decoded(skips)  # type: ignore[misc]
        return cat([self.head(first), _in_single_precision(self.density.head, second)], 1)


class Classifier(nn.Module):
    """Gives logits of the shape (samples, classes, 1, 1), or with one more axis for volumes."""

    def __init__(self, config: UNetConfig, channels: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.dropout = UNet(config, channels, classes).encoder, nn.Dropout(0.2)
        self.head = (nn.Conv2d if len(config.divisor) == 2 else nn.Conv3d)(config.widths[-1], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        for blocks in self.encoder:
            x = blocks(x)
        return _in_single_precision(self.head, self.dropout(x.float().mean(list(range(2, x.ndim)), keepdim=True)))


def _in_single_precision(head: nn.Module, x: Tensor) -> Tensor:
    """A count sums many small values, which 16 bits would bias."""
    with autocast(x.device.type, enabled=False):
        return head(x.float())
