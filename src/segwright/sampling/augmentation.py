"""Random spatial and intensity augmentation, by Segwright's recipe or with nnU-Net's probabilities and ranges."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import interpolate

from segwright.config import Axis, Config, UnitInterval
from segwright.sampling.batch import noise_like, to_device
from segwright.volumes.box import Array


class Augmentation(Config):
    """The settings `augmentation.*`. Amounts are standard deviations, and the defaults change nothing."""

    recipe: Literal["segwright", "nnunet"] = "segwright"
    """nnU-Net's recipe has fixed ranges. It uses only the axis settings, and `rotation_degrees` as a maximum."""
    mirror_axes: tuple[Axis, ...] = ()
    turn_axes: tuple[()] | tuple[Axis, Axis] = ()
    """The plane, if any, in which patches may be rotated by any angle."""
    warp_axes: tuple[Axis, ...] = ()
    """The axes that rotation and scaling act on."""
    warp_share: UnitInterval = 0.0
    """The fraction of samples that are interpolated. The others are only mirrored and rotated by right angles."""
    rotation_degrees: float = Field(default=0.0, ge=0, le=180)
    scale: float = Field(default=0.0, ge=0, le=0.5)
    contrast: float = Field(default=0.0, ge=0, le=2)
    brightness: float = Field(default=0.0, ge=0)
    gamma: float = Field(default=0.0, ge=0, le=2)
    noise: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        for name in ("turn_axes", "warp_share", "scale", "contrast", "brightness", "gamma", "noise"):
            if self.recipe == "nnunet" and getattr(self, name):
                raise ValueError(f"{name} has no effect with the recipe nnunet")
        return self


def sample_pose(config: Augmentation, spacing: Sequence[float], rng: np.random.Generator) -> Array:
    """Return a random matrix that maps an offset from the patch's centre to an offset in the image, both in voxels."""
    dims = len(spacing)
    pose = np.eye(dims)
    if config.recipe == "nnunet":  # nnU-Net rotates as if the voxels were isotropic
        spacing = [1.0] * dims
        angles = rng.uniform(-1, 1, 3) * math.radians(config.rotation_degrees) * (rng.random() < 0.2)
        for plane, angle in zip(combinations(config.warp_axes, 2), angles, strict=False):
            pose = pose @ _rotation(dims, plane, angle)
        pose[:, list(config.warp_axes)] *= rng.uniform(0.7, 1.4) if rng.random() < 0.2 else 1.0
    warped = rng.random() < config.warp_share
    if warped:
        std = math.radians(config.rotation_degrees)
        for plane in combinations(config.warp_axes, 2):
            pose = pose @ _rotation(dims, plane, rng.normal(0, std))
        for axis in config.warp_axes:
            pose[:, axis] *= math.exp(config.scale * np.clip(rng.normal(), -2.5, 2.5))
    if config.turn_axes:
        quarters = rng.uniform(0, 4) if warped else rng.integers(4)
        pose = _rotation(dims, config.turn_axes, quarters * math.pi / 2) @ pose
    for axis in config.mirror_axes:
        pose[axis] *= 2 * rng.integers(2) - 1
    sizes = np.array(spacing)
    return (pose * sizes / sizes[:, None]).round(12)


def vary_intensity(config: Augmentation, images: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Give normalised samples, shaped (samples, channels, *patch), random gamma, contrast, brightness and noise.

    Each sample has its own generator. The samples may be changed in place.
    """
    if config.recipe == "nnunet":
        pairs = zip(images, rngs, strict=True)
        return torch.stack([_vary_intensity_as_nnunet(image, config.warp_axes, rng) for image, rng in pairs])

    def sample_per_channel(std: float, generators: Sequence[np.random.Generator]) -> Tensor:
        values = np.array([rng.normal(0, std, (images.shape[1], *[1] * (images.ndim - 2))) for rng in generators])
        return to_device(values.astype(np.float32), images.device)

    chosen = [index for index, rng in enumerate(rngs) if config.gamma and rng.random() < 0.3]
    if chosen:
        rows = to_device(np.array(chosen), images.device)
        values = images[rows]
        spatial_axes = tuple(range(2, images.ndim))
        low = values.amin(spatial_axes, keepdim=True)
        span = (values.amax(spatial_axes, keepdim=True) - low).clamp_min(1e-6)
        gammas = sample_per_channel(config.gamma, [rngs[index] for index in chosen]).exp()
        images.index_copy_(0, rows, ((values - low) / span) ** gammas * span + low)
    if config.contrast or config.brightness:
        brightness = sample_per_channel(config.brightness, rngs)
        images = torch.addcmul(brightness, images, sample_per_channel(config.contrast, rngs).exp())
    for index, rng in enumerate(rngs):
        if config.noise and rng.random() < 0.2:
            images[index].add_(noise_like(images[index], rng) * (config.noise * rng.uniform(0, 2)))
    return images


def _rotation(dims: int, plane: Sequence[int], angle: float) -> Array:
    matrix = np.eye(dims)
    first, second = plane
    matrix[first, first] = matrix[second, second] = math.cos(angle)
    matrix[first, second] = -math.sin(angle)
    matrix[second, first] = math.sin(angle)
    return matrix


def _vary_intensity_as_nnunet(image: Tensor, warp_axes: Sequence[int], rng: np.random.Generator) -> Tensor:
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
    """Return one channel blurred with a sigma for each axis, truncated at three sigmas and reflected at the edges."""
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
    """Return one channel scaled about its mean, clamped to its original range."""
    return torch.lerp(x.mean(), x, factor).clamp(*x.aminmax())


def lower_resolution(x: Tensor, factor: float, axes: Sequence[int]) -> Tensor:
    """Return one channel downsampled by a factor along `axes`, and upsampled again."""
    small = [max(round(n * factor), 1) if axis in axes else n for axis, n in enumerate(x.shape)]
    coarse = interpolate(x[None, None], small, mode="nearest-exact")
    return interpolate(coarse, x.shape, mode="trilinear" if x.ndim == 3 else "bilinear")[0, 0]


def adjust_gamma(x: Tensor, gamma: float) -> Tensor:
    """Return one channel raised to a power, keeping its original mean and standard deviation."""
    low, high = x.aminmax()
    powered = ((x - low) / (high - low).clamp_min(1e-7)) ** gamma
    return (powered - powered.mean()) * (x.std() / powered.std().clamp_min(1e-7)) + x.mean()
