"""The class through which another package offers an encoder, under the entry point `segwright.encoders`."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import nn

from segwright.config import Config
from segwright.errors import InputError, format_list, format_shape
from segwright.networks.cost import Cost, measure_cost
from segwright.volumes.box import Shape


class Encoder(Config):
    """A backbone that returns feature maps. Segwright adds the decoder or the head that the task needs.

    A subclass's fields are its settings: `--set encoder.name=NAME --set encoder.FIELD=VALUE`.
    """

    def build(self, channels: int, dims: int) -> nn.Module:
        """Return a module with random weights, for images with that many channels and axes.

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

    def cost(self, channels: int, patch: Shape) -> Cost:
        """Return the cost of one forward pass, by which the planner fits the patch to the budget.

        By default, the convolutions and linear layers are counted on a small input, and scaled by the voxels.
        """
        cost = _measure_cost_per_voxel(type(self), self.model_dump_json(), channels, len(patch))
        return Cost(cost.flops * math.prod(patch), cost.activations * math.prod(patch), cost.parameters)


def axis_strides(encoder: Encoder, dims: int) -> list[Shape]:
    """Return the stride of each of an encoder's feature maps along each axis."""
    return [(stride,) * dims if isinstance(stride, int) else tuple(stride) for stride in encoder.feature_strides(dims)]


def check_features(encoder: Encoder, module: nn.Module, channels: int, patch: Shape) -> None:
    """Run an encoder's module on a blank patch, and refuse feature maps of other shapes than it declares."""
    name = type(encoder).__name__
    x = torch.zeros(1, channels, *patch)
    try:
        with torch.no_grad():
            found = [tuple(features.shape[1:]) for features in module.eval()(x)]
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The encoder {name} cannot take an input of {format_shape(x.shape)} ({str(error).splitlines()[0]}). "
            "Check that it is made for these channels and axes."
        ) from error
    declared = [
        (width, *(length // step for length, step in zip(patch, stride, strict=True)))
        for width, stride in zip(encoder.feature_channels(), axis_strides(encoder, len(patch)), strict=False)
    ]
    if found != declared:
        raise InputError(
            f"The encoder {name} returns feature maps of {format_list(map(format_shape, found))}, but declares "
            f"{format_list(map(format_shape, declared))}. Correct its feature_channels and feature_strides."
        )


@cache
def _measure_cost_per_voxel(encoder_type: type[Encoder], settings: str, channels: int, dims: int) -> Cost:
    encoder = encoder_type.model_validate_json(settings)
    patch = tuple(2 * step for step in axis_strides(encoder, dims)[-1])
    with torch.random.fork_rng([]):
        module = encoder.build(channels, dims)
        check_features(encoder, module, channels, patch)
        cost = measure_cost(module, torch.zeros(1, channels, *patch))
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return Cost(cost.flops / math.prod(patch), cost.activations / math.prod(patch), parameters)
