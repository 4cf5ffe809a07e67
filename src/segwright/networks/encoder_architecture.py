"""Another package's encoder, with Segwright's decoder or whole-image head, as an `Architecture`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
from pydantic import ConfigDict
from torch import Tensor, nn

from segwright.choices import Choices, build_config, flatten_section
from segwright.config import Config
from segwright.errors import InputError
from segwright.networks.architecture import Architecture
from segwright.networks.blocks import ConvBlock
from segwright.networks.cost import Cost, decoder_cost, layer_cost, stage_costs, stage_voxels
from segwright.networks.encoder import Encoder, axis_strides
from segwright.networks.unet import Classifier, Stages, UNet, build_stages
from segwright.plugins import load_plugin
from segwright.volumes.box import Shape


class EncoderSection(Config):
    """The section `encoder` of a plan: the name of an entry point, and beside it that encoder's own settings."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None

    def load(self) -> Encoder:
        """Return the installed encoder with these settings."""
        assert self.name
        return build_config(load_plugin("encoders", self.name), self.model_extra or {})


def choose_encoder(choices: Choices, dims: int) -> None:
    """Fill in the encoder's settings, and fix the U-Net's strides to fit it. Without an encoder, do nothing."""
    section = choices.section("encoder", EncoderSection)
    if not section.name:
        return
    encoder = section.load()
    choices.choose_section("encoder", "", **encoder.model_dump(mode="json"))
    strides = _stage_strides(axis_strides(encoder, dims))
    if choices.choose("network.strides", strides, "They follow the encoder's.") != strides:
        raise InputError(f"The encoder {section.name} needs network.strides={strides}. Leave that setting out.")


def _stage_strides(totals: list[Shape]) -> list[list[int]]:
    """Return each stage's stride, with stages in front that halve the input until the first feature map's size."""
    first = np.array(totals[0])
    stem = []
    total = np.ones_like(first)
    while (total != first).any():
        stem.append(total)
        total = np.where(first % (2 * total) == 0, 2 * total, first)
    steps = [(np.array(after) // before).tolist() for before, after in pairwise([*stem, *totals])]
    return [[1] * len(first), *steps]


class _AdaptedEncoder(nn.Module):
    """Gives a feature map for each stage of a U-Net: the finest from a stem, the others projected from a backbone's."""

    def __init__(self, backbone: nn.Module, stem: Stages, projections: Sequence[nn.Module]) -> None:
        super().__init__()
        self.backbone = backbone
        self.stem = stem
        self.projections = nn.ModuleList(projections)

    def forward(self, x: Tensor) -> list[Tensor]:
        pairs = zip(self.projections, self.backbone(x), strict=True)
        return [*self.stem(x), *(project(features) for project, features in pairs)]


@dataclass(frozen=True, kw_only=True)
class EncoderArchitecture(Architecture):
    """An installed encoder. `network` describes the decoder, and the stem for resolutions that the encoder skips."""

    name: str
    encoder: Encoder

    role = "The decoder on the encoder: the largest that the budget trains well."

    @property
    def allows_wide_windows(self) -> bool:
        return False  # its norms and its attention are unknown

    @property
    def activations_per_voxel(self) -> float:
        encoder = self.encoder.cost(self.channels, self.divisor).activations / math.prod(self.divisor)
        return super().activations_per_voxel + encoder

    def describe(self) -> str:
        return f"with the encoder {self.name}"

    def _build_unet(self, outputs: int) -> UNet:
        ones = self.network.strides[0]
        widths = zip(self.encoder.feature_channels(), self.network.widths[self._stem_stages :], strict=True)
        projections = [ConvBlock(inputs, width, ones, ones, self.network.style) for inputs, width in widths]
        stem = build_stages(self.network, self.channels, self._stem_stages)
        encoder = _AdaptedEncoder(self.encoder.build(self.channels, self.dims), stem, projections)
        return UNet(self.network, self.channels, outputs, encoder)

    def _build_plain(self) -> nn.Module:
        if self.head.decoders:
            return super()._build_plain()
        widths = self.encoder.feature_channels()
        encoder = _AdaptedEncoder(self.encoder.build(self.channels, self.dims), Stages(), [nn.Identity()] * len(widths))
        return Classifier(encoder, widths[-1], self.head.outputs, self.dims)

    def build_empty(self) -> nn.Module:
        return self.build()  # another package's module may hold tensors that are not stored with its weights

    def load_pretrained(self, network: nn.Module) -> None:
        self.encoder.load_pretrained(network.get_submodule("encoder.backbone"))

    def _plain_cost(self, patch: Shape) -> Cost:
        cost = self.encoder.cost(self.channels, patch)
        if not self.head.decoders:
            return cost
        cost = sum(islice(stage_costs(self.network, self.channels, patch), self._stem_stages), cost)
        voxels = stage_voxels(self.network, patch)
        for stage, inputs in enumerate(self.encoder.feature_channels(), self._stem_stages):
            cost += layer_cost(inputs * self.network.widths[stage], self.network.widths[stage], voxels[stage])
        return cost + decoder_cost(self.network, self.head.outputs, patch, self.head.decoders)

    def kept_settings(self) -> dict[str, Any]:
        return super().kept_settings() | {"encoder.name": self.name} | flatten_section("encoder", self.encoder)

    @property
    def _stem_stages(self) -> int:
        return len(self.network.widths) - len(self.encoder.feature_channels())
