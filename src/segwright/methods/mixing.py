"""What mixup and CutMix share: a partner for each sample, and the loss on the mixed batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt

from segwright.engine.terms import Term, combine_terms
from segwright.methods.base import Method, Setup
from segwright.randomness import generator
from segwright.sampling.batch import Batch, Stream

Mixed = Sequence[tuple[float, Batch]]
"""The mixed inputs with each set of targets that they are scored against, and that set's fraction of the loss."""


class Mixing(Method):
    """A method that trains on samples mixed with others of their batch."""

    least_batch = 2
    name: ClassVar[str]
    alpha: float = 1.0
    """The parameter of the beta distribution that the mixing fraction is sampled from. 0 or less turns mixing off."""
    mode: Literal["add", "replace"] = "add"
    """Whether the mixed batch's loss is added to the plain one, which takes a second pass, or replaces it."""
    weight: NonNegativeFloat = 1.0
    loss: Literal["cross-entropy", "all"] = "cross-entropy"
    """Which loss terms the added loss includes."""
    previews: NonNegativeInt = 0
    """The number of epochs whose first mixed batch is saved as a figure."""

    @property
    def role(self) -> str:  # type: ignore[override]
        return "replace the batch" if self.mode == "replace" else ""

    def mix(self, batch: Batch, partners: Batch, fraction: float, rng: np.random.Generator) -> Mixed:
        """Mix a batch with its partners, so that about `fraction` of each sample is kept."""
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
            {name: replace(term, weight=scale * term.weight) for name, term in setup.criterion(outputs, part).items()}
            for scale, part in mixed
        ]
        if self.mode == "replace":
            return {name: combine_terms([terms[name] for terms in losses]) for name in losses[0]}
        names = [name for name in losses[0] if self.loss == "all" or name.startswith("cross_entropy")]
        added = [terms[name] for terms in losses for name in names or terms]
        return {f"{self.name}_loss": combine_terms(added, self.weight)}


@dataclass(frozen=True)
class MixedStream:
    """Adds the mixed batch to each batch's `extras`. Partners come from all ranks, so any `world` is equivalent."""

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
