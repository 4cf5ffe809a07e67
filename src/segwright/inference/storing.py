"""The maps of a prediction, at the scale and in the type that they are saved in."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from segwright.inference.options import Options
from segwright.volumes.box import Array
from segwright.volumes.orientation import canonical
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume


def as_bytes(values: Tensor) -> Array:
    """From 0 to 1, as 0 to 255."""
    return values.clamp(0, 1).mul_(255).round_().to("cpu", torch.uint8).numpy()


def as_saved(image: Volume, maps: Mapping[str, Array], options: Options) -> dict[str, Volume]:
    """Only probabilities become bytes, since the other maps have no bound."""
    saved = {}
    for kind, values in maps.items():
        volume = _scaled(image.holding(values), options.more.on_axes("output_scale", len(image.shape)))
        is_small = kind == "probabilities" and options.more.store == "uint8"
        saved[kind] = volume.holding(as_bytes(torch.from_numpy(volume.array.copy()))) if is_small else volume
    return saved


def _scaled(volume: Volume, factors: tuple[float, ...] | None) -> Volume:
    if factors is None or set(factors) == {1}:
        return volume
    order = canonical(volume, len(volume.shape)).order
    shape = tuple(math.ceil(round(n * factors[order.index(axis)], 6)) for axis, n in enumerate(volume.shape))
    steps = np.ones(4)
    steps[: len(shape)] = np.divide(volume.shape, shape)
    change = np.diag(steps)
    change[:3, 3] = (steps[:3] - 1) / 2
    values = Resize(volume.shape, shape).values(torch.from_numpy(volume.array.copy())).numpy()
    return replace(volume, voxels=values, affine=volume.affine @ change, header=None)
