"""ResNet-18 with ImageNet's weights, as an encoder of 2D images, or of a volume slice by slice."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from segwright.config import Axis
from segwright.errors import InputError
from segwright.kernels.layers import activate
from segwright.networks.blocks import ConvBlock, Style
from segwright.networks.encoder import Encoder
from segwright.storage.hub import fetch_file

IMAGENET = "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf"
_WIDTHS = (64, 64, 128, 256, 512)
_STYLE = Style("batch")
_PUBLISHED_NAMES = {  # from the names here to those of timm and torchvision
    r"^0\.": "first.",
    r"^([1-4])\.": r"layer\1.",
    r"first\.conv": "conv1",
    r"first\.norm": "bn1",
    r"second\.conv": "conv2",
    r"second\.norm": "bn2",
    r"shortcut\.conv": "downsample.0",
    r"shortcut\.norm": "downsample.1",
}


class ResNet18(Encoder):
    """The encoder `resnet18`."""

    weights: str | None = IMAGENET
    """A name on Hugging Face, with `@REVISION` or without, or a folder with `model.safetensors`. None is random."""
    stages: int = Field(default=4, ge=1, le=4)
    """How many of the four residual stages are used. The last has three quarters of the weights."""
    slice_axis: Axis = 0
    """In a volume, the axis across the slices."""

    suits_kernels: ClassVar[bool] = True
    allows_wide_windows: ClassVar[bool] = True
    has_fixed_pass: ClassVar[bool] = True

    def build(self, channels: int, dims: int) -> nn.Module:
        return _Network(channels, self.stages, self.slice_axis)

    def feature_channels(self) -> Sequence[int]:
        return _WIDTHS[: self.stages + 1]

    def feature_strides(self, dims: int) -> list[tuple[int, ...]]:
        across = self.slice_axis if dims == 3 else None
        return [tuple(1 if axis == across else 2**n for axis in range(dims)) for n in range(1, self.stages + 2)]

    def describe_weights(self) -> str:
        return f", pretrained: {Path(self.weights).name.partition('@')[0]}" if self.weights else ""

    def fetch_weights(self) -> Path:
        """Return the file of the weights, which is downloaded once."""
        assert self.weights
        return fetch_file(self.weights, "model.safetensors")

    def load_pretrained(self, module: nn.Module) -> None:
        if not self.weights:
            return
        path = self.fetch_weights()
        try:
            published = load_file(path)
            weights = {name: published[_find_published_name(name)] for name in module.state_dict()}
            channels = module.get_parameter("0.conv.weight").shape[1]
            if channels != 3:  # equal channels then give what a grey picture would
                weights["0.conv.weight"] = weights["0.conv.weight"].sum(1, keepdim=True).expand(-1, channels, -1, -1)
                weights["0.conv.weight"] = weights["0.conv.weight"] / channels
            module.load_state_dict(weights)
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(f"{path}: is damaged, or not a ResNet-18 as timm saves it. Download it again.") from error


def _find_published_name(name: str) -> str:
    for pattern, published in _PUBLISHED_NAMES.items():
        name = re.sub(pattern, published, name)
    return name


class _BasicBlock(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = (1, 1) if channels == width else (2, 2)
        self.first = ConvBlock(channels, width, (3, 3), stride, _STYLE)
        self.second = ConvBlock(width, width, (3, 3), (1, 1), _STYLE, act=False)
        self.shortcut = (
            nn.Identity() if channels == width else ConvBlock(channels, width, (1, 1), stride, _STYLE, act=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return activate(self.second(self.first(x)) + self.shortcut(x), 0)


class _Network(nn.ModuleList):
    def __init__(self, channels: int, stages: int, slice_axis: int) -> None:
        super().__init__([ConvBlock(channels, _WIDTHS[0], (7, 7), (2, 2), _STYLE)])
        for inputs, width in pairwise(_WIDTHS[: stages + 1]):
            self.append(nn.Sequential(_BasicBlock(inputs, width), _BasicBlock(width, width)))
        self._slice_dim = 2 + slice_axis

    def forward(self, image: Tensor) -> list[Tensor]:
        is_volume = image.ndim == 5
        x = image.movedim(self._slice_dim, 1).flatten(0, 1) if is_volume else image
        features = []
        for index, stage in enumerate(self):
            x = stage(nn.functional.max_pool2d(x, 3, 2, 1) if index == 1 else x)
            features.append(x.unflatten(0, (image.shape[0], -1)).movedim(1, self._slice_dim) if is_volume else x)
        return features
