"""Accumulate, box by box, the whole-volume statistics that the `segwright` preprocessing needs for a large volume."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from segwright.config import Config
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.normalisation import Normalisation, is_per_image
from segwright.randomness import generator
from segwright.volumes.blocks import Blocks, count_chunks
from segwright.volumes.box import Array, Box, Shape, bounding_box

_BOX_VOXELS = 2**18


class ChannelSums(Config):
    """The sums and the range of one channel's clipped values. The sums leave out a masked background."""

    count: int
    total: float
    squares: float
    low: float
    high: float

    def __add__(self, other: "ChannelSums") -> "ChannelSums":
        return ChannelSums(
            count=self.count + other.count,
            total=self.total + other.total,
            squares=self.squares + other.squares,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
        )

    def fix(self, normalisation: Normalisation) -> Normalisation:
        """Return the normalisation with its mean and standard deviation fixed from these sums."""
        count = self.count or 1
        mean = self.total / count if self.count else self.low
        if normalisation.unit_range:
            shift = self.low
            scale = self.high - self.low
        else:
            shift = mean if normalisation.mean is None else normalisation.mean
            scale = normalisation.std or math.sqrt(max(self.squares / count - mean**2, 0) + (mean - shift) ** 2)
        return normalisation.model_copy(update={"mean": shift, "std": scale or 1.0, "unit_range": False})


class BoxStatistics(Config):
    """The statistics of one box of a volume. Adding two instances gives the statistics of both boxes."""

    channels: tuple[ChannelSums, ...]
    content: tuple[Shape, Shape] | None
    """The corners of the bounding box of the voxels that differ from the volume's first voxel."""

    @staticmethod
    def measure(values: Array, box: Box, corner: Array, normalisations: Sequence[Normalisation]) -> "BoxStatistics":
        """Measure the channels-first `values` in a box. `corner` is the volume's first voxel."""
        content = bounding_box((values != corner).any(0))
        content = content and content.moved(box.start)
        channels = tuple(map(_sum_channel, values, corner, normalisations))
        return BoxStatistics(channels=channels, content=(content.start, content.stop) if content else None)

    def __add__(self, other: "BoxStatistics") -> "BoxStatistics":
        content = self.content or other.content
        if self.content and other.content:
            starts, stops = zip(self.content, other.content, strict=True)
            content = (tuple(map(min, *starts)), tuple(map(max, *stops)))
        return BoxStatistics(channels=tuple(map(ChannelSums.__add__, self.channels, other.channels)), content=content)

    def fix(self, normalisations: Sequence[Normalisation]) -> tuple[Normalisation, ...]:
        """Return each channel's normalisation with its mean and standard deviation fixed."""
        return tuple(map(ChannelSums.fix, self.channels, normalisations))


def estimate_normalisation(files: ImageFiles, normalisations: tuple[Normalisation, ...]) -> tuple[Normalisation, ...]:
    """Return fixed normalisations for the chunks of a volume, estimated from a few of its boxes."""
    if not any(map(is_per_image, normalisations)):
        return normalisations
    box_shape = Blocks(files.shape, count_chunks(files.shape, _BOX_VOXELS)).counts
    grid = Blocks(files.shape, box_shape)
    corner = files.read_corner(Box.of(files.shape))
    box_indices = generator(0, "statistics").choice(len(grid), min(len(grid), 32), replace=False)
    boxes = map(grid.box, np.transpose(np.unravel_index(box_indices, grid.counts)).tolist())
    parts = (BoxStatistics.measure(files.read(box), box, corner, normalisations) for box in boxes)
    fixed = reduce(BoxStatistics.__add__, parts).fix(normalisations)
    return tuple(normalisation.model_copy(update={"masked": False}) for normalisation in fixed)


def _sum_channel(values: Array, corner: Array, normalisation: Normalisation) -> ChannelSums:
    limits = normalisation.clip or (-np.inf, np.inf)
    background = corner.astype(np.float32).clip(*limits).item()
    sums = np.zeros(3)
    for plane in values.reshape(-1, *values.shape[-2:]):  # avoids a float64 copy of the box
        counted = plane.astype(np.float32).clip(*limits).ravel().astype(np.float64)
        if normalisation.masked:
            counted = counted[counted != background]
        sums += (len(counted), counted.sum(), np.square(counted).sum())
    low, high = np.array([values.min(), values.max()], np.float32).clip(*limits).tolist()
    return ChannelSums(count=int(sums[0]), total=sums[1], squares=sums[2], low=low, high=high)
