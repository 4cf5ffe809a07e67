"""nnU-Net's augmentation, with its chances and ranges, on the training device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from segwright.sampling.transfer import noise_like, to_device
from segwright.volumes.box import Array


def draw_warp(degrees: float, rng: np.random.Generator) -> tuple[Array, float]:
    """Draw an angle in radians for each of up to three planes, and a factor by which objects shrink."""
    angles = rng.uniform(-1, 1, 3) * math.radians(degrees) * (rng.random() < 0.2)
    return angles, rng.uniform(0.7, 1.4) if rng.random() < 0.2 else 1.0


def vary_intensity(image: Tensor, warp_axes: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Return a normalised sample, shaped (channels, *patch), with random noise, blur, contrast and gamma."""

    def factor(low: float, high: float) -> float:
        return rng.uniform(low, 1) if rng.random() < 0.5 else rng.uniform(1, high)

    if rng.random() < 0.1:
        image = image + noise_like(image, rng) * rng.uniform(0, 0.1)
    channels = list(image)
    if rng.random() < 0.2:
        channels = [gaussian_blur(x, rng.uniform(0.5, 1, x.ndim)) if rng.random() < 0.5 else x for x in channels]
    if rng.random() < 0.15:
        channels = [x * factor(0.75, 1.25) for x in channels]
    if rng.random() < 0.15:
        channels = [adjust_contrast(x, factor(0.75, 1.25)) for x in channels]
    if rng.random() < 0.25:
        channels = [lower_resolution(x, rng.uniform(0.5, 1), warp_axes) if rng.random() < 0.5 else x for x in channels]
    if rng.random() < 0.1:
        channels = [-adjust_gamma(-x, factor(0.7, 1.5)) for x in channels]
    if rng.random() < 0.3:
        channels = [adjust_gamma(x, factor(0.7, 1.5)) for x in channels]
    return torch.stack(channels)


def gaussian_blur(x: Tensor, sigmas: Array) -> Tensor:
    """Return one channel blurred with a sigma for each axis, cut at three sigmas and reflected at the edges."""
    for axis, (length, sigma) in enumerate(zip(x.shape, sigmas, strict=True)):
        offsets = np.arange(-round(3 * sigma), round(3 * sigma) + 1)
        taps = np.exp(-(offsets**2) / (2 * sigma**2))
        matrix = np.zeros((length, length), np.float32)
        sources = np.pad(np.arange(length), offsets[-1], "reflect")
        for shift, tap in enumerate(taps / taps.sum()):
            matrix[sources[shift : shift + length], np.arange(length)] += tap
        x = (x.movedim(axis, -1) @ to_device(matrix, x.device)).movedim(-1, axis)
    return x


def adjust_contrast(x: Tensor, factor: float) -> Tensor:
    """Return one channel scaled about its mean, within the range that it had."""
    return torch.lerp(x.mean(), x, factor).clamp(*x.aminmax())


def lower_resolution(x: Tensor, factor: float, axes: Sequence[int]) -> Tensor:
    """Return one channel shrunk by a factor along those axes, and enlarged again."""
    small = [max(round(n * factor), 1) if axis in axes else n for axis, n in enumerate(x.shape)]
    coarse = interpolate(x[None, None], small, mode="nearest-exact")
    return interpolate(coarse, x.shape, mode="trilinear" if x.ndim == 3 else "bilinear")[0, 0]


def adjust_gamma(x: Tensor, gamma: float) -> Tensor:
    """Return one channel raised to a power, with the mean and the standard deviation that it had."""
    low, high = x.aminmax()
    bent = ((x - low) / (high - low).clamp_min(1e-7)) ** gamma
    return (bent - bent.mean()) * (x.std() / bent.std().clamp_min(1e-7)) + x.mean()
