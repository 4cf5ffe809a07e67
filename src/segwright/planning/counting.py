"""The settings of the task count."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from segwright.config import Config
from segwright.engine.optimizers import OptimizerConfig
from segwright.engine.schedules import Schedule

_LEAST_SIGMA = 0.3


class Goal(Config):
    """One of the three objectives. All but its weight are for `optimizers: separate`."""

    name: Literal["segmentation", "density", "count"]
    weight: NonNegativeFloat = 1.0
    optimizer: OptimizerConfig | None = None
    schedule: Schedule | None = None
    """Without these two, it takes the plan's."""
    start: float = Field(default=0.0, ge=0, lt=1)
    """As a share of the run."""


class Counting(Config):
    sigma: float = Field(default=1.0, ge=_LEAST_SIGMA, le=16)
    """Of each object's Gaussian, in the network's finest voxels."""
    dots: bool = True
    """Whether the mask to learn is a ball round each point, and not the label's own."""
    attention: bool = False
    optimizers: Literal["one", "separate"] = "one"
    objectives: tuple[Goal, ...] = (Goal(name="segmentation"), Goal(name="density"), Goal(name="count", weight=0.002))

    def sigmas(self, spacing: Sequence[float]) -> list[float]:
        """On each axis, in its own voxels."""
        return [max(self.sigma * min(spacing) / size, _LEAST_SIGMA) for size in spacing]

    def gain(self, spacing: Sequence[float]) -> float:
        """The network learns the density times this, so that each object's peak is near 1."""
        return math.prod(math.sqrt(2 * math.pi) * sigma for sigma in self.sigmas(spacing))

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        names = [goal.name for goal in self.objectives]
        if len(set(names)) < len(names) or "density" not in names or all(goal.start for goal in self.objectives):
            raise ValueError("the objectives must differ and hold density, and one must start at 0")
        if self.optimizers == "one" and any(goal.optimizer or goal.schedule or goal.start for goal in self.objectives):
            raise ValueError("an objective's own optimizer, schedule and start need count.optimizers=separate")
        return self
