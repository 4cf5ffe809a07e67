"""Deep supervision: a loss on the decoder's coarser stages too."""

from collections.abc import Sequence

from segwright.errors import InputError
from segwright.methods.base import Method, Setup
from segwright.methods.side_outputs import ROLE, supervise_outputs
from segwright.networks.modules import MultiScaleNetwork


class DeepSupervision(Method):
    """Adds heads to the decoder's coarser stages, and weights the outputs as nnU-Net does."""

    apply_order = 10
    keeps_step_fixed = True
    role = ROLE

    def applied(self, setup: Setup) -> Setup:
        if not isinstance(setup.network, MultiScaleNetwork):
            return supervise_outputs(setup, self._output_weights)
        shares = [share for share in level_weights(setup.network.levels - 1) if share]
        setup.network.add_side_heads(len(shares) - 1)
        return supervise_outputs(setup, lambda _: shares)

    def _output_weights(self, count: int) -> Sequence[float]:
        if count == 1:
            raise InputError("deep-supervision needs several outputs, and this network returns one. Leave it out.")
        return level_weights(count)


def level_weights(levels: int) -> list[float]:
    """Return weights that sum to 1: halving from the finest level, with 0 for the coarsest of several."""
    raw = [0.5**level for level in range(levels - 1)] + [0.0] if levels > 1 else [1.0]
    return [weight / sum(raw) for weight in raw]
