"""The learning rate as a function of progress, which runs from 0 to 1 by the clock or by the steps."""

import math
from typing import Literal

from pydantic import Field

from segwright.config import Config, UnitInterval


class Schedule(Config):
    """A learning rate schedule with a linear warm-up. Lengths and positions are fractions of the run."""

    name: Literal["trapezoid", "poly", "cosine", "late-cosine", "multistep", "constant"] = "trapezoid"
    warmup: UnitInterval = 0.04
    warmup_from: UnitInterval = 0.1
    decay: float = Field(default=0.7, gt=0, le=1)
    """For `trapezoid`: the last part of the run, over which the rate falls in a straight line to 0."""
    milestones: tuple[UnitInterval, ...] = (0.75, 0.875)
    """For `multistep`: where the rate is cut to a tenth."""

    def factor(self, progress: float) -> float:
        """Return the factor on the optimizer's base rate."""
        progress = min(progress, 1)
        warm = self.warmup_from + (1 - self.warmup_from) * progress / self.warmup if progress < self.warmup else 1
        match self.name:
            case "trapezoid":
                return warm * min((1 - progress) / self.decay, 1)
            case "constant":
                return warm
            case "poly":
                return warm * (1 - progress) ** 0.9
            case "cosine":
                return warm * (1 + math.cos(math.pi * progress)) / 2
            case "late-cosine":  # it falls only after the warm-up
                return warm * (1 + math.cos(math.pi * max(progress - self.warmup, 0) / max(1 - self.warmup, 1e-9))) / 2
            case "multistep":
                return warm * 0.1 ** sum(milestone <= progress for milestone in self.milestones)
