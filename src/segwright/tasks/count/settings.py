"""The settings of the task count."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from segwright.config import Config
from segwright.engine.optimizers import OptimizerConfig
from segwright.engine.schedules import Schedule

_LEAST_SIGMA = 0.3


class Objective(Config):
    """One of the three losses of counting. Its optimizer, schedule and start need `optimizers: separate`."""

    name: Literal["segmentation", "density", "count"]
    weight: NonNegativeFloat = 1.0
    optimizer: OptimizerConfig | None = None
    schedule: Schedule | None = None
    """The plan's optimizer and schedule apply where these are unset."""
    start: float = Field(default=0.0, ge=0, lt=1)
    """As a share of the run."""


class Counting(Config):
    """The section `count` of a plan."""

    sigma: float = Field(default=1.0, ge=_LEAST_SIGMA, le=16)
    """The spread of each object's Gaussian, in the network's finest voxels."""
    dots: bool = True
    """Whether the mask to learn is a ball round each point, and not the label's own."""
    attention: bool = False
    optimizers: Literal["one", "separate"] = "one"
    objectives: tuple[Objective, ...] = (
        Objective(name="segmentation"),
        Objective(name="density"),
        Objective(name="count", weight=0.002),
    )

    def sigmas(self, spacing: Sequence[float]) -> list[float]:
        """Return the Gaussian's spread along each axis, in that axis's voxels."""
        return [max(self.sigma * min(spacing) / size, _LEAST_SIGMA) for size in spacing]

    def gain(self, spacing: Sequence[float]) -> float:
        """Return the factor by which the network's target exceeds the density, so that each peak is near 1."""
        return math.prod(math.sqrt(2 * math.pi) * sigma for sigma in self.sigmas(spacing))

    @model_validator(mode="after")
    def _check_objectives(self) -> Self:
        names = [objective.name for objective in self.objectives]
        if (
            len(set(names)) < len(names)
            or "density" not in names
            or all(objective.start for objective in self.objectives)
        ):
            raise ValueError("the objectives must differ and hold density, and one must start at 0")
        if self.optimizers == "one" and any(
            objective.optimizer or objective.schedule or objective.start for objective in self.objectives
        ):
            raise ValueError("an objective's own optimizer, schedule and start need count.optimizers=separate")
        return self


class CountSettings(Config):
    """The settings that only counting has."""

    count: Counting = Field(default_factory=Counting)
