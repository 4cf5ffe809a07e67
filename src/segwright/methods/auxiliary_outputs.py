"""Auxiliary outputs: a loss on each of the network's outputs."""

from collections.abc import Sequence

from pydantic import NonNegativeFloat

from segwright.errors import InputError
from segwright.methods.base import Method, Setup
from segwright.methods.side_outputs import ROLE, supervise_outputs
from segwright.networks.modules import MultiScaleNetwork

_DEFAULT_WEIGHTS = {2: (1.0, 0.4), 3: (0.7, 0.2, 0.1)}


class AuxiliaryOutputs(Method):
    """Weights the loss on each output as the user specifies. The weights are not normalised."""

    apply_order = 20
    keeps_step_fixed = True
    role = ROLE
    weights: tuple[NonNegativeFloat, ...] = ()
    """One weight per output, the main output first. There are defaults for two and for three outputs."""

    def applied(self, setup: Setup) -> Setup:
        if isinstance(setup.network, MultiScaleNetwork):
            setup.network.add_side_heads(min(len(self.weights) or 3, setup.network.levels) - 1)
        return supervise_outputs(setup, self._output_weights)

    def _output_weights(self, count: int) -> Sequence[float]:
        weights = self.weights or _DEFAULT_WEIGHTS.get(count, ())
        if len(weights) != count:
            raise InputError(
                f"auxiliary_outputs.weights has {len(weights)} numbers, but the network gives {count} output(s). "
                "Give one for each, or leave the method out."
            )
        return weights
