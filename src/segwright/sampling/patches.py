"""A stream of augmented patches from preprocessed cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.randomness import generator
from segwright.sampling.augmentation import Augmentation, draw_pose, vary_intensity
from segwright.sampling.batch import Batch
from segwright.sampling.sections import Sections, Stacking, damaged, draw_stacking
from segwright.sampling.targets import Placement, TargetMaker, Warp
from segwright.sampling.transfer import to_device
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.volume import Volume

_JITTER = 0.06  # of the patch: even an image that fits inside it moves about


@dataclass(frozen=True)
class Example:
    """A preprocessed case."""

    name: str
    image: Volume
    classes: Volume
    spots: Sequence[Array]
    """For each foreground class in the case, the indices of some of its voxels, shaped (voxels, axes)."""
    display: Array | None = None
    """Shape (channels, 2): the normalised values that a picture shows as black and as white."""
    undrawn: Array | None = None
    """For each of the network's outputs, 1 if its label leaves that class out. None if no case's does."""
    marks: Array | None = None
    """A row for each point, box or whole image: its class's index, its low corner and its high one."""


class DerivedExamples(Sequence[Example]):
    """A function of a list of examples, which is applied again whenever that list has grown."""

    def __init__(self, source: Sequence[Example], derive: Callable[[Sequence[Example]], Sequence[Example]]) -> None:
        self._source = source
        self._derived = lru_cache(1)(lambda length: derive(source[:length]))

    def __len__(self) -> int:
        return len(self._derived(len(self._source)))

    def __getitem__(self, index: Any) -> Any:
        return self._derived(len(self._source))[index]


@dataclass(frozen=True)
class _Draw:
    example: Example
    pose: Array
    centre: Array
    rng: np.random.Generator
    stacking: Stacking | None


