"""What nearly every training case has, by which a failed prediction can be told without its truth."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from segwright.config import Config
from segwright.data.case import Case
from segwright.data.labels import LabelScheme
from segwright.planning.texture import Textures, roughness
from segwright.volumes.box import Array

_NEARLY_ALL = 0.9


class Typical(Config):
    classes: tuple[str, ...]
    """Those that nearly every case holds, of the cases where they were drawn."""
    roughness: tuple[float, float]
    """The lowest and the highest `roughness` of an image."""
    textures: Textures | None = None
    """Kept where empty labels are common, to tell such negatives from images of another kind."""

    @staticmethod
    def of(labels: LabelScheme, cases: Mapping[Case, Collection[int]], textures: Sequence[Array]) -> "Typical":
        """Each case comes with its label's values."""
        usual = []
        for structure in labels.structures:
            drawn = (values for case, values in cases.items() if case.drawn is None or structure.is_among(case.drawn))
            held = [any(value in values for value in structure.values) for values in drawn]
            if held and np.mean(held) >= _NEARLY_ALL:
                usual.append(structure.name)
        foreground = {value for structure in labels.structures for value in structure.values}
        positives = np.mean([not foreground.isdisjoint(values) for values in cases.values()])
        has_negatives = bool(positives < _NEARLY_ALL)
        each = [roughness(texture) for texture in textures]
        return Typical(
            classes=tuple(usual),
            roughness=(min(each), max(each)),
            textures=Textures.of(textures) if has_negatives else None,
        )
