"""Imitate the artefacts of serial sections, stacked along the first axis: loss, shifts, blur and folds."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from segwright.config import Config, UnitInterval
from segwright.sampling.batch import to_device
from segwright.volumes.box import Array, Box, Shape

_MIN_SECTIONS = 3
_LOST_SECTIONS = 2
_BLURRED_SECTIONS = 2
_BLUR_LENGTH = 11
_CUT_SIDE_FRACTION = 0.4
_NOISE_FRACTION = 0.3  # relative to the intensity range of the patch
_BAND_HALF_WIDTH = 1 / 8  # relative to the patch's shorter side


class Sections(Config):
    """The settings `sections.*`. Each fraction is the probability that a patch gets that artefact."""

    enabled: bool = False
    missing: UnitInterval = 0.5
    misalignment: UnitInterval = 0.5
    displacement: int = Field(default=16, ge=1, le=256)
    """The maximum shift of a section, in voxels. It is limited to a quarter of the patch."""
    motion_blur: UnitInterval = 0.5
    cut_blur: UnitInterval = 0.5
    cut_noise: UnitInterval = 0.75
    missing_parts: UnitInterval = 0.9

    def suits(self, patch: Shape) -> bool:
        """Return whether patches of that shape get the artefacts."""
        return self.enabled and len(patch) == 3 and patch[0] >= _MIN_SECTIONS


@dataclass(frozen=True)
class Stacking:
    """The position and rotation of each section of a patch, for both the image and its labels."""

    offsets: Array
    """The offset from the patch's centre to each section's centre, shaped (sections, 3)."""
    angles: Array

    def reach(self, patch: Shape) -> Array:
        """Return how far the patch reaches from its centre on each axis, in voxels."""
        half = (np.array(patch[1:]) - 1) / 2
        cos, sin = np.abs([np.cos(self.angles), np.sin(self.angles)])[..., None]
        return (np.abs(self.offsets) + np.pad(cos * half + sin * half[::-1], [(0, 0), (1, 0)])).max(0)

    def directions(self) -> Array:
        """Return each section's step along the patch's y and along its x, shaped (2, sections, 3)."""
        cos = np.cos(self.angles)
        sin = np.sin(self.angles)
        zero = 0 * self.angles
        return np.array([[zero, cos, sin], [zero, -sin, cos]]).swapaxes(1, 2)


def sample_stacking(config: Sections, patch: Shape, rng: np.random.Generator) -> Stacking:
    """Choose at random which sections of a patch are lost, and which are shifted or rotated."""
    depth = patch[0]
    angles = np.zeros(depth)
    offsets = np.zeros((depth, 3))
    offsets[:, 0] = np.arange(depth) - (depth - 1) / 2
    if rng.random() < config.missing:
        total = depth + _LOST_SECTIONS
        lost = rng.choice(np.arange(1, total - 1), _LOST_SECTIONS, replace=False)
        offsets[:, 0] = kept_sections(total, lost) - (total - 1) / 2
    if rng.random() < config.misalignment:
        first = rng.integers(1, depth - 1)
        limit = min(config.displacement, max(min(patch[1:]) // 4, 1))
        moved = slice(first, first + 1 if rng.random() < 0.5 else depth)
        if rng.random() < 0.5:
            offsets[:, 1:], offsets[moved, 1:] = rng.integers(limit, size=(2, 2)) - limit // 2
        else:
            angles[moved] = rng.uniform(-1, 1) * max_rotation_angle(min(patch[1:]), limit)
    return Stacking(offsets, angles)


def kept_sections(count: int, lost: Array) -> Array:
    """Return the indices of the sections that are not lost."""
    return np.delete(np.arange(count), lost)


def max_rotation_angle(side: int, displacement: int) -> float:
    """Return the rotation in radians that moves a square section's corner by about `displacement` voxels."""
    return 2 * math.asin(min(displacement / (1.42 * max(side - displacement, 1)), 1))


def add_section_artefacts(config: Sections, image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a sample, shaped (channels, z, y, x), with random blur, noise and folds. Its labels stay as they are."""
    image = image.clone()
    probabilities = (config.motion_blur, config.cut_blur, config.cut_noise, config.missing_parts)
    for probability, artefact in zip(probabilities, (motion_blur, cut_blur, cut_noise, missing_parts), strict=True):
        if rng.random() < probability:
            artefact(image, rng)
    return image


def motion_blur(image: Tensor, rng: np.random.Generator) -> None:
    """Blur two sections along y or x, in place."""
    line = (1, _BLUR_LENGTH) if rng.random() < 0.5 else (_BLUR_LENGTH, 1)
    for z in rng.choice(image.shape[1], _BLURRED_SECTIONS, replace=False):
        image[:, z] = avg_pool2d(image[:, z], line, 1, (line[0] // 2, line[1] // 2), count_include_pad=False)


def cut_blur(image: Tensor, rng: np.random.Generator) -> None:
    """Lower the resolution within a random box, in place."""
    part = _random_region(image, rng)
    factor = rng.uniform(2, 8)
    small = interpolate(part, [max(int(n / factor), 1) for n in part.shape[2:]], mode="bilinear", antialias=True)
    part.copy_(interpolate(small, part.shape[2:], mode="nearest-exact"))


def cut_noise(image: Tensor, rng: np.random.Generator) -> None:
    """Add noise within a random box, in place. The values stay in the patch's range."""
    part = _random_region(image, rng)
    low, high = image.aminmax()
    noise = to_device(rng.uniform(-_NOISE_FRACTION, _NOISE_FRACTION, part.shape).astype(np.float32), image.device)
    part.add_(noise * (high - low)).clamp_(low, high)


def missing_parts(image: Tensor, rng: np.random.Generator) -> None:
    """Fill a straight band with its section's mean, in place: in one section of five, and never in two in a row."""
    height, width = image.shape[2:]
    rows, columns = np.ogrid[:height, :width]
    z = 0
    while (z := z + rng.geometric(0.2) - 1) < image.shape[1]:
        angle = rng.uniform(0, math.pi)
        y, x = rng.uniform(0, (height, width))
        distance = np.abs((rows - y) * math.cos(angle) + (columns - x) * math.sin(angle))
        band = to_device(distance <= _BAND_HALF_WIDTH * min(height, width), image.device)
        image[:, z] = torch.where(band, image[:, z].mean((1, 2), keepdim=True), image[:, z])
        z += 2


def _random_region(image: Tensor, rng: np.random.Generator) -> Tensor:
    sides = tuple(max(int(_CUT_SIDE_FRACTION * n), 1) for n in image.shape[1:])
    start = tuple(int(rng.integers(n - side + 1)) for n, side in zip(image.shape[1:], sides, strict=True))
    return image[:, *Box.of(sides, start).slices]
