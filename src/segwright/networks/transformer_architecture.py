"""A transformer with a decoder or a whole-image head, as an `Architecture`."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from segwright.choices import flatten_section
from segwright.engine.hardware import Precision
from segwright.networks.architecture import Architecture
from segwright.networks.cost import Cost
from segwright.networks.transformer import TransformerConfig, image_kind
from segwright.networks.transformer_heads import ImageClassifier, Unetr
from segwright.networks.unet_rules import isotropic_stages
from segwright.volumes.box import Shape

_WIDEST_WITH_LEAN_DECODER = 256


class TransformerSection(TransformerConfig):
    """The section `transformer` of a plan."""

    enabled: bool = False


@dataclass(frozen=True, kw_only=True)
class TransformerArchitecture(Architecture):
    """A transformer as the encoder. `network` describes the decoder, and a token is a voxel of its deepest stage."""

    transformer: TransformerSection

    has_fixed_window = True
    learns_positions = True
    adjustable_settings = ("network.dropout", "transformer.stochastic_depth")

    def weight_bytes(self, device: torch.device, precision: Precision) -> int:
        return super().weight_bytes(device, precision) + 4 * self.transformer.block_weights  # what upsamples the tokens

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
    if config.width > _WIDEST_WITH_LEAN_DECODER:
        settings |= {"network.residual": True, "network.skips": "concatenate", "network.norm": "instance"}
        settings["optimizer.slow_share"] = 0.02
    return settings | stages if stages.keys().isdisjoint(given) else settings
