"""CutMix: training on samples with a box from another pasted in."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from segwright.methods.mixing import Mixed, Mixing
from segwright.sampling.batch import Batch, Target
from segwright.volumes.box import Box, Shape


class Cutmix(Mixing):
    """Pastes a box from its partner into each sample, and the same box into its dense targets."""

    apply_order = 40
    name = "cutmix"

    def mix(self, batch: Batch, partners: Batch, fraction: float, rng: np.random.Generator) -> Mixed:
        box = cut_box(tuple(batch.inputs["image"].shape[2:]), fraction, rng)
        if all(base.values.shape[2:].numel() == 1 for base in batch.targets.values()):  # labels of whole images
            inputs = paste_box(replace(batch, targets={}), partners, box).inputs
            kept = 1 - math.prod(box.shape) / batch.inputs["image"].shape[2:].numel()
            return [(kept, replace(batch, inputs=inputs)), (1 - kept, replace(partners, inputs=inputs))]
        return [(1.0, paste_box(batch, partners, box))]


def paste_box(batch: Batch, partners: Batch, box: Box) -> Batch:
    """Return the batch with a box of each partner pasted into its inputs and its dense targets."""

    def paste(base: Tensor, partner: Tensor) -> Tensor:
        result = base.clone()
        result[:, :, *box.slices] = partner[:, :, *box.slices]
        return result

    inputs = {name: paste(base, partners.inputs[name]) for name, base in batch.inputs.items()}
    targets = {}
    for name, base in batch.targets.items():
        partner = partners.targets[name]
        undrawn = None
        if base.undrawn is not None and partner.undrawn is not None:
            undrawn = paste(base.undrawn.expand_as(base.values), partner.undrawn.expand_as(base.values))
        targets[name] = Target(paste(base.values, partner.values), paste(base.weight, partner.weight), undrawn)
    return replace(batch, inputs=inputs, targets=targets)


def cut_box(shape: Shape, fraction: float, rng: np.random.Generator) -> Box:
    """Return a random box that lies wholly inside `shape`, and leaves at least `fraction` of it uncovered."""
    sides = tuple(int(length * (1 - fraction) ** (1 / len(shape))) for length in shape)
    return Box.of(sides, tuple(int(rng.integers(length - side + 1)) for length, side in zip(shape, sides, strict=True)))
