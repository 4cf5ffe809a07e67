"""Estimate how good a predicted mask is, without its ground truth."""

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.data.labels.values import unique_values
from segwright.planning.distribution.typical_case import TypicalCase, compute_roughness, measure_texture
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_MIN_PROBABILITY = 0.02  # below it, a probability is the softmax's haze, which grows with the image
_NOISE_ROUGHNESS = 0.8
_ROUGHNESS_MARGIN = 1.15
_INCOMPLETE_FACTOR = 0.5  # it ranks a mask that lacks a class below the complete ones


class Confidence:
    """Accumulates the Dice that a mask would get if the model's own probabilities were right."""

    def __init__(self, labels: LabelScheme) -> None:
        self._labels = labels
        self._sums = torch.zeros(3, labels.outputs, dtype=torch.float64)
        self._highest = 0.0

    def add(self, probabilities: Tensor) -> None:
        """Add any part of the image's probabilities, channels first."""
        scores = probabilities.flatten(1)
        chosen = scores > 0.5 if self._labels.regions else scores == scores.amax(0)
        sums = [(scores * chosen).sum(1), chosen.sum(1), (scores * (scores > _MIN_PROBABILITY)).sum(1)]
        self._sums += torch.stack(sums).cpu()
        foreground = scores if self._labels.regions else scores[1:]
        self._highest = max(self._highest, foreground.max().item())

    def estimate(self, image: Volume, mask: Array, typical: TypicalCase | None) -> float:
        """Return the mean over the predicted classes. For an empty mask, one less the highest probability of any."""
        shared, predicted, expected = self._sums[:, self._labels.structure_outputs()]
        dice = (2 * shared / (predicted + expected))[predicted > 0]
        value = dice.mean().item() if len(dice) else 1 - self._highest
        return discount_confidence(value, image, mask, self._labels, typical)


def discount_confidence(
    confidence: float, image: Volume, mask: Array, labels: LabelScheme, typical: TypicalCase | None
) -> float:
    """Return the confidence, lowered for a mask that lacks usual classes, and 0 where the prediction has failed.

    A network is surest of all where it sees nothing that it knows. So a blank image and noise get 0, and so does an
    empty mask, unless both it and its image are like some in training.
    """
    values = np.array(unique_values(mask))
    found = {structure.name for structure in labels.structures if structure.within(values).any()}
    if all(channel.min() == channel.max() for channel in image.array):
        return 0.0
    if typical is None:
        return confidence if found else 0.0
    texture = measure_texture(image)
    if compute_roughness(texture) > max(_NOISE_ROUGHNESS, _ROUGHNESS_MARGIN * typical.roughness[1]):
        return 0.0
    if not found:
        return confidence if typical.textures and typical.textures.contains(texture) else 0.0
    missing = set(typical.classes) - found
    if missing:
        return _INCOMPLETE_FACTOR * confidence * len(found) / (len(found) + len(missing))
    return confidence
