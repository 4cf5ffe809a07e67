"""What nearly every training case has, by which a failed prediction can be told without its truth."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from segwright.config import Config
from segwright.datasets.case import Case
from segwright.datasets.labels import LabelScheme
from segwright.volumes.volume import Volume

_NEARLY_ALL = 0.9
_PAIRS = 4000


class Typical(Config):
    classes: tuple[str, ...]
    """Those that nearly every case holds, of the cases where they were drawn."""
    has_negatives: bool
    """Whether empty labels are common."""
    roughness: tuple[float, float]
    """The lowest and the highest `roughness` of an image."""

    @staticmethod
    def of(labels: LabelScheme, cases: Mapping[Case, Collection[int]], roughness: Sequence[float]) -> "Typical":
        """Each case comes with its label's values."""
        usual = []
        for structure in labels.structures:
            drawn = (values for case, values in cases.items() if case.drawn is None or structure.is_among(case.drawn))
            held = [any(value in values for value in structure.values) for values in drawn]
            if held and np.mean(held) >= _NEARLY_ALL:
                usual.append(structure.name)
        foreground = {value for structure in labels.structures for value in structure.values}
        positives = np.mean([not foreground.isdisjoint(values) for values in cases.values()])
        return Typical(
            classes=tuple(usual),
            has_negatives=bool(positives < _NEARLY_ALL),
            roughness=(min(roughness), max(roughness)),
        )


def roughness(image: Volume) -> float:
    """Return how much neighbouring voxels differ, over how much any two do: 1 for white noise, and 0 for a blank.

    It is measured on a sample, along the smoothest axis and in the smoothest channel that is not blank.
    """
    rng = np.random.default_rng(0)
    starts = [rng.integers(max(length - 1, 1), size=_PAIRS) for length in image.shape]
    values = image.array[:, *starts].astype(np.float64)
    low, high = np.percentile(values, [0.5, 99.5], axis=1, keepdims=True)  # so that hot pixels do not count
    values = values.clip(low, high)
    apart = np.abs(values - np.roll(values, 1, axis=1)).mean(1)
    if not apart.any():
        return 0.0
    ratios = []
    for axis in np.flatnonzero(np.array(image.shape) > 1):
        neighbours = image.array[:, *(start + (n == axis) for n, start in enumerate(starts))]
        near = np.abs(values - neighbours.clip(low, high)).mean(1)
        ratios.append((near[apart > 0] / apart[apart > 0]).min())
    return float(min(ratios))
