"""CutMix: training on samples with a box from another pasted in."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from segwright.methods.mixing import Mixed, Mixing
from segwright.sampling.batch import Batch, Target
from segwright.volumes.box import Box, Shape


class Cutmix(Mixing):
    """Pastes a box from its partner into each sample, and into its dense targets alike."""

    apply_order = 40
    name = "cutmix"

    def mix(self, batch: Batch, partners: Batch, share: float, rng: np.random.Generator) -> Mixed:
        box = cut_box(tuple(batch.inputs["image"].shape[2:]), share, rng)

        def paste(base: Tensor, partner: Tensor) -> Tensor:
            result = base.clone()
            result[:, :, *box.slices] = partner[:, :, *box.slices]
            return result

        inputs = {name: paste(base, partners.inputs[name]) for name, base in batch.inputs.items()}
        if all(base.values.shape[2:].numel() == 1 for base in batch.targets.values()):  # labels of whole images
            kept = 1 - math.prod(box.shape) / batch.inputs["image"].shape[2:].numel()
            return [(kept, replace(batch, inputs=inputs)), (1 - kept, replace(partners, inputs=inputs))]
        targets = {}
        for name, base in batch.targets.items():
            partner = partners.targets[name]
            undrawn = None
            if base.undrawn is not None and partner.undrawn is not None:
                undrawn = paste(base.undrawn.expand_as(base.values), partner.undrawn.expand_as(base.values))
            targets[name] = Target(paste(base.values, partner.values), paste(base.weight, partner.weight), undrawn)
        return [(1.0, replace(batch, inputs=inputs, targets=targets))]


def cut_box(shape: Shape, share: float, rng: np.random.Generator) -> Box:
    """Return a random box that lies wholly inside the shape, and leaves at least that share of it outside."""
    sides = tuple(int(length * (1 - share) ** (1 / len(shape))) for length in shape)
    return Box.of(sides, tuple(int(rng.integers(length - side + 1)) for length, side in zip(shape, sides, strict=True)))
