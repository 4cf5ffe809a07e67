"""Random changes of pose and intensity. Parameters are drawn first and applied afterwards."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from segwright.config import Axis, Config, Share
from segwright.sampling import nnunet_augmentation
from segwright.sampling.transfer import noise_like, to_device
from segwright.volumes.box import Array


class Augmentation(Config):
    """The settings `augmentation.*`. Amounts are standard deviations, and the defaults change nothing."""

    recipe: Literal["segwright", "nnunet"] = "segwright"
    """nnU-Net's recipe has fixed ranges. Of the other settings it reads the axes, and `rotation_degrees` as a limit."""
    mirror_axes: tuple[Axis, ...] = ()
    turn_axes: tuple[()] | tuple[Axis, Axis] = ()
    """The plane, if any, in which every direction is alike."""
    warp_axes: tuple[Axis, ...] = ()
    """The axes that rotation and scaling act on."""
    warp_share: Share = 0.0
    """The share of samples that are interpolated. The others are only mirrored and turned by right angles."""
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


def draw_pose(config: Augmentation, spacing: Sequence[float], rng: np.random.Generator) -> Array:
    """Draw the matrix that takes an offset from the patch's centre to an offset in the image, both in voxels."""
    dims = len(spacing)
    pose = np.eye(dims)
    if config.recipe == "nnunet":  # it turns the voxels as if they were cubes
        spacing = [1.0] * dims
        angles, zoom = nnunet_augmentation.draw_warp(config.rotation_degrees, rng)
        for plane, angle in zip(combinations(config.warp_axes, 2), angles, strict=False):
            pose = pose @ _rotation(dims, plane, angle)
        pose[:, list(config.warp_axes)] *= zoom
    warped = rng.random() < config.warp_share
    if warped:
        spread = math.radians(config.rotation_degrees)
        for plane in combinations(config.warp_axes, 2):
            pose = pose @ _rotation(dims, plane, rng.normal(0, spread))
        for axis in config.warp_axes:
            pose[:, axis] *= math.exp(config.scale * np.clip(rng.normal(), -2.5, 2.5))
    if config.turn_axes:
        quarters = rng.uniform(0, 4) if warped else rng.integers(4)
        pose = _rotation(dims, config.turn_axes, quarters * math.pi / 2) @ pose
    for axis in config.mirror_axes:
        pose[axis] *= rng.choice((-1, 1))
    sizes = np.array(spacing)
    return (pose * sizes / sizes[:, None]).round(12)


def vary_intensity(config: Augmentation, image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a normalised sample, shaped (channels, *patch), with random gamma, contrast, brightness and noise."""
    if config.recipe == "nnunet":
        return nnunet_augmentation.vary_intensity(image, config.warp_axes, rng)

    def per_channel(spread: float) -> Tensor:
        draws = rng.normal(0, spread, (len(image), *[1] * (image.ndim - 1)))
        return to_device(draws.astype(np.float32), image.device)

    if config.gamma and rng.random() < 0.3:
        space = tuple(range(1, image.ndim))
        low = image.amin(space, keepdim=True)
        span = (image.amax(space, keepdim=True) - low).clamp_min(1e-6)
        image = ((image - low) / span) ** per_channel(config.gamma).exp() * span + low
    if config.contrast or config.brightness:
        image = torch.addcmul(per_channel(config.brightness), image, per_channel(config.contrast).exp())
    if config.noise and rng.random() < 0.2:
        image = image + noise_like(image, rng) * (config.noise * rng.uniform(0, 2))
    return image


def _rotation(dims: int, plane: Sequence[int], angle: float) -> Array:
    matrix = np.eye(dims)
    matrix[np.ix_(plane, plane)] = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    return matrix
