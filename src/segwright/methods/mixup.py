"""Mixup: training on blends of two samples."""

from dataclasses import replace

import numpy as np

from segwright.methods.mixing import Mixed, Mixing
from segwright.sampling.batch import Batch

_MIN_FRACTION = 0.3


class Mixup(Mixing):
    """Blends each sample with its partner, and scores the blend against the labels of both."""

    apply_order = 30
    name = "mixup"

    def mix(self, batch: Batch, partners: Batch, fraction: float, rng: np.random.Generator) -> Mixed:
        fraction = min(max(fraction, _MIN_FRACTION), 1 - _MIN_FRACTION)
        inputs = {name: partners.inputs[name].lerp(image, fraction) for name, image in batch.inputs.items()}
        return [(fraction, replace(batch, inputs=inputs)), (1 - fraction, replace(partners, inputs=inputs))]
