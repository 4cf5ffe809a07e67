"""CutMix: a box from another sample, pasted into the image and into its dense targets alike."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from segwright.methods.mixing import Mixed, Mixing
from segwright.sampling.batch import Batch, Target
from segwright.volumes.box import Box, Shape


class CutMix(Mixing):
    name: ClassVar[str] = "cutmix"

    def mixed(self, batch: Batch, partners: Batch, share: float, rng: np.random.Generator) -> Mixed:
        box = cut_box(tuple(batch.inputs["image"].shape[2:]), share, rng)

        def pasted(own: Tensor, other: Tensor) -> Tensor:
            result = own.clone()
            result[:, :, *box.slices] = other[:, :, *box.slices]
            return result

        def target(own: Target, other: Target) -> Target:
            undrawn = None
            if own.undrawn is not None and other.undrawn is not None:
                undrawn = pasted(own.undrawn.expand_as(own.values), other.undrawn.expand_as(own.values))
            return Target(pasted(own.values, other.values), pasted(own.weight, other.weight), undrawn)

        inputs = {name: pasted(own, partners.inputs[name]) for name, own in batch.inputs.items()}
        if all(own.values.shape[2:].numel() == 1 for own in batch.targets.values()):  # labels of whole images
            kept = 1 - math.prod(box.shape) / batch.inputs["image"].shape[2:].numel()
            return [(kept, replace(batch, inputs=inputs)), (1 - kept, replace(partners, inputs=inputs))]
        targets = {name: target(own, partners.targets[name]) for name, own in batch.targets.items()}
        return [(1.0, replace(batch, inputs=inputs, targets=targets))]


def cut_box(shape: Shape, share: float, rng: np.random.Generator) -> Box:
    """Wholly inside, and leaving at least that share of the volume."""
    sides = tuple(int(length * (1 - share) ** (1 / len(shape))) for length in shape)
    return Box.of(sides, tuple(int(rng.integers(length - side + 1)) for length, side in zip(shape, sides, strict=True)))
