"""Summarise what nearly every training case has, so that a failed prediction is detected without its ground truth."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from segwright.config import Config
from segwright.data.case import Case
from segwright.data.labels import LabelScheme
from segwright.planning.texture import TextureEllipsoid, roughness
from segwright.volumes.box import Array

_NEARLY_ALL = 0.9


class Typical(Config):
    """The classes and the textures of the training cases."""

    classes: tuple[str, ...]
    """The classes that nearly every case holds, of the cases where they were drawn."""
    roughness: tuple[float, float]
    """The lowest and the highest roughness of an image."""
    textures: TextureEllipsoid | None = None
    """Kept where empty labels are common, to separate such negatives from images of another kind."""

    @staticmethod
    def of(labels: LabelScheme, cases: Mapping[Case, Collection[int]], textures: Sequence[Array]) -> "Typical":
        """Fit it to the values in each case's label, and to the images' textures."""
        classes = []
        for structure in labels.structures:
            drawn = (values for case, values in cases.items() if case.drawn is None or structure.is_among(case.drawn))
            is_present = [any(value in values for value in structure.values) for values in drawn]
            if is_present and np.mean(is_present) >= _NEARLY_ALL:
                classes.append(structure.name)
        foreground = {value for structure in labels.structures for value in structure.values}
        positive_share = np.mean([not foreground.isdisjoint(values) for values in cases.values()])
        scores = list(map(roughness, textures))
        return Typical(
            classes=tuple(classes),
            roughness=(min(scores), max(scores)),
            textures=TextureEllipsoid.fit(textures) if positive_share < _NEARLY_ALL else None,
        )
