"""Confidence in the light of the training data. A network is surest of all where it sees nothing that it knows."""

import numpy as np

from segwright.data.labels import LabelScheme
from segwright.data.masks import unique_values
from segwright.inference.preprocessor import PlanPreprocessor, Preprocessor
from segwright.planning.texture import roughness, texture_of
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_NOISE = 0.8  # roughness
_NOISIER = 1.15
_INCOMPLETE = 0.5  # which puts such a mask below the complete ones


def plausible_confidence(
    confidence: float, image: Volume, classes: Array, labels: LabelScheme, recipe: Preprocessor
) -> float:
    """Return the confidence, lowered for a mask that lacks usual classes, and 0 where the prediction has failed.

    That is so for a blank image, for noise, and for an empty mask unless both it and its image are like some in
    training.
    """
    typical = recipe.data.typical if isinstance(recipe, PlanPreprocessor) else None
    values = labels.to_values(np.array(unique_values(classes)))
    found = {structure.name for structure in labels.structures if structure.within(values).any()}
    if all(channel.min() == channel.max() for channel in image.array):
        return 0.0
    if typical is None:
        return confidence if found else 0.0
    texture = texture_of(image)
    if roughness(texture) > max(_NOISE, _NOISIER * typical.roughness[1]):
        return 0.0
    if not found:
        return confidence if typical.textures and typical.textures.holds(texture) else 0.0
    lacking = set(typical.classes) - found
    if lacking:
        return _INCOMPLETE * confidence * len(found) / (len(found) + len(lacking))
    return confidence
