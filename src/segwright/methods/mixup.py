"""Mixup: training on blends of two samples."""

from dataclasses import replace

import numpy as np

from segwright.methods.mixing import Mixed, Mixing
from segwright.sampling.batch import Batch

_LEAST_SHARE = 0.3


class Mixup(Mixing):
    """Blends each sample with its partner, and scores the blend against the labels of both."""

    apply_order = 30
    name = "mixup"

    def mix(self, batch: Batch, partners: Batch, share: float, rng: np.random.Generator) -> Mixed:
        share = min(max(share, _LEAST_SHARE), 1 - _LEAST_SHARE)
        inputs = {name: partners.inputs[name].lerp(image, share) for name, image in batch.inputs.items()}
        return [(share, replace(batch, inputs=inputs)), (1 - share, replace(partners, inputs=inputs))]
