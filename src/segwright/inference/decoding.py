"""Turn a network's scores into a mask and maps, and estimate how good that mask is without its ground truth."""

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.data.labels.values import unique_values
from segwright.inference.options import UNCERTAINTY_MAPS
from segwright.inference.prediction import BlendedScores, OutputSpec
from segwright.planning.distribution.typical_case import TypicalCase, compute_roughness, measure_texture
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_IMPOSSIBLE_LOGIT = -1e4
_MIN_PROBABILITY = 0.02  # below it, a probability is the softmax's haze, which grows with the image
_NOISE_ROUGHNESS = 0.8
_ROUGHNESS_MARGIN = 1.15
_INCOMPLETE_FACTOR = 0.5  # it ranks a mask that lacks a class below the complete ones


def activate(logits: Tensor, scheme: LabelScheme) -> Tensor:
    """Return the probabilities for channels-first logits."""
    return logits.sigmoid() if scheme.regions else logits.softmax(0)


def decide(scores: Tensor, scheme: LabelScheme, *, logits: bool = False) -> Tensor:
    """Return each voxel's class index from channels-first probabilities or logits. Overlapping masks get a bit each."""
    threshold = 0 if logits else 0.5
    per_channel = (-1, *[1] * (scores.ndim - 1))
    if scheme.overlap:
        bits = 2 ** torch.arange(len(scores), dtype=torch.int32, device=scores.device).view(per_channel)
        return ((scores > threshold) * bits).sum(0, dtype=torch.int32)
    index_type = getattr(torch, scheme.index_type.name)
    if scheme.paint is None:
        # PyTorch's argmax along the first axis is not vectorised on a CPU. These passes are, and take a fifth as long.
        ranks = torch.arange(len(scores), 0, -1, device=scores.device).to(scores).view(per_channel)
        first = torch.eq(scores, scores.amax(0), out=torch.empty_like(scores)).mul_(ranks).amax(0)
        return (len(scores) - first).to(index_type) % len(scores)  # NaN equals nothing, and gives the background
    classes = torch.zeros(scores.shape[1:], dtype=index_type, device=scores.device)
    for region, value in zip(scores, scheme.paint, strict=True):
        classes.masked_fill_(region > threshold, scheme.values.index(value))
    return classes


def allocate_maps(scores: BlendedScores, outputs: OutputSpec) -> Array:
    """Return room for all the maps' channels, filled as for what the crop leaves out: certain background."""
    channels = outputs.channels + (len(UNCERTAINTY_MAPS) if scores.options.uncertainty else 0)
    fill = _IMPOSSIBLE_LOGIT if scores.are_logits else 0
    stacked = np.full((channels, *scores.inverse.orientation.shape), fill, np.float32)
    if not outputs.is_sigmoid:
        stacked[0] = 1
    return stacked


def split_maps(stacked: Array, scores: BlendedScores, outputs: OutputSpec) -> dict[str, Volume]:
    """Return the maps that the options ask for, by name, once the room from `allocate_maps` is filled."""
    if scores.are_logits:
        for plane in stacked.swapaxes(0, 1):
            plane[:] = outputs.activate(torch.from_numpy(plane)).numpy()
    probabilities, uncertainties = np.split(scores.inverse.orientation.undo(stacked), [outputs.channels])
    maps = {"probabilities": probabilities} if scores.options.probabilities else {}
    maps.update(zip(UNCERTAINTY_MAPS, uncertainties[:, None], strict=False))
    return {name: scores.image.holding(values) for name, values in maps.items()}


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
