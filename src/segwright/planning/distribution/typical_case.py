"""Summarise the training cases' classes and textures, by which a failed prediction is detected without ground truth.

This texture separates kinds of image, whatever their scale and axis order. `Appearance` compares magnifications.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from segwright.config import Config
from segwright.data.case import Case
from segwright.data.labels.scheme import LabelScheme
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_MIN_TYPICAL_FRACTION = 0.9
_LAGS = (1, 4, 16)
_LOG_EPSILON = 0.01  # keeps a blank image's logarithms finite
_SAMPLING_ERROR = 0.03
_SHRINKAGE_CASES = 4  # the weight of a diagonal prior on the covariance


def measure_texture(image: Volume) -> Array:
    """Return how much voxels differ at three distances along the two smoothest axes, and five percentiles.

    The differences are logarithms, relative to those between random voxels. The channels are averaged first.
    """
    rng = np.random.default_rng(0)
    positions = np.array([rng.integers(length, size=4000) for length in image.shape])
    values = image.array[:, *positions].mean(0, dtype=np.float64)
    low, high = np.percentile(values, [0.5, 99.5])  # so that hot pixels do not count
    values = values.clip(low, high)
    mean_difference = np.abs(values - np.roll(values, 1)).mean() or 1
    ratios = np.zeros((len(image.shape), len(_LAGS)))
    for axis, length in enumerate(image.shape):
        for column, lag in enumerate(_LAGS):
            shifted = positions.copy()
            shifted[axis] = (positions[axis] + lag) % length
            others = image.array[:, *shifted].mean(0, dtype=np.float64).clip(low, high)
            ratios[axis, column] = np.abs(values - others).mean() / mean_difference if length > 1 else 1
    smoothest = ratios[np.argsort(ratios[:, 0])[:2]]
    percentiles = (np.percentile(values, (10, 25, 50, 75, 90)) - low) / (high - low or 1)
    return np.concatenate([np.log(smoothest.ravel() + _LOG_EPSILON), percentiles])


def compute_roughness(texture: Array) -> float:
    """Return how much neighbouring voxels differ: 1 for white noise, and 0 for a blank image."""
    return float(np.exp(texture[0]) - _LOG_EPSILON)


class TextureEllipsoid(Config):
    """An ellipsoid that contains the textures of all training images."""

    mean: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]
    radius: float
    """A Mahalanobis distance."""

    @staticmethod
    def fit(textures: Sequence[Array]) -> "TextureEllipsoid":
        """Fit an ellipsoid to the results of `measure_texture`."""
        mean = np.mean(textures, 0)
        centred = np.array(textures) - mean
        covariance = centred.T @ centred / len(textures)
        covariance += np.diag(np.diag(covariance) * _SHRINKAGE_CASES / len(textures) + _SAMPLING_ERROR**2)
        precision = np.linalg.inv(covariance)
        radius = max(1.25 * _mahalanobis(centred, precision).max(), 5.0)
        return TextureEllipsoid(mean=mean.tolist(), precision=precision.tolist(), radius=radius)

    def contains(self, texture: Array) -> bool:
        """Return whether a texture lies within the ellipsoid."""
        return bool(_mahalanobis(texture - self.mean, np.array(self.precision)) <= self.radius)


class TypicalCase(Config):
    """The classes and the textures of the training cases."""

    classes: tuple[str, ...]
    """The classes that occur in nearly all of the cases in which they were annotated."""
    roughness: tuple[float, float]
    """The lowest and the highest roughness of an image."""
    textures: TextureEllipsoid | None = None
    """Kept where empty labels are common, to separate such negatives from images of another kind."""

    @staticmethod
    def fit(labels: LabelScheme, cases: Mapping[Case, Collection[int]], textures: Sequence[Array]) -> "TypicalCase":
        """Summarise the values in each case's label, and the images' textures."""
        classes = []
        for structure in labels.structures:
            masks = (values for case, values in cases.items() if case.drawn is None or structure.is_among(case.drawn))
            is_present = [any(value in values for value in structure.values) for values in masks]
            if is_present and np.mean(is_present) >= _MIN_TYPICAL_FRACTION:
                classes.append(structure.name)
        foreground = {value for structure in labels.structures for value in structure.values}
        positive_fraction = np.mean([not foreground.isdisjoint(values) for values in cases.values()])
        roughnesses = list(map(compute_roughness, textures))
        return TypicalCase(
            classes=tuple(classes),
            roughness=(min(roughnesses), max(roughnesses)),
            textures=TextureEllipsoid.fit(textures) if positive_fraction < _MIN_TYPICAL_FRACTION else None,
        )


def _mahalanobis(centred: Array, precision: Array) -> Array:
    return np.sqrt((centred @ precision * centred).sum(-1))
