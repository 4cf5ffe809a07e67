"""A model's normalisation as layers of its network, for where a format's own preprocessing cannot say it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, max_pool3d

from segwright.preprocessing.levels import EMPTY, FARTHEST_GLASS, FULL, GLASS, TILE
from segwright.preprocessing.normalisation import FARTHEST_BLANK, Normalisation, is_measured


class Normalise(nn.Module):
    """Each channel by its own rule, measured on whatever it is given. `preprocessing` is as in a plan."""

    def __init__(self, hows: Sequence[Normalisation], preprocessing: str) -> None:
        super().__init__()
        self._hows = hows
        self._preprocessing = preprocessing

    def forward(self, image: Tensor) -> Tensor:
        channels = []
        for index, how in enumerate(self._hows):
            x = image[:, index : index + 1]
            x = x if how.limits == (None, None) else x.clamp(*how.limits)
            if self._preprocessing == "robust" and (is_measured(how) or how.masked):
                x, blank, weight = _robust_parts(x, how)
                weight = weight * ~_is_glass(image) if how.glass else weight
            else:  # nnU-Net would also fill the holes in its blank
                blank = image.abs().sum(1, True) == 0 if self._preprocessing == "nnunet" else x == _first(x)
                weight = (~blank).float() if how.masked else torch.ones_like(x)
            x = _scaled(x, weight, how)
            if how.masked:
                farthest = 0 if self._preprocessing == "nnunet" else FARTHEST_BLANK
                x = torch.where(blank, x.clamp(-farthest, farthest), x)
            channels.append(x)
        return torch.cat(channels, 1)


def _scaled(x: Tensor, weight: Tensor, how: Normalisation) -> Tensor:
    space = _space(x)
    if how.unit_range:
        x = x - x.amin(space, True)
        return x / x.amax(space, True).clamp_min(1e-8)
    weight = weight / weight.sum(space, True).clamp_min(1)
    x = x - ((x * weight).sum(space, True) if how.mean is None else how.mean)
    x = x / (how.std or (x * x * weight).sum(space, True).sqrt().clamp_min(1e-8))
    return x.clamp_max(FARTHEST_GLASS) if how.glass else x


def _robust_parts(x: Tensor, how: Normalisation) -> tuple[Tensor, Tensor, Tensor]:
    """The channel without its hot and dead pixels, its blank, and each voxel's weight in the mean and the spread.

    Unlike `planning.levels`, it slides its tiles, takes the range without trimming it, and knows no padding.
    """
    space = _space(x)
    smooth = _median_of_three(_median_of_three(x, -2), -1)
    low = smooth.amin(space, True)
    high = smooth.amax(space, True)
    span = (high - low).clamp_min(1e-8)
    if how.despeckle:
        x = torch.where((x < low - span / 2) | (x > high + span / 2), smooth, x)
    blank = x == torch.where((smooth == low).float().mean(space, True) > 0.01, low, _first(x))
    if how.masked:
        return x, blank, (~blank).float()
    contrast = _tile_maximum(smooth) + _tile_maximum(-smooth)
    return x, blank, ((contrast / span - EMPTY) / (FULL - EMPTY)).clamp(1e-6, 1.0)


def _is_glass(image: Tensor) -> Tensor:
    whiteness = _median_of_three(_median_of_three(image.amin(1, True), -2), -1)
    whitest = whiteness.amax(_space(image), True)
    return whiteness > whitest - GLASS * (whitest - whiteness.amin(_space(image), True))


def _median_of_three(x: Tensor, dim: int) -> Tensor:
    """Along one axis, mirrored at its ends."""
    lines = x.transpose(dim, -1)
    before = torch.cat([lines[..., 1:2], lines[..., :-1]], -1)
    after = torch.cat([lines[..., 1:], lines[..., -2:-1]], -1)
    median = torch.maximum(torch.minimum(before, after), torch.minimum(torch.maximum(before, after), lines))
    return median.transpose(dim, -1)


def _tile_maximum(x: Tensor) -> Tensor:
    """Over a tile round each voxel."""
    dims = x.ndim - 2
    for axis, side in enumerate(TILE[dims]):
        reach = [(side // 2 - 1) * (other == axis) for other in range(dims)]
        x = (max_pool2d if dims == 2 else max_pool3d)(x, [2 * half + 1 for half in reach], [1] * dims, reach)
    return x


def _space(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


def _first(x: Tensor) -> Tensor:
    return x[:, :, *[slice(0, 1)] * (x.ndim - 2)]
