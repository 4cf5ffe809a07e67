"""The ladder of model sizes. The planner takes the highest rung for which the budget buys enough steps."""

from dataclasses import dataclass
from typing import Literal

RESIDUAL_BLOCKS = (1, 3, 4, 6)
"""In the first stages of nnU-Net's residual encoders, and of ours. Deeper stages have 6."""


@dataclass(frozen=True)
class Size:
    least_steps: int
    """With fewer steps than this, a lower rung ends better."""
    side: dict[int, int]
    """By number of axes: the side of the cube or square whose volume a patch may have."""
    batch: dict[int, int]
    width: int
    max_width: int
    body: Literal["lean", "plain", "residual"]
    """`lean` has added skips and one convolution each way at full resolution, where the cost lies."""
    max_coarsening: float
    """How much coarser than the data the network's grid may be."""


# Small patches come four at a time: with two, batch norm and Dice see too little, and Dice fell by over 0.1.
LADDER = (
    Size(0, {2: 64, 3: 20}, {2: 4, 3: 4}, 16, 64, "lean", 4),
    Size(250, {2: 96, 3: 26}, {2: 4, 3: 4}, 16, 128, "lean", 4),
    Size(300, {2: 128, 3: 46}, {2: 4, 3: 2}, 16, 128, "lean", 4),
    Size(3000, {2: 192, 3: 64}, {2: 6, 3: 2}, 16, 192, "lean", 3),
    Size(6000, {2: 256, 3: 80}, {2: 8, 3: 2}, 32, 256, "lean", 2),
    Size(15000, {2: 384, 3: 112}, {2: 12, 3: 2}, 32, 320, "plain", 1.5),
    Size(40000, {2: 512, 3: 128}, {2: 12, 3: 2}, 32, 320, "residual", 1),
    Size(100000, {2: 640, 3: 176}, {2: 16, 3: 2}, 32, 320, "residual", 1),
)
