"""The settings and planning rules of counting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from segwright.choices import Choices
from segwright.config import Config
from segwright.engine.optimizers import OptimizerConfig
from segwright.engine.schedules import Schedule
from segwright.networks.architecture import Head
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.task import TaskPlanning
from segwright.tasks.count.network import TwoDecoders
from segwright.volumes.box import Array

_MIN_SIGMA = 0.3


class Objective(Config):
    """One of the three losses of counting. Its optimizer, schedule and start need `optimizers: separate`."""

    name: Literal["segmentation", "density", "count"]
    weight: NonNegativeFloat = 1.0
    optimizer: OptimizerConfig | None = None
    schedule: Schedule | None = None
    """The plan's optimizer and schedule apply where these are unset."""
    start: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of the run after which this loss applies."""


class Counting(Config):
    """The section `count` of a plan."""

    sigma: float = Field(default=1.0, ge=_MIN_SIGMA, le=16)
    """The spread of each object's Gaussian, in the network's finest voxels."""
    dots: bool = True
    """Whether the mask to learn is a ball around each point, instead of the label's mask."""
    attention: bool = False
    optimizers: Literal["one", "separate"] = "one"
    objectives: tuple[Objective, ...] = (
        Objective(name="segmentation"),
        Objective(name="density"),
        Objective(name="count", weight=0.002),
    )

    def sigmas(self, spacing: Sequence[float]) -> list[float]:
        """Return the Gaussian's spread along each axis, in that axis's voxels."""
        return [max(self.sigma * min(spacing) / size, _MIN_SIGMA) for size in spacing]

    def gain(self, spacing: Sequence[float]) -> float:
        """Return the factor by which the network's target exceeds the density, so that each peak is near 1."""
        return math.prod(math.sqrt(2 * math.pi) * sigma for sigma in self.sigmas(spacing))

    @model_validator(mode="after")
    def _check_objectives(self) -> Self:
        names = [objective.name for objective in self.objectives]
        all_start_late = all(objective.start for objective in self.objectives)
        if len(set(names)) < len(names) or "density" not in names or all_start_late:
            raise ValueError("the objectives must differ and hold density, and one must start at 0")
        if self.optimizers == "one" and any(each.optimizer or each.schedule or each.start for each in self.objectives):
            raise ValueError("an objective's own optimizer, schedule and start need count.optimizers=separate")
        return self


class CountSettings(Config):
    """The settings that only counting has."""

    count: Counting = Field(default_factory=Counting)


class CountPlanning(TaskPlanning):
    """Plans a network with two decoders: one for a mask's two logits, and one for a density."""

    settings = CountSettings
    ensemble_settings = ("count",)
    shared_settings: ClassVar = {"chunks"}

    def head(self, plan: Plan, data: DataProfile) -> Head:
        return Head(outputs=3, decoders=2, build=partial(TwoDecoders, attention=plan.count.attention))

    def choose_settings(self, choices: Choices, fingerprint: Fingerprint, spacing: Array) -> None:
        across = float(fingerprint.thickness[-1].min() / spacing.min())
        choices.choose_section(
            "count",
            f"The objects are about {across:.0f} of the network's voxels across. Each is a Gaussian that sums to 1.",
            sigma=round(float(np.clip(across / 4, 1, 4)), 1),
            dots=not any(case.details.is_outlined for case in fingerprint.cases),
        )
        if choices.given.get("count.optimizers") == "separate":
            adam = {"name": "adam", "lr": 1e-5, "weight_decay": 0}
            objectives = [
                {"name": "segmentation"},
                {"name": "density"},
                {"name": "count", "optimizer": adam, "schedule": {"name": "poly"}},
            ]
            choices.choose("count.objectives", objectives, "One optimizer each. The count's is Adam at a low rate.")

    def passes_per_step(self, plan: Plan) -> int:
        return 3 if plan.count.optimizers == "separate" else 1

    def kept_settings(self, plan: Plan) -> dict[str, Any]:
        return {"count.attention": plan.count.attention}
