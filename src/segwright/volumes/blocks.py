"""Splitting a volume into boxes. The boxes are generated lazily, since there may be millions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from segwright.volumes.box import Box, Shape


@dataclass(frozen=True)
class Blocks:
    """A regular grid of boxes over a shape. The last block on an axis may be shorter."""

    shape: Shape
    block: Shape

    @property
    def counts(self) -> Shape:
        """The number of blocks along each axis."""
        return tuple(math.ceil(n / size) for n, size in zip(self.shape, self.block, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[Shape]:
        """Yield each block's index, the first axis slowest."""
        return product(*map(range, self.counts))

    def box(self, index: Shape) -> Box:
        """Return the box of the block with that index."""
        corner = tuple(i * size for i, size in zip(index, self.block, strict=True))
        return Box.of(self.block, corner).clipped(self.shape)

    def boxes(self) -> Iterator[Box]:
        return map(self.box, self)

    def touching(self, box: Box) -> Iterator[Shape]:
        """Yield the index of each block that overlaps the box."""
        ends = zip(box.start, box.stop, self.block, strict=True)
        return product(*(range(low // size, math.ceil(high / size)) for low, high, size in ends))


def chunk_box(within: Box, counts: Shape, number: int, span: int = 1) -> Box:
    """Return one of `counts` nearly equal chunks of a box, the first axis slowest. A `span` of 2 overlaps by half."""
    index = np.array(np.unravel_index(number, counts))
    corners = within.start + np.array([index, index + span]) * within.shape // np.add(counts, span - 1)
    return Box(*map(tuple, corners.tolist()))


def count_chunks(shape: Shape, voxels: int) -> Shape:
    """Return the number of chunks per axis, such that each chunk is nearly a cube of at most `voxels` voxels."""
    sides = list(shape)
    while math.prod(sides) > voxels:
        longest = sides.index(max(sides))
        sides[longest] = int(sides[longest] * 0.9)
    return Blocks(shape, tuple(sides)).counts
