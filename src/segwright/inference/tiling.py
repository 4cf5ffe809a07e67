"""Group neighbouring windows into large tiles, each of which the network drafts in one pass.

Overlapping windows give the best borders, but compute each voxel up to eight times. Most of an image is far from any
border, so the draft can stand in for most windows.
"""

import math
import operator
from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from segwright.inference.window_planning import window_corners
from segwright.networks.architecture import Architecture, round_up_shape
from segwright.volumes.box import Array, Box, Shape

COPIES_OF_DRAFT_SCORES = 3
_MAX_UNTILED_WINDOWS = 12  # with so few, most of them hold a border, and a draft only adds work
_MAX_WINDOWS_ACROSS = 7  # four patches
_MIN_WINDOWS_IN_TILE = 8  # a tile of fewer is hardly smaller than their sum
_MAX_TILE_VALUES = 2**27  # in memory during a draft


@dataclass(frozen=True)
class Tiling:
    """A grid of equal tiles. Each window belongs to one tile, and lies wholly inside it."""

    tile: Shape
    groups: tuple[dict[int, list[int]], ...]
    """For each axis: where each tile starts, and where its windows do."""
    mirror_axes: tuple[int, ...] = ()
    """The axes along which a tile that is full of borders is mirrored. With none, its windows have to run."""

    def boxes(self, region: Box) -> list[Box]:
        """Return the tiles whose windows may touch the region, the first axis slowest."""
        axes = zip(self.groups, self.tile, region.start, region.stop, strict=True)
        starts = [[start for start in groups if low - size < start < high] for groups, size, low, high in axes]
        return [Box.of(self.tile, corner) for corner in product(*starts)]

    def corners(self, tile: Box) -> list[list[int]]:
        """Return, for each axis, the starts of a tile's windows."""
        return list(map(operator.getitem, self.groups, tile.start))


def plan_tiling(shape: Shape, window: Shape, divisor: Shape, max_voxels: int) -> Tiling | None:
    """Return the fewest tiles for windows that overlap by half, or None if tiles would save no work."""
    corners = window_corners(shape, window)
    windows = math.prod(map(len, corners))
    counts = [math.ceil(len(starts) / _MAX_WINDOWS_ACROSS) for starts in corners]
    while windows > _MAX_UNTILED_WINDOWS and windows >= _MIN_WINDOWS_IN_TILE * math.prod(counts):
        parts = [np.array_split(starts, count) for starts, count in zip(corners, counts, strict=True)]
        reaches = [int(max(map(np.ptp, groups))) for groups in parts]
        tile = round_up_shape(tuple(map(operator.add, window, reaches)), divisor)
        if math.prod(tile) <= max_voxels:
            return Tiling(tile, tuple(map(_place_tiles, parts, tile, shape)))
        counts[np.argmax(np.divide(reaches, window))] += 1
    return None


def _place_tiles(parts: list[Array], size: int, length: int) -> dict[int, list[int]]:
    """Return the windows' starts by their tile's, along one axis. A tile sticks out only of a smaller image."""
    groups: dict[int, list[int]] = {}
    for starts in parts:
        start = min(int(starts[0]), length - size) if size <= length else -((size - length) // 2)
        groups.setdefault(start, []).extend(starts.tolist())
    return groups


def max_tile_voxels(architecture: Architecture) -> int:
    """Return the most voxels that a tile may have. It is fixed, since results must not depend on the free memory."""
    values = architecture.activations_per_voxel + COPIES_OF_DRAFT_SCORES * architecture.head.outputs
    return int(_MAX_TILE_VALUES / values)


def measure_doubt(probabilities: Tensor, *, sigmoid: bool) -> Tensor:
    """Return the probability that each voxel is decided wrongly. Of independent channels, the least certain counts."""
    return 0.5 - (probabilities - 0.5).abs_().amin(0) if sigmoid else 1 - probabilities.amax(0)
