"""A model's normalisation as layers of its network, for formats whose built-in preprocessing cannot express it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, max_pool3d

from segwright.preprocessing.levels import EMPTY_CONTRAST, FULL_CONTRAST, GLASS_FRACTION, MAX_GLASS_STDS, TILE_SHAPE
from segwright.preprocessing.normalisation import MAX_BACKGROUND_STDS, Normalisation, is_per_image


class Normalise(nn.Module):
    """Normalises each channel by its rule, with statistics of the given input. `preprocessing` is the plan's."""

    def __init__(self, rules: Sequence[Normalisation], preprocessing: str) -> None:
        super().__init__()
        self._rules = rules
        self._preprocessing = preprocessing

    def forward(self, image: Tensor) -> Tensor:
        channels = []
        for index, rule in enumerate(self._rules):
            x = image[:, index : index + 1]
            x = x if rule.limits == (None, None) else x.clamp(*rule.limits)
            if self._preprocessing == "robust" and (is_per_image(rule) or rule.masked):
                x, blank, weight = _measure_robustly(x, rule)
                weight = weight * ~_is_glass(image) if rule.glass else weight
            else:  # nnU-Net would also fill the holes in its non-zero mask
                blank = image.abs().sum(1, True) == 0 if self._preprocessing == "nnunet" else x == _first_voxel(x)
                weight = (~blank).float() if rule.masked else torch.ones_like(x)
            x = _rescale(x, weight, rule)
            if rule.masked:
                limit = 0 if self._preprocessing == "nnunet" else MAX_BACKGROUND_STDS
                x = torch.where(blank, x.clamp(-limit, limit), x)
            channels.append(x)
        return torch.cat(channels, 1)


def _rescale(x: Tensor, weight: Tensor, rule: Normalisation) -> Tensor:
    space = _spatial_axes(x)
    if rule.unit_range:
        x = x - x.amin(space, True)
        return x / x.amax(space, True).clamp_min(1e-8)
    weight = weight / weight.sum(space, True).clamp_min(1)
    x = x - ((x * weight).sum(space, True) if rule.mean is None else rule.mean)
    x = x / (rule.std or (x * x * weight).sum(space, True).sqrt().clamp_min(1e-8))
    return x.clamp_max(MAX_GLASS_STDS) if rule.glass else x


def _measure_robustly(x: Tensor, rule: Normalisation) -> tuple[Tensor, Tensor, Tensor]:
    """Return the channel without hot and dead pixels, its background mask, and each voxel's weight in the statistics.

    Unlike `preprocessing.levels`, it slides its tiles, takes the range without trimming it, and ignores padding.
    """
    space = _spatial_axes(x)
    smooth = _median_of_three(_median_of_three(x, -2), -1)
    low = smooth.amin(space, True)
    high = smooth.amax(space, True)
    span = (high - low).clamp_min(1e-8)
    background = _find_background(x, smooth, low)
    if rule.despeckle:
        x = torch.where((x < low - span / 2) | (x > high + span / 2), smooth, x)
    blank = x == background
    if rule.masked:
        return x, blank, (~blank).float()
    contrast = _tile_maximum(smooth) + _tile_maximum(-smooth)
    return x, blank, ((contrast / span - EMPTY_CONTRAST) / (FULL_CONTRAST - EMPTY_CONTRAST)).clamp(1e-6, 1.0)


def _find_background(x: Tensor, smooth: Tensor, lowest: Tensor) -> Tensor:
    """Return the background value as in `preprocessing.levels`: the lowest value if common, or else the corner's."""
    space = _spatial_axes(x)
    corners = x
    for axis in space:
        corners = torch.cat([corners.narrow(axis, 0, 1), corners.flip(axis).narrow(axis, 0, 1)], axis)
    corner = _first_voxel(x)
    has_equal_corners = corners.amin(space, True) == corners.amax(space, True)
    surrounds = has_equal_corners & ((smooth == corner).float().mean(space, True) > 0.1)
    return torch.where(((smooth == lowest).float().mean(space, True) > 0.01) & ~surrounds, lowest, corner)


def _is_glass(image: Tensor) -> Tensor:
    whiteness = _median_of_three(_median_of_three(image.amin(1, True), -2), -1)
    whitest = whiteness.amax(_spatial_axes(image), True)
    return whiteness > whitest - GLASS_FRACTION * (whitest - whiteness.amin(_spatial_axes(image), True))


def _median_of_three(x: Tensor, dim: int) -> Tensor:
    """Return the running median along one axis, which is mirrored at its ends."""
    lines = x.transpose(dim, -1)
    before = torch.cat([lines[..., 1:2], lines[..., :-1]], -1)
    after = torch.cat([lines[..., 1:], lines[..., -2:-1]], -1)
    median = torch.maximum(torch.minimum(before, after), torch.minimum(torch.maximum(before, after), lines))
    return median.transpose(dim, -1)


def _tile_maximum(x: Tensor) -> Tensor:
    """Return the maximum over a tile around each voxel."""
    dims = x.ndim - 2
    for axis, side in enumerate(TILE_SHAPE[dims]):
        reach = [side // 2 - 1 if other == axis else 0 for other in range(dims)]
        x = (max_pool2d if dims == 2 else max_pool3d)(x, [2 * half + 1 for half in reach], [1] * dims, reach)
    return x


def _spatial_axes(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


def _first_voxel(x: Tensor) -> Tensor:
    return x[:, :, *[slice(0, 1)] * (x.ndim - 2)]
