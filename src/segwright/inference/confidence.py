"""How sure a model is of a whole mask: the Dice that it would get if its own probabilities were right."""

import torch
from torch import Tensor

from segwright.data.labels import LabelScheme

_NOISE = 0.02  # below it, a probability is the softmax's haze, which grows with the image


class Confidence:
    def __init__(self, labels: LabelScheme) -> None:
        self._labels, self._sums, self._most = labels, torch.zeros(3, labels.outputs, dtype=torch.float64), 0.0

    def add(self, scores: Tensor) -> None:
        """Any part of the probabilities, channels first."""
        scores = scores.flatten(1)
        chosen = scores > 0.5 if self._labels.regions else scores == scores.amax(0)
        self._sums += torch.stack([(scores * chosen).sum(1), chosen.sum(1), (scores * (scores > _NOISE)).sum(1)]).cpu()
        self._most = max(self._most, scores[int(not self._labels.regions) :].max().item())

    @property
    def value(self) -> float:
        """The mean over the predicted classes. For an empty mask, one less the highest probability of any class."""
        shared, predicted, expected = self._sums[:, self._labels.structure_outputs()]
        each = (2 * shared / (predicted + expected))[predicted > 0]
        return each.mean().item() if len(each) else 1 - self._most