@dataclass(frozen=True, kw_only=True)
class PatchStream:
    examples: Sequence[Example]
    """It may grow from step to step."""
    patch: Shape
    samples: int
    foreground_share: float
    augmentation: Augmentation
    targets: TargetMaker
    seed: int
    purpose: str
    device: torch.device
    outside: int = 255
    """The class index of what lies beyond an image. By default, the ignored index of a byte."""
    sections: Sections = field(default_factory=Sections)
    stay: int | None = None
    """The steps that take all their patches from one example."""

    def batch(self, step: int, rank: int = 0, world: int = 1) -> Batch:
        draws = [self._draw(step, slot) for slot in range(rank, self.samples, world)]
        # Crops of one size go through one call, which the CPU kernel needs to use more than one thread.
        half = (np.array(self.patch) - 1) / 2
        reach = np.max(
            [np.abs(draw.pose) @ (d.reach(self.patch) if (d := draw.stacking) else half) for draw in draws], axis=0
        )
        size = tuple((np.ceil(2 * reach).astype(int) + 2).tolist())
        size = tuple(map(min, size, np.max([draw.example.image.shape for draw in draws], axis=0).tolist()))
        boxes = [_crop_box(draw, reach, size) for draw in draws]
        images = self._stack([draw.example.image for draw in draws], boxes, 0).float()
        classes = self._stack([draw.example.classes for draw in draws], boxes, self.outside)
        grid = self._grid(draws, boxes)
        warp = Warp(grid, [Placement(d.example.marks, d.example.image.shape, d.pose, d.centre) for d in draws])
        varied = [vary_intensity(self.augmentation, x, draw.rng) for x, draw in zip(warp(images), draws, strict=True)]
        if self.sections.suits(self.patch):
            varied = [damaged(self.sections, x, draw.rng) for x, draw in zip(varied, draws, strict=True)]
        lacking = [draw.example.undrawn for draw in draws if draw.example.undrawn is not None]
        undrawn = (
            to_device(np.array(lacking, np.float32), self.device).view(len(draws), -1, *[1] * len(size))
            if lacking
            else None
        )
        return Batch(
            inputs={"image": torch.stack(varied)},
            targets=self.targets(classes, warp, undrawn),
            cases=tuple(draw.example.name for draw in draws),
        )

    def _draw(self, step: int, slot: int) -> _Draw:
        index = step * self.samples + slot
        rng = generator(self.seed, self.purpose, index)
        # Cases are dealt without replacement, so a short run still sees them all.
        lap, place = divmod(step // self.stay if self.stay else index, len(self.examples))
        example = self.examples[
            generator(self.seed, f"{self.purpose} order", lap).permutation(len(self.examples))[place]
        ]
        is_forced = int((index + 1) * self.foreground_share) > int(index * self.foreground_share)
        if (
            is_forced
            and not (example.spots or self.stay)
            and (positives := [other for other in self.examples if other.spots])
        ):
            example = positives[rng.integers(len(positives))]
        shape, patch = np.array(example.image.shape), np.array(self.patch)
        room = shape - patch
        if is_forced and example.spots:
            spots = example.spots[rng.integers(len(example.spots))]
            start = spots[rng.integers(len(spots))] - patch * rng.uniform(0.25, 0.75, len(patch))
        else:  # reaching past the ends, then clipped: otherwise the borders would hardly ever be seen
            start = rng.uniform(-patch / 4, np.maximum(room, 0) + patch / 4)
        start = np.where(room > 0, np.clip(start, 0, np.maximum(room, 0)), room / 2)
        start = np.rint(start + patch * rng.uniform(-_JITTER, _JITTER, len(patch)))
        pose = draw_pose(self.augmentation, example.image.spacing, rng)
        stacking = draw_stacking(self.sections, self.patch, rng) if self.sections.suits(self.patch) else None
        return _Draw(example, pose, start + (patch - 1) / 2, rng, stacking)

    def _stack(self, volumes: Sequence[Volume], boxes: Sequence[Box], fill: int) -> Tensor:
        crops: Array = np.full((len(volumes), volumes[0].channels, *boxes[0].shape), fill, volumes[0].voxels.dtype)
        for crop, volume, box in zip(crops, volumes, boxes, strict=True):
            inside = box.clipped(volume.shape)
            crop[:, *inside.within(box).slices] = volume.read(inside)
        return to_device(crops, self.device)

    def _grid(self, draws: Sequence[_Draw], boxes: Sequence[Box]) -> Tensor:
        """Each patch voxel's position in its crop, from -1 to 1 and last axis first, as `grid_sample` takes it."""
        dims, size = len(self.patch), np.array(boxes[0].shape)
        poses = np.stack([draw.pose for draw in draws]) * 2 / size[:, None]
        centres = np.stack([draw.centre - box.start for draw, box in zip(draws, boxes, strict=True)])

        def tensor(array: Array) -> Tensor:
            return to_device(array[..., ::-1].astype(np.float32), self.device)

        grid = tensor((2 * centres + 1) / size - 1).view(len(draws), *[1] * dims, dims)
        if stackings := [draw.stacking for draw in draws if draw.stacking]:
            rows = np.array([[s.offsets, *s.directions()] for s in stackings]) @ poses.swapaxes(1, 2)[:, None]
            centre, down, across = tensor(rows)[..., None, None, :].unbind(1)
            y, x = (torch.arange(n, device=self.device)[:, None] - (n - 1) / 2 for n in self.patch[1:])
            return grid + centre + down * y[:, None] + across * x
        for axis, length in enumerate(self.patch):
            steps = (np.arange(length) - (length - 1) / 2)[:, None] * poses[:, None, :, axis]
            grid = grid + tensor(steps).view(len(draws), *(length if a == axis else 1 for a in range(dims)), dims)
        return grid


def _crop_box(draw: _Draw, reach: Array, size: Shape) -> Box:
    """A box of that size with every voxel of the image that the patch can touch."""
    last = np.maximum(np.array(draw.example.image.shape) - size, 0)
    return Box.of(size, tuple(np.clip(np.floor(draw.centre - reach), 0, last).astype(int).tolist()))
