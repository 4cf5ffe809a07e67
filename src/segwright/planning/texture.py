"""A few numbers that tell kinds of image apart, whatever their intensity scale and stored order."""

from collections.abc import Sequence

import numpy as np

from segwright.config import Config
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_SAMPLES = 4000
_LAGS = (1, 4, 16)
_PERCENTILES = (10, 25, 50, 75, 90)
_FLOOR = 0.01  # keeps a blank image's logarithms finite
_SAMPLING_ERROR = 0.03
_SHRINKAGE = 4  # cases' worth of doubt about the covariance
_LEAST_RADIUS = 5.0
_MARGIN = 1.25


def texture_of(image: Volume) -> Array:
    """Return how much voxels differ at three distances along the two smoothest axes, and five percentiles.

    The differences are logarithms, relative to those between any two voxels. All is of the channels' mean.
    """
    rng = np.random.default_rng(0)
    places = np.array([rng.integers(length, size=_SAMPLES) for length in image.shape])
    values = image.array[:, *places].mean(0, dtype=np.float64)
    low, high = np.percentile(values, [0.5, 99.5])  # so that hot pixels do not count
    values = values.clip(low, high)
    between_any = np.abs(values - np.roll(values, 1)).mean() or 1
    ratios = np.zeros((len(image.shape), len(_LAGS)))
    for axis, length in enumerate(image.shape):
        for column, lag in enumerate(_LAGS):
            moved = places.copy()
            moved[axis] = (places[axis] + lag) % length
            others = image.array[:, *moved].mean(0, dtype=np.float64).clip(low, high)
            ratios[axis, column] = np.abs(values - others).mean() / between_any if length > 1 else 1
    smoothest = ratios[np.argsort(ratios[:, 0])[:2]]
    levels = (np.percentile(values, _PERCENTILES) - low) / (high - low or 1)
    return np.concatenate([np.log(smoothest.ravel() + _FLOOR), levels])


def roughness(texture: Array) -> float:
    """Return how much neighbouring voxels differ: 1 for white noise, and 0 for a blank."""
    return float(np.exp(texture[0]) - _FLOOR)


class Textures(Config):
    """The training images' textures, as an ellipsoid that holds them all."""

    mean: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]
    radius: float
    """A Mahalanobis distance."""

    @staticmethod
    def of(textures: Sequence[Array]) -> "Textures":
        centred = np.array(textures) - np.mean(textures, 0)
        covariance = centred.T @ centred / len(textures)
        covariance += np.diag(np.diag(covariance) * _SHRINKAGE / len(textures) + _SAMPLING_ERROR**2)
        precision = np.linalg.inv(covariance)
        radius = max(_MARGIN * _distances(centred, precision).max(), _LEAST_RADIUS)
        return Textures(mean=np.mean(textures, 0).tolist(), precision=precision.tolist(), radius=radius)

    def holds(self, texture: Array) -> bool:
        return bool(_distances(texture - self.mean, np.array(self.precision)) <= self.radius)


def _distances(centred: Array, precision: Array) -> Array:
    return np.sqrt((centred @ precision * centred).sum(-1))
