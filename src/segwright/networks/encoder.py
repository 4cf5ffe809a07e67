"""Another package's encoder, from the entry point `segwright.encoders`, with Segwright's decoder or head on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import ConfigDict
from torch import Tensor, nn

from segwright.choices import Choices, build_config, flatten_section
from segwright.config import Config
from segwright.errors import InputError, format_list, format_shape
from segwright.kernels.library import PANEL
from segwright.networks.architecture import Architecture
from segwright.networks.blocks import ConvBlock
from segwright.networks.modules import LAYERS, Cost, count_flops, count_parameters, layer_cost, record_calls
from segwright.networks.unet import Classifier, Stages, UNet, build_stages, decoder_cost, stage_costs, stage_voxels
from segwright.plugins import load_plugin
from segwright.volumes.box import Shape


class Encoder(Config):
    """A backbone that returns feature maps. Segwright adds the decoder or the head that the task needs.

    A subclass's fields are its settings: `--set encoder.name=NAME --set encoder.FIELD=VALUE`.
    """

    suits_kernels: ClassVar[bool] = False
    """Whether it is made of Segwright's blocks, which the CPU kernels run."""
    allows_wide_windows: ClassVar[bool] = False
    """Whether its features do not depend on the size of the window, as they do with instance norm or attention."""
    has_fixed_pass: ClassVar[bool] = False
    """Whether every pass runs the same operations, and reads no value, so that a GPU may replay it."""

    def build(self, channels: int, dims: int) -> nn.Module:
        """Return a module with random weights, for images with `channels` channels and `dims` spatial axes.

        It maps (samples, channels, *size) to a list of feature maps (samples, feature channels, *size / stride), the
        finest first. It must take any size that is a multiple of the last stride.
        """
        raise NotImplementedError

    def feature_channels(self) -> Sequence[int]:
        """Return the number of channels of each feature map."""
        raise NotImplementedError

    def feature_strides(self, dims: int) -> Sequence[int | Sequence[int]]:
        """Return how many times smaller than the input each feature map is: one number, or one for each axis."""
        raise NotImplementedError

    def load_pretrained(self, module: nn.Module) -> None:
        """Load weights into the module from `build`. It is called only when a run starts from scratch."""

    def describe_weights(self) -> str:
        """Return a few words that follow the encoder's name in the log."""
        return ""

    def cost(self, channels: int, patch: Shape) -> Cost:
        """Return the cost of one forward pass, by which the planner fits the patch to the budget.

        By default, the convolutions and linear layers are counted on a small input, and scaled by the voxels.
        """
        cost = _measure_cost_per_voxel(type(self), self.model_dump_json(), channels, len(patch))
        return Cost(cost.flops * math.prod(patch), cost.activations * math.prod(patch), cost.parameters)


def _axis_strides(encoder: Encoder, dims: int) -> list[Shape]:
    return [(stride,) * dims if isinstance(stride, int) else tuple(stride) for stride in encoder.feature_strides(dims)]


@cache
def _measure_cost_per_voxel(encoder_type: type[Encoder], settings: str, channels: int, dims: int) -> Cost:
    """Run an encoder on a small, blank patch, and refuse feature maps of other shapes than it declares."""
    encoder = encoder_type.model_validate_json(settings)
    strides = _axis_strides(encoder, dims)
    patch = 2 * np.array(strides[-1])
    x = torch.zeros(1, channels, *patch)
    with torch.random.fork_rng([]):
        module = encoder.build(channels, dims).eval()
        layers = [layer for layer in module.modules() if isinstance(layer, LAYERS)]
        try:
            *calls, (_, _, features) = record_calls([*layers, module], lambda: module(x))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The encoder {encoder_type.__name__} cannot take an input of {format_shape(x.shape)} "
                f"({str(error).splitlines()[0]}). Check that it is made for these channels and axes."
            ) from error
    found = [format_shape(each.shape[1:]) for each in features]
    maps = zip(encoder.feature_channels(), strides, strict=False)
    declared = [format_shape([width, *patch // stride]) for width, stride in maps]
    if found != declared:
        raise InputError(
            f"The encoder {encoder_type.__name__} returns feature maps of {format_list(found)}, but declares "
            f"{format_list(declared)}. Correct its feature_channels and feature_strides."
        )
    voxels = x[0, 0].numel()
    flops = sum(count_flops(*call) for call in calls)
    activations = sum(output.numel() for _, _, output in calls)
    return Cost(flops / voxels, activations / voxels, count_parameters(module))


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
    totals = _axis_strides(encoder, dims)
    stem = []  # the stages in front, which halve the input until it has the first feature map's size
    total = np.ones(dims, int)
    while (total != totals[0]).any():
        stem.append(total)
        total = np.where(totals[0] % (2 * total) == 0, 2 * total, totals[0])
    strides = [[1] * dims] + [(np.array(after) // before).tolist() for before, after in pairwise([*stem, *totals])]
    if choices.choose("network.strides", strides, "They follow the encoder's.") != strides:
        raise InputError(f"The encoder {section.name} needs network.strides={strides}. Leave that setting out.")


class _AdaptedEncoder(nn.Module):
    """Returns a feature map per U-Net stage: the finest from a stem, the rest projected from the backbone's maps."""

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
        return self.encoder.allows_wide_windows and super().allows_wide_windows

    @property
    def has_fixed_pass(self) -> bool:
        return self.encoder.has_fixed_pass

    @property
    def suits_kernels(self) -> bool:
        return self.encoder.suits_kernels and not any(width % PANEL for width in self.network.widths)

    @property
    def activations_per_voxel(self) -> float:
        encoder = self.encoder.cost(self.channels, self.divisor).activations / math.prod(self.divisor)
        return super().activations_per_voxel + encoder

    def describe(self) -> str:
        return f"with the encoder {self.name}{self.encoder.describe_weights()}"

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
