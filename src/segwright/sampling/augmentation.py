"""Random changes of pose and intensity. Parameters are drawn first and applied afterwards."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from segwright.config import Axis, Config, Share
from segwright.volumes.box import Array


class Augmentation(Config):
    """The defaults change nothing. Spreads are standard deviations."""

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


def draw_pose(config: Augmentation, spacing: Sequence[float], rng: np.random.Generator) -> Array:
    """The matrix that takes an offset from the patch's centre to an offset in the image, both in voxels."""
    dims = len(spacing)
    pose = np.eye(dims)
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
    """`image` is one normalised sample, channels first."""

    def per_channel(spread: float) -> Tensor:
        draws = rng.normal(0, spread, (len(image), *[1] * (image.ndim - 1)))
        return torch.from_numpy(draws.astype(np.float32)).to(image.device)

    if config.gamma and rng.random() < 0.3:
        space = tuple(range(1, image.ndim))
        low = image.amin(space, keepdim=True)
        span = (image.amax(space, keepdim=True) - low).clamp_min(1e-6)
        image = ((image - low) / span) ** per_channel(config.gamma).exp() * span + low
    if config.contrast or config.brightness:
        image = torch.addcmul(per_channel(config.brightness), image, per_channel(config.contrast).exp())
    if config.noise and rng.random() < 0.2:
        source = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
        noise = torch.randn(image.shape, generator=source, device=image.device)
        image = image + noise * (config.noise * rng.uniform(0, 2))
    return image


def _rotation(dims: int, plane: Sequence[int], angle: float) -> Array:
    matrix = np.eye(dims)
    matrix[np.ix_(plane, plane)] = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    return matrix
