"""The U-Net as an `Architecture`. The other architectures build on it, since they all have its stages."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from segwright.choices import flatten_section
from segwright.engine.hardware import Precision
from segwright.errors import format_list
from segwright.networks.architecture import Architecture
from segwright.networks.blocks import EXPANSION
from segwright.networks.cost import Cost, cost_of
from segwright.networks.frozen import freeze
from segwright.networks.structure import Structure
from segwright.networks.unet import Classifier, UNet, UNetConfig
from segwright.volumes.box import Shape

_FULL_SIZE_ACTIVATIONS = 5  # the skip, the upsampled features, both joined, and the result


@dataclass(frozen=True, kw_only=True)
class UNetArchitecture(Architecture):
    """A U-Net, or for a whole-image head its encoder alone."""

    network: UNetConfig

    adjustable_settings: ClassVar[tuple[str, ...]] = ("network.dropout",)

    @property
    def divisor(self) -> Shape:
        return self.network.divisor

    @property
    def allows_wide_windows(self) -> bool:
        return self.network.norm == "batch" and not self.has_fixed_window  # instance norm measures each window

    @property
    def activations_per_voxel(self) -> float:
        width = self.network.widths[0]
        copies = _FULL_SIZE_ACTIVATIONS + 2 * max(self.head.decoders - 1, 0)
        if self.network.mobile:
            copies += EXPANSION
        values: float = copies * width + 3 * self.channels
        # A cell holds its nodes, a module its dendrites, and the head its whole output.
        if self.structure != Structure():
            values += 2 * self.structure.cost * (width + self.head.outputs)
        return values

    def weight_bytes(self, device: torch.device, precision: Precision) -> int:
        uses_winograd = device.type == "cpu" and precision == "fp32" and self.dims == 3
        bytes_per_weight = 8 if uses_winograd else 4  # Winograd's kernels are twice the size
        return bytes_per_weight * self.cost(self.divisor).parameters

    def describe(self) -> str:
        return f"widths {format_list(self.network.widths, 12)}"

    def explain(self, budget_reason: str) -> str:
        return budget_reason

    def build_plain(self) -> nn.Module:
        if self.head.build:
            return self.head.build(self.build_unet)
        return self.build_unet(self.head.outputs) if self.head.is_dense else self.build_classifier()

    def build_unet(self, outputs: int) -> UNet:
        """Return a new U-Net with that many outputs."""
        return UNet(self.network, self.channels, outputs)

    def build_classifier(self) -> nn.Module:
        """Return a new encoder with a whole-image head."""
        encoder = self.build_unet(self.head.outputs).encoder
        return Classifier(encoder, self.network.widths[-1], self.head.outputs, self.dims)

    def plain_cost(self, patch: Shape) -> Cost:
        return cost_of(self.network, self.channels, self.head.outputs, patch, self.head.decoders)

    def build_for_training(self, patch: Shape, prior: Tensor | None) -> nn.Module:
        network = self.build()
        if prior is not None and self.network.init == "uniform":
            network.state_dict()["head.bias"].copy_(prior)
        return network

    def build_empty(self) -> nn.Module:
        """Return the network without any values, which costs no time or memory."""
        uninitialised = replace(self, network=self.network.model_copy(update={"init": "uniform"}))
        with torch.device("meta"):
            return uninitialised.build()

    def load_plain(self, weights: Mapping[str, Tensor]) -> nn.Module:
        network = self.build_empty()
        used = {name: tensor for name, tensor in weights.items() if not name.startswith("side_head.")}
        network.load_state_dict(used, assign=True)
        return network.cpu().float().eval().requires_grad_(False)

    def load_for_prediction(
        self, weights: Mapping[str, Tensor], device: torch.device, precision: Precision, batch_statistics: bool = False
    ) -> nn.Module:
        return freeze(self.load_plain(weights), device, precision, batch_statistics=batch_statistics)

    def kept_settings(self) -> dict[str, Any]:
        return flatten_section("network", self.network) | super().kept_settings()
