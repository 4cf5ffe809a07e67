"""The faults of serial sections: lost, shifted, blurred, noisy and folded ones. Sections lie across the first axis."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from segwright.config import Config, Share
from segwright.sampling.transfer import to_device
from segwright.volumes.box import Array, Box, Shape

_LOST, _BLURRED, _BLUR_LENGTH = 2, 2, 11
_BOX_SHARE, _NOISE = 0.4, 0.3
_BAND = 1 / 8  # half of its width, as a share of the patch's side
_LEAST_DEPTH = 3


class Sections(Config):
    """Each share is the chance that a patch gets that fault."""

    enabled: bool = False
    missing: Share = 0.5
    misalignment: Share = 0.5
    displacement: int = Field(default=16, ge=1, le=256)
    """The most that sections slip, in voxels. It is kept under a quarter of the patch."""
    motion_blur: Share = 0.5
    cut_blur: Share = 0.5
    cut_noise: Share = 0.75
    missing_parts: Share = 0.9

    def suits(self, patch: Shape) -> bool:
        return self.enabled and len(patch) == 3 and patch[0] >= _LEAST_DEPTH


@dataclass(frozen=True)
class Stacking:
    """Where each section of a patch is taken from. It moves the image and its labels alike."""

    offsets: Array
    """Shape (sections, 3): from the patch's centre to the section's."""
    angles: Array

    def reach(self, patch: Shape) -> Array:
        """The farthest from the centre, on each axis."""
        half, (cos, sin) = (np.array(patch[1:]) - 1) / 2, np.abs([np.cos(self.angles), np.sin(self.angles)])[..., None]
        return (np.abs(self.offsets) + np.pad(cos * half + sin * half[::-1], [(0, 0), (1, 0)])).max(0)

    def directions(self) -> Array:
        """Shape (2, sections, 3): a step along the patch's y, and along its x."""
        cos, sin, zero = np.cos(self.angles), np.sin(self.angles), 0 * self.angles
        return np.array([[zero, cos, sin], [zero, -sin, cos]]).swapaxes(1, 2)


def draw_stacking(config: Sections, patch: Shape, rng: np.random.Generator) -> Stacking:
    depth, offsets, angles = patch[0], np.zeros((patch[0], 3)), np.zeros(patch[0])
    offsets[:, 0] = np.arange(depth) - (depth - 1) / 2
    if rng.random() < config.missing:
        lost = rng.choice(np.arange(1, depth + _LOST - 1), _LOST, replace=False)
        offsets[:, 0] = kept_sections(depth + _LOST, lost) - (depth + _LOST - 1) / 2
    if rng.random() < config.misalignment:
        first, most = rng.integers(1, depth - 1), min(config.displacement, max(min(patch[1:]) // 4, 1))
        moved = slice(first, first + 1 if rng.random() < 0.5 else depth)
        if rng.random() < 0.5:
            offsets[:, 1:], offsets[moved, 1:] = rng.integers(most, size=(2, 2)) - most // 2
        else:
            angles[moved] = rng.uniform(-1, 1) * widest_angle(min(patch[1:]), most)
    return Stacking(offsets, angles)


def kept_sections(count: int, lost: Array) -> Array:
    return np.delete(np.arange(count), lost)


def widest_angle(side: int, displacement: int) -> float:
    return 2 * math.asin(min(displacement / (1.42 * max(side - displacement, 1)), 1))


def damaged(config: Sections, image: Tensor, rng: np.random.Generator) -> Tensor:
    """One sample, channels first. The labels stay as they are."""
    image = image.clone()
    for share, fault in (
        (config.motion_blur, motion_blur),
        (config.cut_blur, cut_blur),
        (config.cut_noise, cut_noise),
        (config.missing_parts, missing_parts),
    ):
        if rng.random() < share:
            fault(image, rng)
    return image


def motion_blur(image: Tensor, rng: np.random.Generator) -> None:
    line = (1, _BLUR_LENGTH) if rng.random() < 0.5 else (_BLUR_LENGTH, 1)
    for z in rng.choice(image.shape[1], _BLURRED, replace=False):
        image[:, z] = avg_pool2d(image[:, z], line, 1, (line[0] // 2, line[1] // 2), count_include_pad=False)


def cut_blur(image: Tensor, rng: np.random.Generator) -> None:
    part, factor = image[:, *_some_box(image, rng).slices], rng.uniform(2, 8)
    small = interpolate(part, [max(int(n / factor), 1) for n in part.shape[2:]], mode="bilinear", antialias=True)
    part.copy_(interpolate(small, part.shape[2:], mode="nearest-exact"))


def cut_noise(image: Tensor, rng: np.random.Generator) -> None:
    """As a share of the patch's range, which it does not leave."""
    part, (low, high) = image[:, *_some_box(image, rng).slices], image.aminmax()
    noise = to_device(rng.uniform(-_NOISE, _NOISE, part.shape).astype(np.float32), image.device)
    part.add_(noise * (high - low)).clamp_(low, high)


def missing_parts(image: Tensor, rng: np.random.Generator) -> None:
    """A straight band takes its section's mean, in one section of five, and never in two in a row."""
    height, width, z = *image.shape[2:], 0
    rows, columns = np.ogrid[:height, :width]
    while (z := z + rng.geometric(0.2) - 1) < image.shape[1]:
        angle, (y, x) = rng.uniform(0, math.pi), rng.uniform(0, (height, width))
        band = np.abs((rows - y) * math.cos(angle) + (columns - x) * math.sin(angle)) <= _BAND * min(height, width)
        image[:, z] = torch.where(to_device(band, image.device), image[:, z].mean((1, 2), keepdim=True), image[:, z])
        z += 2


def _some_box(image: Tensor, rng: np.random.Generator) -> Box:
    sides = tuple(max(int(_BOX_SHARE * n), 1) for n in image.shape[1:])
    return Box.of(sides, tuple(int(rng.integers(n - side + 1)) for n, side in zip(image.shape[1:], sides, strict=True)))
