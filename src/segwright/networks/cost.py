"""What a U-Net costs, counted from its description."""

import math
from dataclasses import dataclass

from segwright.networks.blocks import EXPANSION
from segwright.networks.transformer import TransformerConfig
from segwright.networks.unet import UNetConfig
from segwright.volumes.box import Shape

DECODERS = {"count": 2, "classify": 0}
"""For the tasks whose networks do not have one."""


@dataclass(frozen=True)
class Cost:
    flops: float
    """Of the convolutions, for one sample's forward pass. A multiply-add counts as two."""
    activations: float
    """Values that the convolutions put out, for one sample."""
    parameters: int
    """In the convolutions' kernels."""

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.flops * factor, self.activations * factor, round(self.parameters * factor))


def cost_of(config: UNetConfig, channels: int, outputs: int, patch: Shape, decoders: int = 1) -> Cost:
    layers: list[tuple[int, int, float]] = []  # kernel weights, width, and the positions it is applied at
    voxels, source = float(math.prod(patch)), channels
    for stage, width in enumerate(config.widths):
        taps, pooled = math.prod(config.kernels[stage]), math.prod(config.strides[stage])
        voxels /= pooled
        if stage:  # the transposed convolution that leads back
            layers += [(source * width * pooled, source * pooled, voxels)] * decoders
        convolutions = config.encoder_blocks[stage]
        if config.residual:
            convolutions = 2 * convolutions + (stage == 0)
            if stage and source != width:
                layers.append((source * width, width, voxels))
        sources = [source] + [width] * (convolutions - 1)
        if config.mobile and stage:
            for index, each in enumerate(sources[: config.encoder_blocks[stage]]):
                wide = EXPANSION * each
                layers += [(each * wide, wide, voxels * (1 if index else pooled)), (wide * taps, wide, voxels)]
                layers.append((wide * width, width, voxels))
            sources = []
        if stage < len(config.decoder_blocks):
            sources += (
                [width * (1 if config.skips == "add" else 2)] + [width] * (config.decoder_blocks[stage] - 1)
            ) * decoders
        layers += [(each * width * taps, width, voxels) for each in sources]
        source = width
    layers.append((config.widths[0] * outputs, outputs, math.prod(patch)))
    return Cost(
        flops=sum(2 * weights * positions for weights, _, positions in layers),
        activations=sum(width * positions for _, width, positions in layers),
        parameters=sum(weights for weights, _, _ in layers),
    )


def with_transformer(cost: Cost, config: TransformerConfig, network: UNetConfig, patch: Shape) -> Cost:
    """Roughly: the U-Net's encoder stands in for the layers that enlarge the tokens."""
    tokens = math.prod(patch) // math.prod(network.divisor)
    flops = tokens * (2 * config.block_weights + 4 * tokens * config.width * config.depth)
    return Cost(
        cost.flops + flops,
        cost.activations + 4 * tokens * config.width * config.depth,
        cost.parameters + config.block_weights,
    )
