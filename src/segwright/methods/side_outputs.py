"""Deep supervision and auxiliary outputs: the same loss on each of a network's outputs, against resized targets."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic import NonNegativeFloat
from torch import Tensor

from segwright.engine.terms import Term
from segwright.errors import InputError
from segwright.methods.base import Method, Setup
from segwright.networks.unet import UNet
from segwright.sampling.batch import Batch

_DEFAULT_WEIGHTS = {2: (1.0, 0.4), 3: (0.7, 0.2, 0.1)}
_ROLE = "weigh the network's side outputs"


class DeepSupervision(Method):
    """Gives the decoder's coarser stages heads, and weighs the outputs as nnU-Net does."""

    apply_order = 10
    role = _ROLE

    def applied(self, setup: Setup) -> Setup:
        if not isinstance(setup.network, UNet):
            return _supervise_outputs(setup, self._output_weights)
        shares = [share for share in level_weights(len(setup.network.decoder)) if share]
        setup.network.add_side_heads(len(shares) - 1)
        return _supervise_outputs(setup, lambda _: shares)

    def _output_weights(self, count: int) -> Sequence[float]:
        if count == 1:
            raise InputError("deep-supervision needs several outputs, and this network returns one. Leave it out.")
        return level_weights(count)


def level_weights(levels: int) -> list[float]:
    """Return weights that sum to 1: halving from the finest level, with 0 for the coarsest of several."""
    raw = [0.5**level for level in range(levels - 1)] + [0.0] if levels > 1 else [1.0]
    return [weight / sum(raw) for weight in raw]


class AuxiliaryOutputs(Method):
    """Weighs the outputs as the user says. The weights are not normalised."""

    apply_order = 20
    role = _ROLE
    weights: tuple[NonNegativeFloat, ...] = ()
    """The main output's first. Two or three outputs have usual ones."""

    def applied(self, setup: Setup) -> Setup:
        if isinstance(setup.network, UNet):
            stages = len(setup.network.config.widths)
            setup.network.add_side_heads(min(len(self.weights) or 3, stages) - 1)
        return _supervise_outputs(setup, self._output_weights)

    def _output_weights(self, count: int) -> Sequence[float]:
        weights = self.weights or _DEFAULT_WEIGHTS.get(count, ())
        if len(weights) != count:
            raise InputError(
                f"auxiliary_outputs.weights has {len(weights)} numbers, but the network gives {count} output(s). "
                "Give one for each, or leave the method out."
            )
        return weights


def _supervise_outputs(setup: Setup, weights: Callable[[int], Sequence[float]]) -> Setup:
    """Return a setup whose loss covers every output in training. `weights` gives a weight for each of that many."""

    def criterion(outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        if not setup.network.training:
            return setup.criterion(outputs[:1], batch)
        return {
            f"{name}_{level}" if level else name: replace(term, weight=share * term.weight)
            for level, (share, output) in enumerate(zip(weights(len(outputs)), outputs, strict=True))
            if share
            for name, term in setup.criterion([output], batch.resize_targets(output) if level else batch).items()
        }

    return replace(setup, criterion=criterion)
