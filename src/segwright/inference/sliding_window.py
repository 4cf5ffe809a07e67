"""Sliding-window inference: windows are batched, mirrored and blended, and their scores come out slab by slab."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import product
from typing import IO

import numpy as np
import torch
from torch import Tensor

from segwright.engine.devices import CPU, count_free_bytes
from segwright.inference.options import Blending, MemoryBudget, ignore_progress
from segwright.inference.prediction import Transform
from segwright.inference.sources import Source, tensor_source
from segwright.inference.tiling import Tiling
from segwright.inference.tta import list_flips
from segwright.inference.window_planning import window_corners
from segwright.volumes.box import Box, Shape

_CPU_BATCH_VOXELS = 2**18
_GPU_BATCH_VOXELS = 2**22
_ROUND_VOXELS = 2**22  # large enough that reloading a network in each round costs little
_CPU_SLAB_VALUES = 2**21
_GPU_SLAB_VALUES = 2**28
_MAX_DOUBT = 0.25  # in a draft that stands in for a window: a voxel's doubt, times the window's weight there
_MAX_DOUBTFUL_FRACTION = 2 / 3  # of a tile's windows; a tile that is full of borders is mirrored whole instead

Pass = tuple[Box, tuple[int, ...]]
"""A window, and the axes along which it is mirrored."""
WindowNetwork = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
"""A body, which maps a batch of windows to features of the same size, and a head, which maps any part of one window's
features to scores. This avoids keeping a whole window's scores in memory."""
Drafter = Callable[[int, Tensor], tuple[Tensor, Tensor]]
"""Maps a member's index and a tile to the scores of a single pass, and each voxel's doubt."""


