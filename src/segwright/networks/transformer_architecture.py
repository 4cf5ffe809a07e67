"""A transformer with a decoder or a whole-image head, as an `Architecture`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from segwright.choices import flatten_section
from segwright.engine.hardware import Precision
from segwright.networks.cost import Cost
from segwright.networks.on_transformer import ImageClassifier, Unetr
from segwright.networks.transformer import TransformerConfig
from segwright.networks.unet_architecture import UNetArchitecture
from segwright.volumes.box import Shape


class TransformerSection(TransformerConfig):
    """The section `transformer` of a plan."""

    enabled: bool = False


@dataclass(frozen=True, kw_only=True)
class TransformerArchitecture(UNetArchitecture):
    """A transformer as the encoder. `network` describes the decoder, and a token is a voxel of its deepest stage."""

    transformer: TransformerSection

    has_fixed_window: ClassVar[bool] = True
    learns_positions: ClassVar[bool] = True
    adjustable_settings: ClassVar[tuple[str, ...]] = ("network.dropout", "transformer.stochastic_depth")

    def weight_bytes(self, device: torch.device, precision: Precision) -> int:
        return super().weight_bytes(device, precision) + 4 * self.transformer.block_weights  # what upsamples the tokens

    def build_plain(self) -> nn.Module:
        network_type = Unetr if self.head.is_dense else ImageClassifier
        return network_type(self.transformer, self.network, self.channels, self.head.outputs)

    def plain_cost(self, patch: Shape) -> Cost:
        """Return a rough cost, in which the U-Net's encoder stands in for the layers that upsample the tokens."""
        tokens = math.prod(patch) // math.prod(self.divisor)
        weights = self.transformer.block_weights
        activations = 4 * tokens * self.transformer.width * self.transformer.depth
        return super().plain_cost(patch) + Cost(tokens * (2 * weights + activations), activations, weights)

    def kept_settings(self) -> dict[str, Any]:
        return super().kept_settings() | flatten_section("transformer", self.transformer)
