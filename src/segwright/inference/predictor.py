"""The one predictor: sliding windows, in batches, mirrored and blended. Scores leave it slab by slab."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from segwright.inference.sources import Source, of_tensor
from segwright.inference.sums import Sums, SumsOnDisk
from segwright.inference.transforms import mirrorings
from segwright.inference.windows import Blend, Blending, corners, windows
from segwright.volumes.box import Box, Shape

_VOXELS_A_BATCH = {"cpu": 2**17, "cuda": 2**22}
_VOXELS_A_TURN = 2**22  # that one member of an ensemble sees before the next, so that loading it anew costs little
_VALUES_A_SLAB = {"cpu": 2**21, "cuda": 2**26}

Pass = tuple[Box, tuple[int, ...]]
"""A window, and the axes along which it is mirrored."""


@dataclass(frozen=True)
class WindowNetwork:
    body: Callable[[Tensor], Tensor]
    """From a batch of windows to features of the same size."""
    head: Callable[[Tensor], Tensor]
    """From any part of one window's features to scores, voxel by voxel. So no window's scores are ever held whole."""


@dataclass(frozen=True)
class SlidingWindow:
    """The order of the work. It does not depend on the memory, so a limit changes no result."""

    shape: Shape
    window: Shape
    mirror_axes: tuple[int, ...]
    outputs: int
    members: int
    device: torch.device
    stride: Shape | None = None
    blending: Blending = "gaussian"
    only: Box | None = None
    """The part to score. It gets the windows that it has in the whole, and so the same scores."""

    @property
    def part(self) -> Box:
        return self.only or Box.of(self.shape)

    @cached_property
    def corners(self) -> list[list[int]]:
        return corners(self.shape, self.window, self.stride, self.part)

    @property
    def batch(self) -> int:
        return max(_VOXELS_A_BATCH[self.device.type] // math.prod(self.window), 1)

    @property
    def slab(self) -> Shape:
        rows = _VALUES_A_SLAB[self.device.type] // (self.outputs * math.prod(self.part.shape[1:]))
        return (self.outputs, min(max(rows, 1), self.part.shape[0]), *self.part.shape[1:])

    @cached_property
    def turns(self) -> list[list[Pass]]:
        boxes = windows(self.shape, self.window, self.stride, self.part)
        passes = list(product(boxes, mirrorings(self.mirror_axes, len(self.shape))))
        batches = max(_VOXELS_A_TURN // (self.batch * math.prod(self.window)), 1) if self.members > 1 else 1
        return [passes[first : first + self.batch * batches] for first in range(0, len(passes), self.batch * batches)]

    @property
    def sum_bytes(self) -> int:
        """The most that the unfinished slabs take."""
        depth = max(turn[-1][0].stop[0] - turn[0][0].start[0] for turn in self.turns)
        slabs = min(math.ceil(depth / self.slab[1]) + 1, math.ceil(self.part.shape[0] / self.slab[1]))
        return 4 * slabs * math.prod(self.slab)


@torch.inference_mode()
def predict_slabs(
    member: Callable[[int], WindowNetwork],
    image: Tensor | Source,
    cover: SlidingWindow,
    *,
    room: float = math.inf,
    scratch: Path | None = None,
) -> Iterator[Tensor]:
    """The mean scores of a preprocessed image, channels first, in consecutive slabs across its first axis.

    Unfinished slabs lie where they first fit: on the GPU, in `room` bytes of the host's memory, or in `scratch`.
    """
    device, rows, whole = cover.device, cover.slab[1], cover.part
    blend = Blend(whole, cover.window, cover.corners, cover.blending, device)
    each, depth = 1 / (cover.members * 2 ** len(cover.mirror_axes)), whole.shape[0]
    if isinstance(image, Tensor):
        image = of_tensor(image.to(device) if _fits(image.nbytes, device) else image)
    home = device if _fits(cover.sum_bytes, device) else torch.device("cpu")
    on_disk = home.type == "cpu" and cover.sum_bytes > room

    def add(scorer: WindowNetwork, passes: Sequence[Pass]) -> None:
        outputs = scorer.body(torch.stack([_flipped(image(box).to(device), axes) for box, axes in passes]))
        for output, (box, axes) in zip(outputs, passes, strict=True):
            features, inside = _flipped(output, axes), (box & whole).within(whole)
            for index in range(inside.start[0] // rows, math.ceil(inside.stop[0] / rows)):
                part = inside.along(0, max(index * rows, inside.start[0]), min((index + 1) * rows, inside.stop[0]))
                piece = part.moved(whole.start)
                scores, share = scorer.head(features[:, *piece.within(box).slices]), blend.share(box, piece)
                target = sums.slab(index)[:, *part.along(0, *(z - index * rows for z in _ends(part))).slices]
                target.addcmul_(scores.to(home), share.to(home), value=each)

    with closing(SumsOnDisk(cover.slab, scratch) if on_disk else Sums(cover.slab, home)) as sums:
        done = 0
        for turn, following in zip(cover.turns, [*cover.turns[1:], None], strict=True):
            for index in range(cover.members):
                scorer = member(index)
                for first in range(0, len(turn), cover.batch):
                    add(scorer, turn[first : first + cover.batch])
                del scorer  # before the next is loaded
            while done < depth and (following is None or whole.start[0] + done + rows <= following[0][0].start[0]):
                yield sums.take(done // rows)[:, : depth - done]
                done += rows


def _ends(box: Box) -> tuple[int, int]:
    return box.start[0], box.stop[0]


def _flipped(values: Tensor, axes: Sequence[int]) -> Tensor:
    return values.flip([axis + 1 for axis in axes]) if axes else values


def _fits(size: int, device: torch.device) -> bool:
    """On a GPU, and leaving it room to work."""
    if device.type != "cuda":
        return False
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size < (torch.cuda.mem_get_info(device)[0] + cached) / 3
