"""Sliding-window inference: windows are batched, mirrored and blended, and their scores come out slab by slab."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from segwright.inference.budget import UNLIMITED, MemoryBudget
from segwright.inference.sources import Source, tensor_source
from segwright.inference.sums import Sums, SumsOnDisk
from segwright.inference.tta import list_flips
from segwright.inference.windows import Blend, Blending, window_corners
from segwright.volumes.box import Box, Shape

_BATCH_VOXELS = {"cpu": 2**17, "cuda": 2**22}
_ROUND_VOXELS = 2**22  # enough for loading a network anew in each round to cost little
_SLAB_VALUES = {"cpu": 2**21, "cuda": 2**26}

Pass = tuple[Box, tuple[int, ...]]
"""A window, and the axes along which it is mirrored."""


@dataclass(frozen=True)
class WindowNetwork:
    """A network in two parts, so that no window's scores need ever be held whole."""

    body: Callable[[Tensor], Tensor]
    """Maps a batch of windows to features of the same size."""
    head: Callable[[Tensor], Tensor]
    """Maps any part of one window's features to scores, voxel by voxel."""


@dataclass(frozen=True, kw_only=True)
class SlidingWindow:
    """The windows of an image, and the order of their sums. Memory does not enter, so a limit changes no result."""

    shape: Shape
    region: Box
    """The part of the image to score. It gets the windows that it has in the whole, and so the same scores."""
    window: Shape
    stride: Shape | None = None
    mirror_axes: tuple[int, ...]
    blending: Blending = "gaussian"
    channels: int
    """The number of scores for each voxel."""
    members: int
    device: torch.device

    @cached_property
    def corners(self) -> list[list[int]]:
        return window_corners(self.shape, self.window, self.stride, self.region)

    @property
    def batch_size(self) -> int:
        return max(_BATCH_VOXELS[self.device.type] // math.prod(self.window), 1)

    @property
    def slab_shape(self) -> Shape:
        depth, *plane = self.region.shape
        rows = _SLAB_VALUES[self.device.type] // (self.channels * math.prod(plane))
        return (self.channels, min(max(rows, 1), depth), *plane)

    @cached_property
    def rounds(self) -> list[list[Pass]]:
        """The passes, in groups. Each member of an ensemble makes a group's passes before the next member does."""
        boxes = [Box.of(self.window, corner) for corner in product(*self.corners)]
        passes = list(product(boxes, list_flips(self.mirror_axes, len(self.shape))))
        size = self.batch_size
        if self.members > 1:
            size *= max(_ROUND_VOXELS // (size * math.prod(self.window)), 1)
        return [passes[first : first + size] for first in range(0, len(passes), size)]

    @property
    def sum_bytes(self) -> int:
        """The most memory that the unfinished slabs take."""
        rows = self.slab_shape[1]
        depth = max(passes[-1][0].stop[0] - passes[0][0].start[0] for passes in self.rounds)
        slabs = min(math.ceil(depth / rows) + 1, math.ceil(self.region.shape[0] / rows))
        return 4 * slabs * math.prod(self.slab_shape)

    @torch.inference_mode()
    def predict(
        self, load_member: Callable[[int], WindowNetwork], image: Tensor | Source, budget: MemoryBudget = UNLIMITED
    ) -> Iterator[Tensor]:
        """Yield the mean scores of a preprocessed image, channels first, in consecutive slabs across its first axis."""
        if isinstance(image, Tensor):
            image = tensor_source(image.to(self.device) if _fits_on_gpu(image.nbytes, self.device) else image)
        blend = Blend(self.region, self.window, self.corners, self.blending, self.device)
        rows = self.slab_shape[1]
        depth = self.region.shape[0]
        next_starts = [passes[0][0].start[0] - self.region.start[0] for passes in self.rounds[1:]]
        done = 0
        with closing(self._open_sums(budget)) as sums:
            for passes, next_start in zip(self.rounds, [*next_starts, math.inf], strict=True):
                for index in range(self.members):
                    network = load_member(index)
                    for first in range(0, len(passes), self.batch_size):
                        self._add_batch(network, image, passes[first : first + self.batch_size], blend, sums)
                    del network  # before the next is loaded
                while done < depth and done + rows <= next_start:
                    yield sums.take(done // rows)[:, : depth - done]
                    done += rows

    def _open_sums(self, budget: MemoryBudget) -> Sums:
        if _fits_on_gpu(self.sum_bytes, self.device):
            return Sums(self.slab_shape, self.device)
        if self.sum_bytes > budget.sum_bytes:
            return SumsOnDisk(self.slab_shape, budget.scratch)
        return Sums(self.slab_shape, torch.device("cpu"))

    def _add_batch(
        self, network: WindowNetwork, image: Source, passes: Sequence[Pass], blend: Blend, sums: Sums
    ) -> None:
        rows = self.slab_shape[1]
        weight = 1 / (self.members * 2 ** len(self.mirror_axes))
        outputs = network.body(torch.stack([_flip(image(box).to(self.device), axes) for box, axes in passes]))
        for output, (box, axes) in zip(outputs, passes, strict=True):
            features = _flip(output, axes)
            inside = (box & self.region).within(self.region)
            for index in range(inside.start[0] // rows, math.ceil(inside.stop[0] / rows)):
                slab = inside.along(0, index * rows, (index + 1) * rows)
                part = inside & slab
                piece = part.moved(self.region.start)
                scores = network.head(features[:, *piece.within(box).slices])
                target = sums.slab(index)[:, part.within(slab).slices[0], *part.slices[1:]]
                target.addcmul_(scores.to(sums.device), blend.weights(box, piece).to(sums.device), value=weight)


def _flip(values: Tensor, axes: Sequence[int]) -> Tensor:
    return values.flip([axis + 1 for axis in axes]) if axes else values


def _fits_on_gpu(size: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size < (torch.cuda.mem_get_info(device)[0] + cached) / 3  # the network needs room to work
