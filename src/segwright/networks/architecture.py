"""The class through which the planner, training and inference use a network without knowing its layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from segwright.choices import flatten_section
from segwright.errors import format_list
from segwright.kernels.library import PANEL
from segwright.networks.blocks import EXPANSION
from segwright.networks.dendrites import Site, grow_dendrites
from segwright.networks.modules import Cost
from segwright.networks.structure import NetworkStructure
from segwright.networks.unet import Classifier, UNet, UNetConfig, unet_cost
from segwright.volumes.box import Shape


@dataclass(frozen=True)
class Head:
    """What a task requires of a network: the numbers of output channels and of decoders."""

    outputs: int
    decoders: int = 1
    """With 0, the network returns one vector for its whole input."""
    build: Callable[[Callable[[int], UNet]], nn.Module] | None = field(default=None, compare=False)
    """Builds a task-specific network. Its argument is a function that returns a new U-Net with N outputs."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A network without weights: how to build it, what it costs, and which inputs it takes.

    This class is the U-Net. Every other architecture has a U-Net's stages too, and overrides what differs, chiefly
    `_build_plain` and `_plain_cost`, which leave out dendrites.
    """

    network: UNetConfig
    channels: int
    head: Head
    structure: NetworkStructure = field(default_factory=NetworkStructure)

    role: ClassVar[str] = ""
    """The comment on the section `network` in `plan.yaml`, if that section does not describe a plain U-Net."""
    dropout_remedy: ClassVar[str] = "Train with network.dropout=0.2."
    is_custom: ClassVar[bool] = False
    has_fixed_window: ClassVar[bool] = False
    """Whether it must predict in windows of the training patch's size."""
    learns_positions: ClassVar[bool] = False
    """Whether it learns absolute positions, so that mirroring an upright image would mislead it."""

    @property
    def divisor(self) -> Shape:
        """What the input's size must be a multiple of, along each axis."""
        return self.network.divisor

    @property
    def dims(self) -> int:
        return len(self.divisor)

    @property
    def allows_wide_windows(self) -> bool:
        return self.network.norm == "batch" and not self.has_fixed_window  # instance norm depends on the window

    @property
    def has_fixed_pass(self) -> bool:
        """Whether every pass runs the same operations, and reads no value, so that a GPU may replay it."""
        return not self.is_custom

    @property
    def suits_kernels(self) -> bool:
        """Whether nearly all its work is in layers that Segwright's CPU kernels run."""
        is_plain_unet = type(self) is Architecture and not self.network.mobile
        return is_plain_unet and not any(width % PANEL for width in self.network.widths)

    @property
    def activations_per_voxel(self) -> float:
        """The peak number of values in memory during prediction, per voxel of a window."""
        width = self.network.widths[0]
        # Five copies: the skip, the upsampled features, their concatenation (two), and the result.
        copies = 5 + 2 * max(self.head.decoders - 1, 0) + (EXPANSION if self.network.mobile else 0)
        values: float = copies * width + 3 * self.channels
        if (
            self.structure != NetworkStructure()
        ):  # cells' nodes, dendrites and the head's full output all stay in memory
            values += 2 * self.structure.cost * (width + self.head.outputs)
        return values

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights take in prediction."""
        return 4 * self.cost(self.divisor).parameters

    def cost(self, patch: Shape) -> Cost:
        """Return the cost of one forward pass over a patch."""
        return self._plain_cost(patch) * self.structure.cost

    def describe(self) -> str:
        """Return a few words on the network, for the log."""
        return f"widths {format_list(self.network.widths, 12)}"

    def build(self) -> nn.Module:
        """Return a new network with random weights."""
        return grow_dendrites(self._build_plain(), self.structure.grown)

    def build_for_training(self, patch: Shape, prior: Tensor | None) -> nn.Module:
        """Return a new network to train on `patch`, whose outputs start near the logits `prior`."""
        network = self.build()
        if prior is not None and self.network.init == "uniform":
            network.state_dict()["head.bias"].copy_(prior)
        return network

    def build_empty(self) -> nn.Module:
        """Return the network on the meta device, which costs no time or memory."""
        with torch.device("meta"):
            return replace(self, network=self.network.model_copy(update={"init": "uniform"})).build()

    def load_pretrained(self, network: nn.Module) -> None:
        """Load published weights, if there are any, into a network that is about to train from scratch."""

    def load(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """Return the trained network, on the CPU in single precision. The weights must not include side heads."""
        network = self.build_empty()
        network.load_state_dict(weights, assign=not self.is_custom)  # the user's parameters may be tied
        return network.cpu().float().eval().requires_grad_(False)

    def kept_settings(self) -> dict[str, Any]:
        """Return the settings that a run must have to start from this network's weights, by dotted key."""
        grown = [site.model_dump() for site in self.structure.grown]
        return flatten_section("network", self.network) | ({"grown": grown} if grown else {})

    def is_output_layer(self, site: Site) -> bool:
        """Return whether a dendrite's site is a head, which a network with different outputs cannot reuse."""
        return site.name.partition(".")[0] in ("head", "side_head")

    def _build_plain(self) -> nn.Module:
        if self.head.build:
            return self.head.build(self._build_unet)
        unet = self._build_unet(self.head.outputs)
        if self.head.decoders:
            return unet
        return Classifier(unet.encoder, self.network.widths[-1], self.head.outputs, self.dims)

    def _build_unet(self, outputs: int) -> UNet:
        return UNet(self.network, self.channels, outputs)

    def _plain_cost(self, patch: Shape) -> Cost:
        return unet_cost(self.network, self.channels, self.head.outputs, patch, self.head.decoders)


def round_up_shape(shape: Shape, divisor: Shape) -> Shape:
    """Return `shape` with each axis rounded up to a multiple of `divisor`."""
    return tuple(int(-(-size // step) * step) for size, step in zip(shape, divisor, strict=True))
