"""Mixup and CutMix: each sample is mixed with a partner from its batch, and the mixed batch has a loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from segwright.engine.terms import Term, combine_terms
from segwright.methods.base import Method, Setup
from segwright.randomness import generator
from segwright.sampling.batch import Batch, Stream, Target
from segwright.volumes.box import Box, Shape

Mixed = Sequence[tuple[float, Batch]]
"""The mixed inputs with each set of targets that they are scored against, and its share of the loss."""
_LEAST_SHARE = 0.3


class Mixing(Method):
    """A method that trains on samples mixed with others of their batch."""

    least_batch = 2
    name: ClassVar[str]
    alpha: float = 1.0
    """The parameter of the beta distribution that the share is drawn from. 0 or less turns mixing off."""
    mode: Literal["add", "replace"] = "add"
    """Whether the mixed batch's loss is added to the plain one, which takes a second pass, or replaces it."""
    weight: NonNegativeFloat = 1.0
    loss: Literal["cross-entropy", "all"] = "cross-entropy"
    """The terms that an added loss takes."""
    previews: NonNegativeInt = 0
    """The number of epochs whose first mixed batch is saved as a picture."""

    @property
    def role(self) -> str:  # type: ignore[override]
        return "replace the batch" if self.mode == "replace" else ""

    def mix(self, batch: Batch, partners: Batch, share: float, rng: np.random.Generator) -> Mixed:
        """Mix a batch with its partners, so that about `share` of each sample is kept."""
        raise NotImplementedError

    def applied(self, setup: Setup) -> Setup:
        if self.alpha <= 0:
            return setup
        return replace(
            setup,
            streams=(*setup.streams, partial(MixedStream, self, setup.seed)),
            passes=(*setup.passes, self._terms),
            plain_pass=setup.plain_pass and self.mode == "add",
            previews=setup.previews | ({self.name: self.previews} if self.previews else {}),
        )

    def _terms(self, setup: Setup, batch: Batch) -> dict[str, Term]:
        mixed: Mixed = batch.extras[self.name]
        outputs = setup.outputs(mixed[0][1])
        losses = [
            {name: replace(term, weight=share * term.weight) for name, term in setup.criterion(outputs, part).items()}
            for share, part in mixed
        ]
        if self.mode == "replace":
            return {name: combine_terms([terms[name] for terms in losses]) for name in losses[0]}
        names = [name for name in losses[0] if self.loss == "all" or name.startswith("cross_entropy")]
        added = [terms[name] for terms in losses for name in names or terms]
        return {f"{self.name}_loss": combine_terms(added, self.weight)}


@dataclass(frozen=True)
class MixedStream:
    """Adds the mixed batch to each batch's `extras`. Partners come from all ranks, so their number changes nothing."""

    method: Mixing
    seed: int
    stream: Stream

    def batch(self, step: int, rank: int, world: int) -> Batch:
        batch = self.stream.batch(step, rank, world)
        rng = generator(self.seed, self.method.name, step)
        whole = batch if world == 1 else self.stream.batch(step, 0, 1)
        partners = whole.rows(rng.permutation(len(whole.inputs["image"]))[rank::world].tolist())
        mixed = self.method.mix(batch, partners, float(rng.beta(self.method.alpha, self.method.alpha)), rng)
        return replace(batch, extras={**batch.extras, self.method.name: mixed})


class Mixup(Mixing):
    """Blends each sample with its partner, and scores the blend against the labels of both."""

    apply_order = 30
    name = "mixup"

    def mix(self, batch: Batch, partners: Batch, share: float, rng: np.random.Generator) -> Mixed:
        share = min(max(share, _LEAST_SHARE), 1 - _LEAST_SHARE)
        inputs = {name: partners.inputs[name].lerp(image, share) for name, image in batch.inputs.items()}
        return [(share, replace(batch, inputs=inputs)), (1 - share, replace(partners, inputs=inputs))]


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
