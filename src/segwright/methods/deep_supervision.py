"""Deep supervision: the decoder's coarser stages get heads, and the same loss against shrunken targets."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import interpolate

from segwright.engine.terms import Term
from segwright.errors import InputError
from segwright.methods.protocols import Method, Setup
from segwright.networks.unet import UNet
from segwright.sampling.batch import Batch, Target


class DeepSupervision(Method):
    def applied(self, setup: Setup) -> Setup:
        if not isinstance(setup.network, UNet):
            raise InputError("deep-supervision needs one of Segwright's U-Nets. Leave it out for this network.")
        shares = [share for share in level_weights(len(setup.network.decoder)) if share]
        setup.network.add_side_heads(len(shares) - 1)

        def criterion(outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
            if len(outputs) == 1:  # validation
                return setup.criterion(outputs, batch)
            return {
                f"{name}_{level}" if level else name: replace(term, weight=share * term.weight)
                for level, (share, output) in enumerate(zip(shares, outputs, strict=True))
                for name, term in setup.criterion([output], _shrunk(batch, output) if level else batch).items()
            }

        return replace(setup, criterion=criterion)


def level_weights(levels: int) -> list[float]:
    """Halving from the finest, with 0 for the coarsest of several. They sum to 1."""
    raw = [0.5**level for level in range(levels - 1)] + [0.0] if levels > 1 else [1.0]
    return [weight / sum(raw) for weight in raw]


def _shrunk(batch: Batch, like: Tensor) -> Batch:
    def shrunk(values: Tensor) -> Tensor:
        return interpolate(values, like.shape[2:], mode="nearest-exact")

    return replace(batch, targets={key: Target(shrunk(t.values), shrunk(t.weight)) for key, t in batch.targets.items()})
