"""A relaxed conditional random field for sparse labels (Obukhov et al. 2019)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from segwright.config import UnitInterval
from segwright.engine.loop import Loop
from segwright.engine.terms import Term, ratio
from segwright.errors import InputError
from segwright.methods.base import Method, MethodPlugin, Setup
from segwright.sampling.batch import Batch

_LAGS = (2, 4)  # in voxels


class GatedCrf(Method):
    """Charges for giving different classes to near voxels that look alike, which carries strokes out to the edges."""

    apply_order = 25
    weight: NonNegativeFloat = 12.0
    sigma: PositiveFloat = 0.3
    """The difference in normalised intensity up to which two voxels look alike."""
    start: UnitInterval = 0.2
    """The progress from which it counts. An untrained network would satisfy it with one class everywhere."""

    def applied(self, setup: Setup) -> Setup:
        if not setup.has_exclusive_classes:
            raise InputError("gated-crf is for semantic segmentation, with classes that do not overlap. Leave it out.")
        plugin = _CrfPlugin(self, setup)
        return replace(setup, criterion=plugin.compute_terms, plugins=(*setup.plugins, plugin))


class _CrfPlugin(MethodPlugin):
    config: GatedCrf
    progress = 0.0

    def before_step(self, loop: Loop) -> None:
        self.progress = loop.progress

    def compute_terms(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        terms = self.setup.criterion(outputs, batch)
        if self.progress < self.config.start or not outputs[0].requires_grad:  # the validation loss stays comparable
            return terms
        sums = measure_disagreement(outputs[0].float().softmax(1), batch.inputs["image"], self.config.sigma)
        return terms | {"gated_crf": Term(sums, ratio, self.config.weight)}


def measure_disagreement(probabilities: Tensor, image: Tensor, sigma: float) -> Tensor:
    """Return the summed chance that two near voxels differ in class, weighted by their likeness, and their number."""
    total = probabilities.new_zeros(())
    pairs = 0
    for dim, length in enumerate(image.shape[2:], 2):
        for lag in (lag for lag in _LAGS if 4 * lag <= length):  # not across a slab of thick slices
            first, second = ((start, length - lag) for start in (0, lag))
            differences = (image.narrow(dim, *first) - image.narrow(dim, *second)).square().mean(1)
            agreement = (probabilities.narrow(dim, *first) * probabilities.narrow(dim, *second)).sum(1)
            total = total + (torch.exp(differences / (-2 * sigma**2)) * (1 - agreement)).sum()
            pairs += agreement.numel()
    return torch.stack([total, total.new_full((), pairs)])
