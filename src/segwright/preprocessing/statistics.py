"""What the `segwright` preprocessing needs to know of a whole volume, gathered from its boxes."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from segwright.config import Config
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.normalisation import Normalisation, is_measured
from segwright.randomness import generator
from segwright.volumes.blocks import Blocks, counts_for
from segwright.volumes.box import Array, Box, Shape, bounding_box

_SAMPLED_BOXES, _SAMPLED_VOXELS = 32, 2**18


class Channel(Config):
    """Of clipped values, and if the channel is masked, without the blank."""

    count: int
    total: float
    squares: float
    low: float
    high: float


class Statistics(Config):
    """Those of two boxes add up to those of both."""

    channels: tuple[Channel, ...]
    content: tuple[Shape, Shape] | None
    """The box round the voxels that differ from the volume's corner."""

    @staticmethod
    def of(values: Array, box: Box, corner: Array, hows: Sequence[Normalisation]) -> "Statistics":
        """`values` are channels first, and `corner` has the volume's first voxel."""
        found = bounding_box((values != corner).any(0))
        content = (found.moved(box.start).start, found.moved(box.start).stop) if found else None
        return Statistics(channels=tuple(map(_measured, values, corner, hows)), content=content)

    def __add__(self, other: "Statistics") -> "Statistics":
        channels = tuple(
            Channel(
                count=a.count + b.count,
                total=a.total + b.total,
                squares=a.squares + b.squares,
                low=min(a.low, b.low),
                high=max(a.high, b.high),
            )
            for a, b in zip(self.channels, other.channels, strict=True)
        )
        content = self.content or other.content
        if self.content and other.content:
            starts, stops = zip(self.content, other.content, strict=True)
            content = tuple(map(min, *starts)), tuple(map(max, *stops))
        return Statistics(channels=channels, content=content)

    def fixed(self, hows: Sequence[Normalisation]) -> tuple[Normalisation, ...]:
        """With nothing left to measure."""
        return tuple(map(_fixed, self.channels, hows))


def sampled(files: ImageFiles, hows: tuple[Normalisation, ...]) -> tuple[Normalisation, ...]:
    """For a chunk in training: as for its whole volume, of which a few boxes are read."""
    if not any(map(is_measured, hows)):
        return hows
    shape = files.shape
    grid = Blocks(shape, Blocks(shape, counts_for(shape, _SAMPLED_VOXELS)).counts)
    corner = files.corner(Box.of(shape))
    numbers = generator(0, "statistics").choice(len(grid), min(len(grid), _SAMPLED_BOXES), replace=False)
    boxes = (grid.box(tuple(map(int, np.unravel_index(number, grid.counts)))) for number in numbers)
    parts = (Statistics.of(files.read(box), box, corner, hows) for box in boxes)
    return tuple(how.model_copy(update={"masked": False}) for how in reduce(Statistics.__add__, parts).fixed(hows))


def _measured(values: Array, corner: Array, how: Normalisation) -> Channel:
    sums, ends = np.zeros(3), []
    blank = np.clip(corner.astype(np.float32), *how.clip or (None, None)).item()
    for plane in values if values.ndim == 3 else [values]:
        kept = plane.astype(np.float32).clip(*how.clip or (None, None)).ravel().astype(np.float64)
        ends += [kept.min(), kept.max()]
        kept = kept[kept != blank] if how.masked else kept
        sums += len(kept), kept.sum(), np.square(kept).sum()
    return Channel(count=int(sums[0]), total=sums[1], squares=sums[2], low=min(ends), high=max(ends))


def _fixed(found: Channel, how: Normalisation) -> Normalisation:
    count = found.count or 1
    mean = found.total / count if found.count else found.low
    shift = found.low if how.unit_range else mean if how.mean is None else how.mean
    spread = math.sqrt(max(found.squares / count - mean**2, 0) + (mean - shift) ** 2)
    scale = found.high - found.low if how.unit_range else how.std or spread
    return how.model_copy(update={"mean": shift, "std": scale or 1.0, "unit_range": False})
