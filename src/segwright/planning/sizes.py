"""The model sizes that the planner tries. It takes the largest for which the budget buys enough steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """One size of patch, batch and network. The dictionaries go by the number of axes."""

    least_steps: int
    """With fewer steps than this, a smaller size ends better."""
    side: dict[int, int]
    """The side of the cube or square whose volume a patch may have, in voxels."""
    batch: dict[int, int]
    capacity: int
    """How large a network to ask the architecture for, from 0 to 5."""
    max_coarsening: float
    """How much coarser than the data the network's grid may be."""
    max_batch_growth: int = 1
    """How many times larger the batch may be, where the images are smaller than the patch could be."""


# Small patches come four at a time: with two, batch norm and Dice see too little, and Dice fell by over 0.1.
SIZES = (
    Size(0, {2: 64, 3: 20}, {2: 4, 3: 4}, 0, 4),
    Size(250, {2: 96, 3: 26}, {2: 4, 3: 4}, 1, 4),
    Size(300, {2: 128, 3: 46}, {2: 4, 3: 2}, 1, 4),
    Size(3000, {2: 192, 3: 64}, {2: 6, 3: 2}, 2, 3),
    Size(6000, {2: 256, 3: 80}, {2: 8, 3: 2}, 3, 2),
    Size(15000, {2: 384, 3: 112}, {2: 12, 3: 2}, 4, 1.5, 4),
    Size(40000, {2: 512, 3: 128}, {2: 12, 3: 2}, 5, 1, 4),
    Size(100000, {2: 640, 3: 176}, {2: 16, 3: 2}, 5, 1, 4),
)
