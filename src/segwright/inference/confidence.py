"""Estimate how good a predicted mask is, without its ground truth."""

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.data.labels.values import unique_values
from segwright.planning.distribution.typical_case import TypicalCase, compute_roughness, measure_texture
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_MIN_PROBABILITY = 0.02  # lower values are softmax noise, whose sum grows with the image size
_NOISE_ROUGHNESS = 0.8
_ROUGHNESS_MARGIN = 1.15
_INCOMPLETE_FACTOR = 0.5  # ranks a mask with a missing class below the complete masks


class Confidence:
    """Accumulates a mask's expected Dice under the model's own probabilities."""

    def __init__(self, labels: LabelScheme) -> None:
        self._labels = labels
        self._sums = torch.zeros(3, labels.outputs, dtype=torch.float64)
        self._max_foreground = 0.0

    def add(self, probabilities: Tensor) -> None:
        """Add the probabilities of one part of the image, channels first."""
        scores = probabilities.flatten(1)
        is_predicted = scores > 0.5 if self._labels.regions else scores == scores.amax(0)
        sums = [(scores * is_predicted).sum(1), is_predicted.sum(1), (scores * (scores > _MIN_PROBABILITY)).sum(1)]
        self._sums += torch.stack(sums).cpu()
        foreground = scores if self._labels.regions else scores[1:]
        self._max_foreground = max(self._max_foreground, foreground.max().item())

    def estimate(self, image: Volume, mask: Array, typical: TypicalCase | None) -> float:
        """Return the mean expected Dice of the predicted classes, or 1 - max foreground probability if none."""
        intersection, predicted, expected = self._sums[:, self._labels.structure_outputs()]
        dice = (2 * intersection / (predicted + expected))[predicted > 0]
        value = dice.mean().item() if len(dice) else 1 - self._max_foreground
        return discount_confidence(value, image, mask, self._labels, typical)


def discount_confidence(
    confidence: float, image: Volume, mask: Array, labels: LabelScheme, typical: TypicalCase | None
) -> float:
    """Return the confidence, lowered for a mask that lacks usual classes, and 0 where the prediction has failed.

    A network is most confident when it recognises nothing. So blank images and noise get 0. So does an empty mask,
    unless empty labels were common in training and the image resembles the training images.
    """
    values = np.array(unique_values(mask))
    predicted_classes = {structure.name for structure in labels.structures if structure.within(values).any()}
    if all(channel.min() == channel.max() for channel in image.array):
        return 0.0
    if typical is None:
        return confidence if predicted_classes else 0.0
    texture = measure_texture(image)
    if compute_roughness(texture) > max(_NOISE_ROUGHNESS, _ROUGHNESS_MARGIN * typical.roughness[1]):
        return 0.0
    if not predicted_classes:
        return confidence if typical.textures and typical.textures.contains(texture) else 0.0
    missing = set(typical.classes) - predicted_classes
    if missing:
        return _INCOMPLETE_FACTOR * confidence * len(predicted_classes) / (len(predicted_classes) + len(missing))
    return confidence