@dataclass(frozen=True, kw_only=True)
class SlidingWindow:
    """An image's windows and their order of summation. Neither depends on the memory limit, so results do not."""

    shape: Shape
    region: Box
    """The part of the image to predict. It uses the same windows as the whole image, so the scores are the same."""
    window: Shape
    stride: Shape | None = None
    mirror_axes: tuple[int, ...] = ()
    """The axes to mirror. Each mirrored pass is added directly to the sums."""
    transforms: Sequence[Transform] = ()
    """In place of `mirror_axes`, the passes that the ensemble must combine itself, window by window."""
    tiling: Tiling | None = None
    """If set, each tile is drafted first, and the draft stands in for the windows in which it has no doubt."""
    blending: Blending = "gaussian"
    channels: int
    """The number of scores for each voxel."""
    members: int
    device: torch.device
    is_frugal: bool = False
    """Whether a GPU gets as little at a time as a CPU does, while the host keeps the image and the sums."""

    @cached_property
    def corners(self) -> list[list[int]]:
        return window_corners(self.shape, self.window, self.stride, self.region)

    @property
    def extent(self) -> Shape:
        """The shape of the boxes that are read from the image."""
        return self.tiling.tile if self.tiling else self.window

    @property
    def batch_size(self) -> int:
        return max((_GPU_BATCH_VOXELS if self._has_room else _CPU_BATCH_VOXELS) // math.prod(self.window), 1)

    @property
    def slab_shape(self) -> Shape:
        depth, *plane = self.region.shape
        rows = (_GPU_SLAB_VALUES if self._has_room else _CPU_SLAB_VALUES) // (self.channels * math.prod(plane))
        return (self.channels, min(max(rows, 1), depth), *plane)

    @cached_property
    def rounds(self) -> list[list[Pass]]:
        """The passes, in groups. Each member of an ensemble makes a group's passes before the next member does."""
        if self.tiling:
            return [[(tile, ())] for tile in self.tiling.boxes(self.region)]
        passes = self._list_passes([Box.of(self.window, corner) for corner in product(*self.corners)])
        size = self.batch_size
        if self.members > 1:
            size *= max(_ROUND_VOXELS // (size * math.prod(self.window)), 1)
        return [passes[first : first + size] for first in range(0, len(passes), size)]

    @property
    def sum_bytes(self) -> int:
        """The peak memory of the unfinished slabs."""
        rows = self.slab_shape[1]
        depth = max(passes[-1][0].stop[0] - passes[0][0].start[0] for passes in self.rounds)
        slabs = min(math.ceil(depth / rows) + 1, math.ceil(self.region.shape[0] / rows))
        return 4 * slabs * math.prod(self.slab_shape)

    @torch.inference_mode()
    def predict(
        self,
        load_member: Callable[[int], WindowNetwork],
        image: Tensor | Source,
        budget: MemoryBudget,
        on_progress: Callable[[float], None] = ignore_progress,
        draft: Drafter | None = None,
    ) -> Iterator[Tensor]:
        """Yield the mean scores of a preprocessed image, channels first, in consecutive slabs across its first axis."""
        if isinstance(image, Tensor):
            image = tensor_source(image.to(self._choose_memory(image.nbytes)))
        blend = Blend(self)
        rows = self.slab_shape[1]
        depth = self.region.shape[0]
        next_starts = [passes[0][0].start[0] - self.region.start[0] for passes in self.rounds[1:]]
        done = 0
        total_passes = self.members * sum(map(len, self.rounds))
        passes_made = 0
        on_progress(0)
        with self._open_sums(budget) as sums:
            for passes, next_start in zip(self.rounds, [*next_starts, math.inf], strict=True):
                for index in range(self.members):
                    network = load_member(index)
                    for first in range(0, len(passes), self.batch_size):
                        batch = passes[first : first + self.batch_size]
                        if draft and self.tiling:
                            self._add_tile(partial(draft, index), network, image, batch[0][0], blend, sums)
                        else:
                            self._add_batch(network, image, batch, blend, sums)
                        passes_made += len(batch)
                        on_progress(passes_made / total_passes)
                    del network  # before the next is loaded
                while done < depth and done + rows <= next_start:
                    yield sums.pop(done // rows)[:, : depth - done]
                    done += rows

    @property
    def _has_room(self) -> bool:
        return self.device.type not in ("cpu", "mps") and not self.is_frugal

    def _choose_memory(self, size: int) -> torch.device:
        """Return where to keep that many bytes. The network needs room to work."""
        return self.device if self._has_room and size < count_free_bytes(self.device) / 3 else CPU

    @contextmanager
    def _open_sums(self, budget: MemoryBudget) -> Iterator["_Sums"]:
        device = self._choose_memory(self.sum_bytes)
        if device.type == "cpu" and self.sum_bytes > budget.sum_bytes:
            with tempfile.TemporaryFile(dir=budget.scratch) as file:
                yield _SumsOnDisk(file, self.slab_shape, self.sum_bytes)
        else:
            yield defaultdict(lambda: torch.zeros(self.slab_shape, device=device))

    def _list_passes(self, windows: Sequence[Box]) -> list[Pass]:
        return list(product(windows, list_flips(self.mirror_axes, len(self.shape))))

    def _add_tile(
        self,
        draft: Callable[[Tensor], tuple[Tensor, Tensor]],
        network: WindowNetwork,
        image: Source,
        tile: Box,
        blend: "Blend",
        sums: "_Sums",
    ) -> None:
        """Add a tile's doubtful windows, and its draft with the weights of the others. The region changes no choice."""
        assert self.tiling
        values = image(tile).to(self.device)
        scores, doubt = draft(values)
        corners = self.tiling.corners(tile)
        inside = tile.clipped(self.shape)
        windows = [Box.of(self.window, corner) for corner in product(*corners)]
        doubtful = [window for window in windows if _is_doubtful(window, doubt, tile, inside, blend)]
        if self.tiling.mirror_axes and len(doubtful) > _MAX_DOUBTFUL_FRACTION * len(windows):
            doubtful = []
            flips = list_flips(self.tiling.mirror_axes, len(self.shape))
            for axes in flips[1:]:
                scores += _flip(draft(_flip(values, axes))[0], axes)
            scores /= len(flips)

        draft_weights = blend.total_weights(corners, inside)
        for window in doubtful:
            piece = window & inside
            draft_weights[piece.within(inside).slices] -= blend.weights(window, piece)
        draft_weights.clamp_(min=0)  # rounding may have passed it
        for piece, target in self._list_targets(tile, sums):
            part = scores[:, *piece.within(tile).slices].to(target.device)
            target.addcmul_(part, draft_weights[piece.within(inside).slices].to(target.device), value=1 / self.members)
        del scores, doubt

        passes = self._list_passes([window for window in doubtful if 0 not in (window & self.region).shape])
        for first in range(0, len(passes), self.batch_size):
            batch = passes[first : first + self.batch_size]
            self._add_batch(network, lambda box: values[:, *box.within(tile).slices], batch, blend, sums)

    def _add_batch(
        self, network: WindowNetwork, image: Source, passes: Sequence[Pass], blend: "Blend", sums: "_Sums"
    ) -> None:
        body, head = network
        weight = 1 / (self.members * 2 ** len(self.mirror_axes))
        outputs = body(torch.stack([_flip(image(box).to(self.device), axes) for box, axes in passes]))
        for output, (box, axes) in zip(outputs, passes, strict=True):
            features = _flip(output, axes)
            for piece, target in self._list_targets(box, sums):
                scores = head(features[:, *piece.within(box).slices])
                target.addcmul_(scores.to(target.device), blend.weights(box, piece).to(target.device), value=weight)

    def _list_targets(self, box: Box, sums: "_Sums") -> Iterator[tuple[Box, Tensor]]:
        """Yield each slab's piece of the box, in the image's coordinates, with the view of the sums that it adds to."""
        rows = self.slab_shape[1]
        inside = (box & self.region).within(self.region)
        for index in range(inside.start[0] // rows, math.ceil(inside.stop[0] / rows)):
            slab = inside.along(0, index * rows, (index + 1) * rows)
            part = inside & slab
            yield part.moved(self.region.start), sums[index][:, part.within(slab).slices[0], *part.slices[1:]]


def _is_doubtful(window: Box, doubt: Tensor, tile: Box, inside: Box, blend: "Blend") -> bool:
    """Return whether a window weighs on a doubtful voxel of its tile. `inside` is the tile's part in the image."""
    piece = window & inside
    local = doubt[piece.within(tile).slices]
    return bool(local.amax() > _MAX_DOUBT and (blend.weights(window, piece) * local).amax() > _MAX_DOUBT)


class _SumsOnDisk:
    """The unfinished slabs, in a file that is used as a ring buffer. Only the slab in use is memory-mapped."""

    def __init__(self, file: IO[bytes], shape: Shape, size: int) -> None:
        self._file = file
        self._shape = shape
        self._offsets = range(0, size, 4 * math.prod(shape))
        for _ in self._offsets:
            file.write(bytes(self._offsets.step))  # a full disk raises here; a mapped write would kill the process
        file.flush()

    def __getitem__(self, index: int) -> Tensor:
        offset = self._offsets[index % len(self._offsets)]
        return torch.from_numpy(np.memmap(self._file, np.float32, "r+", offset, self._shape))

    def pop(self, index: int) -> Tensor:
        slab = self[index].clone()
        self[index].zero_()
        return slab


_Sums = dict[int, Tensor] | _SumsOnDisk


def _flip(values: Tensor, axes: Sequence[int]) -> Tensor:
    return values.flip([axis + 1 for axis in axes]) if axes else values


def weight_profile(size: int, kind: Blending = "gaussian") -> Tensor:
    """Return a window's weights along one axis. The full weights are the outer product, plus any floor."""
    index = torch.arange(size)
    if kind == "gaussian":
        return torch.exp(-((index - size // 2) ** 2) / (2 * (size / 8) ** 2))
    if kind == "constant" or size == 1:
        return torch.ones(size)
    if kind == "narrow":
        return torch.exp(-((2 * index / (size - 1) - 1) ** 2) / (2 * 0.2**2))
    height = -(((index + 1) / (size + 1) * (size - index) / (size + 1)) ** -1.5)
    return torch.exp(height - height.max())


class Blend:
    """The weights of overlapping windows, normalised to add up to 1 at each voxel of the image.

    The windows form a grid, so the sum of their weights is a product over the axes, and is never stored in full.
    """

    def __init__(self, windows: SlidingWindow) -> None:
        self._floor = 1e-4 if windows.blending in ("narrow", "bump") else 0
        self._profiles = [weight_profile(size, windows.blending).to(windows.device) for size in windows.window]
        self._totals = [torch.zeros(length, device=windows.device) for length in windows.shape]
        self._counts = list(map(torch.zeros_like, self._totals))
        corners = window_corners(windows.shape, windows.window, windows.stride)
        for axis, profile in enumerate(self._profiles):
            for corner in corners[axis]:
                _add_profile(self._totals[axis], profile, corner)
                _add_profile(self._counts[axis], torch.ones_like(profile), corner)

    def weights(self, window: Box, piece: Box) -> Tensor:
        """Return the window's weights over a piece of it that lies in the image."""
        profiles = _slice_axes(self._profiles, piece.within(window))
        totals = _slice_axes(self._totals, piece)
        if not self._floor:  # dividing axis by axis cannot underflow
            return _outer(list(map(torch.div, profiles, totals)))
        counts = _slice_axes(self._counts, piece)
        return (_outer(profiles) + self._floor) / (_outer(totals) + self._floor * _outer(counts))

    def total_weights(self, corners: Sequence[Sequence[int]], piece: Box) -> Tensor:
        """Return the sum of the weights of a grid of windows, over a piece of the image. They must have no floor."""
        lines = []
        for starts, profile, total in zip(corners, self._profiles, self._totals, strict=True):
            line = torch.zeros_like(total)
            for start in starts:
                _add_profile(line, profile, start)
            lines.append(line / total)
        return _outer(_slice_axes(lines, piece))


def _add_profile(line: Tensor, profile: Tensor, start: int) -> None:
    window = Box.of(profile.shape, (start,))
    inside = window.clipped(line.shape)
    line[inside.slices] += profile[inside.within(window).slices]


def _slice_axes(lines: Sequence[Tensor], box: Box) -> list[Tensor]:
    return [line[span] for line, span in zip(lines, box.slices, strict=True)]


def _outer(lines: Sequence[Tensor]) -> Tensor:
    return reduce(lambda result, line: result[..., None] * line, lines)
