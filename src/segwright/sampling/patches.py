"""Cut batches of augmented patches from preprocessed cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from segwright.randomness import generator
from segwright.sampling.augmentation import Augmentation, sample_pose, vary_intensity
from segwright.sampling.batch import Batch, Target, to_device
from segwright.sampling.crops import Crops
from segwright.sampling.sections import Sections, Stacking, add_section_artefacts, sample_stacking
from segwright.sampling.targets import Placement, Warp
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.volume import Volume


@dataclass(frozen=True)
class Example:
    """A preprocessed case, on the network's grid."""

    name: str
    image: Volume
    label: Volume
    foreground: Sequence[Array]
    """For each foreground class in the case, the indices of some of its voxels, shaped (voxels, axes)."""
    display: Array | None = None
    """The normalised values that previews show as black and as white, shaped (channels, 2)."""
    undrawn: Array | None = None
    """For each of the network's outputs, 1 if that class is unannotated. None if all cases are fully annotated."""
    annotations: Array = field(default_factory=lambda: np.zeros((0, 0)))
    """Points, boxes or an image-level label. A point or a box is a row of class index, low corner and high corner."""


@dataclass(frozen=True)
class _PatchSpec:
    example: Example
    placement: Placement
    stacking: Stacking | None
    rng: np.random.Generator


@dataclass(frozen=True, kw_only=True)
class PatchStream:
    """Batches of randomly placed and augmented patches. A batch depends only on the seed, the purpose and the step."""

    examples: Sequence[Example]  # may grow from step to step
    patch: Shape
    samples: int
    foreground_share: float
    augmentation: Augmentation
    targets: Callable[[Tensor, Warp], Mapping[str, Target]]
    seed: int
    purpose: str
    device: torch.device
    crops: Crops = field(default_factory=lambda: Crops(torch.device("cpu")))
    """Reads the cases. Patches are augmented on its device."""
    outside: int = 255
    """The value with which labels are padded beyond an image. By default, the ignore index of uint8 labels."""
    sections: Sections = field(default_factory=Sections)
    steps_per_example: int | None = None
    """If set, that many steps in a row take all their patches from one example."""
    jitter: float = 0.06  # a random shift relative to the patch size, even if the image fits inside

    def batch(self, step: int, rank: int = 0, world: int = 1) -> Batch:
        """Return this rank's part of the step's batch, whose input `image` is shaped (samples, channels, *patch)."""
        specs = [self._sample_spec(step, slot) for slot in range(rank, self.samples, world)]
        boxes = self._find_crops(specs)
        images = self.crops.read([spec.example.image for spec in specs], boxes, 0).float()
        labels = self.crops.read([spec.example.label for spec in specs], boxes, self.outside)
        warp = Warp(self._make_grid(specs, boxes), [spec.placement for spec in specs])
        patches = vary_intensity(self.augmentation, warp(images), [spec.rng for spec in specs])
        if self.sections.suits(self.patch):
            pairs = zip(patches, specs, strict=True)
            patches = torch.stack([add_section_artefacts(self.sections, patch, spec.rng) for patch, spec in pairs])
        batch = Batch({"image": patches}, self.targets(labels, warp), cases=tuple(spec.example.name for spec in specs))
        return batch if self.crops.device == self.device else batch.map(lambda tensor: tensor.to(self.device))

    def _sample_spec(self, step: int, slot: int) -> _PatchSpec:
        index = step * self.samples + slot
        rng = generator(self.seed, self.purpose, index)
        # Cases are sampled without replacement, so a short run still sees them all.
        count = len(self.examples)
        epoch, position = divmod(step // self.steps_per_example if self.steps_per_example else index, count)
        example = self.examples[_shuffle(self.seed, self.purpose, epoch, count)[position]]
        needs_foreground = int((index + 1) * self.foreground_share) > int(index * self.foreground_share)
        if needs_foreground and not example.foreground and not self.steps_per_example:
            positives = [other for other in self.examples if other.foreground]
            if positives:
                example = positives[rng.integers(len(positives))]
        patch = np.array(self.patch)
        slack = np.array(example.image.shape) - patch
        if needs_foreground and example.foreground:
            voxels = example.foreground[rng.integers(len(example.foreground))]
            start = voxels[rng.integers(len(voxels))] - patch * rng.uniform(0.25, 0.75, len(patch))
        else:  # sample beyond the image, then clip: otherwise its borders would hardly ever be seen
            start = rng.uniform(-patch / 4, np.maximum(slack, 0) + patch / 4)
        start = np.where(slack > 0, np.clip(start, 0, np.maximum(slack, 0)), slack / 2)
        start = np.rint(start + patch * rng.uniform(-self.jitter, self.jitter, len(patch)))
        pose = sample_pose(self.augmentation, example.image.spacing, rng)
        placement = Placement(example.annotations, example.image.shape, pose, start + (patch - 1) / 2, example.undrawn)
        stacking = sample_stacking(self.sections, self.patch, rng) if self.sections.suits(self.patch) else None
        return _PatchSpec(example, placement, stacking, rng)

    def _find_crops(self, specs: Sequence[_PatchSpec]) -> list[Box]:
        """Return for each patch a box with every voxel of the image that it can touch."""
        half = (np.array(self.patch) - 1) / 2
        reaches = [np.abs(d.placement.pose) @ (d.stacking.reach(self.patch) if d.stacking else half) for d in specs]
        reach = np.max(reaches, axis=0)
        shapes = np.array([spec.placement.shape for spec in specs])
        # The boxes have one size, so that they go through one call, which the CPU kernel needs to use several threads.
        size = np.minimum(np.ceil(2 * reach).astype(int) + 2, shapes.max(0))
        centres = np.array([spec.placement.centre for spec in specs])
        starts = np.clip(np.floor(centres - reach), 0, np.maximum(shapes - size, 0)).astype(int)
        return [Box.of(tuple(size.tolist()), tuple(start)) for start in starts.tolist()]

    def _make_grid(self, specs: Sequence[_PatchSpec], boxes: Sequence[Box]) -> Tensor:
        """Return each patch voxel's position in its crop, from -1 to 1 and last axis first, for `grid_sample`."""
        dims = len(self.patch)
        size = np.array(boxes[0].shape)
        poses = np.stack([spec.placement.pose for spec in specs]) * 2 / size[:, None]
        centres = np.stack([spec.placement.centre - box.start for spec, box in zip(specs, boxes, strict=True)])

        def to_tensor(array: Array) -> Tensor:
            return to_device(array[..., ::-1].astype(np.float32), self.crops.device)

        grid = to_tensor((2 * centres + 1) / size - 1).view(len(specs), *[1] * dims, dims)
        stackings = [spec.stacking for spec in specs if spec.stacking]
        if stackings:
            vectors = np.array([[s.offsets, *s.directions()] for s in stackings]) @ poses.swapaxes(1, 2)[:, None]
            centre, down, across = to_tensor(vectors)[..., None, None, :].unbind(1)
            y, x = (torch.arange(n, device=self.crops.device)[:, None] - (n - 1) / 2 for n in self.patch[1:])
            return grid + centre + down * y[:, None] + across * x
        for axis, length in enumerate(self.patch):
            steps = (np.arange(length) - (length - 1) / 2)[:, None] * poses[:, None, :, axis]
            grid = grid + to_tensor(steps).view(len(specs), *(length if a == axis else 1 for a in range(dims)), dims)
        return grid


@lru_cache(8)
def _shuffle(seed: int, purpose: str, epoch: int, count: int) -> Array:
    return generator(seed, f"{purpose} order", epoch).permutation(count)
