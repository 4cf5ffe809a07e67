"""What deep supervision and auxiliary outputs share: the same loss on each output, against resized targets."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from segwright.engine.terms import Term
from segwright.methods.base import Setup
from segwright.sampling.batch import Batch

ROLE = "weigh the network's side outputs"


def supervise_outputs(setup: Setup, weights: Callable[[int], Sequence[float]]) -> Setup:
    """Return a setup whose training loss covers every output. `weights` maps the number of outputs to their weights."""

    def criterion(outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        if not setup.network.training:
            return setup.criterion(outputs[:1], batch)
        return {
            f"{name}_{level}" if level else name: replace(term, weight=weight * term.weight)
            for level, (weight, output) in enumerate(zip(weights(len(outputs)), outputs, strict=True))
            if weight
            for name, term in setup.criterion([output], batch.resize_targets(output) if level else batch).items()
        }

    return replace(setup, criterion=criterion)
