"""Counts what a network costs: a U-Net from its description, and any other module by running it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segwright.networks.blocks import EXPANSION
from segwright.networks.unet import UNetConfig
from segwright.volumes.box import Shape


@dataclass(frozen=True)
class Cost:
    """One sample's forward pass: its operations (two for a multiply-add), its layers' output values, its weights."""

    flops: float = 0.0
    activations: float = 0.0
    parameters: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.activations + other.activations, self.parameters + other.parameters)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.flops * factor, self.activations * factor, round(self.parameters * factor))


def layer_cost(weights: int, width: int, positions: float) -> Cost:
    """Return the cost of a layer with that many weights and output channels, applied at that many positions."""
    return Cost(2 * weights * positions, width * positions, weights)


def unet_cost(config: UNetConfig, channels: int, outputs: int, patch: Shape, decoders: int = 1) -> Cost:
    """Return the cost of a U-Net with that many decoders."""
    encoder = sum(stage_costs(config, channels, patch), Cost())
    return encoder + decoder_cost(config, outputs, patch, decoders)


def stage_voxels(config: UNetConfig, patch: Shape) -> list[float]:
    """Return the number of voxels in each stage's feature map."""
    voxels = [float(math.prod(patch))]
    for stride in config.strides[1:]:
        voxels.append(voxels[-1] / math.prod(stride))
    return voxels


def stage_costs(config: UNetConfig, channels: int, patch: Shape) -> Iterator[Cost]:
    """Yield the cost of each stage of the U-Net's encoder."""
    for stage, voxels in enumerate(stage_voxels(config, patch)):
        width = config.widths[stage]
        taps = math.prod(config.kernels[stage])
        blocks = config.encoder_blocks[stage]
        cost = Cost()
        if config.residual and stage and channels != width:  # the shortcut
            cost += layer_cost(channels * width, width, voxels)
        if config.mobile and stage:
            for index, inputs in enumerate([channels] + [width] * (blocks - 1)):
                wide = EXPANSION * inputs
                cost += layer_cost(inputs * wide, wide, voxels * (1 if index else math.prod(config.strides[stage])))
                cost += layer_cost(wide * taps, wide, voxels) + layer_cost(wide * width, width, voxels)
        else:
            convolutions = 2 * blocks + (stage == 0) if config.residual else blocks
            cost += layer_cost((channels + width * (convolutions - 1)) * width * taps, width * convolutions, voxels)
        yield cost
        channels = width


def decoder_cost(config: UNetConfig, outputs: int, patch: Shape, decoders: int) -> Cost:
    """Return the cost of the U-Net's decoders and its head."""
    voxels = stage_voxels(config, patch)
    cost = Cost()
    for stage, blocks in enumerate(config.decoder_blocks):
        width = config.widths[stage]
        upsampled = width * math.prod(config.strides[stage + 1])
        cost += layer_cost(config.widths[stage + 1] * upsampled, upsampled, voxels[stage + 1])
        inputs = width * (blocks if config.skips == "add" else blocks + 1)
        cost += layer_cost(inputs * width * math.prod(config.kernels[stage]), width * blocks, voxels[stage])
    return cost * decoders + layer_cost(config.widths[0] * outputs, outputs, voxels[0])


def measure_cost(module: nn.Module, x: Tensor) -> Cost:
    """Run a module on one sample, and count the cost of its convolutions and linear layers. No timing enters."""
    costs = []

    def count(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        weight = layer.weight
        assert isinstance(weight, Tensor)
        source = inputs[0] if getattr(layer, "transposed", False) else output
        costs.append(Cost(2 * weight.numel() * source.numel() / len(weight), output.numel(), weight.numel()))

    layers = [layer for layer in module.modules() if isinstance(layer, nn.modules.conv._ConvNd | nn.Linear)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    with torch.no_grad():
        module(x)
    for hook in hooks:
        hook.remove()
    return sum(costs, Cost())
