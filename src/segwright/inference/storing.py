"""Bring a prediction's maps to the scale and the type that they are saved in."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from segwright.inference.options import PredictionSettings
from segwright.volumes.box import Array
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume


def quantise(values: Tensor) -> Array:
    """Return values from 0 to 1 as bytes from 0 to 255."""
    return values.clamp(0, 1).mul_(255).round_().to("cpu", torch.uint8).numpy()


def encode_map(name: str, volume: Volume, settings: PredictionSettings) -> Volume:
    """Return a map as it is saved. Only probabilities can become bytes, since the other maps have no bound."""
    factors = settings.per_axis("output_scale", len(volume.shape))
    if factors and set(factors) != {1}:
        volume = _rescale(volume, factors)
    if name == "probabilities" and settings.store == "uint8":
        return volume.holding(quantise(torch.from_numpy(volume.array.copy())))
    return volume


def _rescale(volume: Volume, factors: tuple[float, ...]) -> Volume:
    order = canonical_orientation(volume, len(volume.shape)).order
    shape = tuple(math.ceil(round(n * factors[order.index(axis)], 6)) for axis, n in enumerate(volume.shape))
    steps = np.ones(4)
    steps[: len(shape)] = np.divide(volume.shape, shape)
    change = np.diag(steps)
    change[:3, 3] = (steps[:3] - 1) / 2
    values = Resize(volume.shape, shape).values(torch.from_numpy(volume.array.copy())).numpy()
    return replace(volume, voxels=values, affine=volume.affine @ change, header=None)
