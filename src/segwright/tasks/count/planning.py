"""The planning rules of counting."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from segwright.choices import Choices
from segwright.networks.architecture import Head
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.task import TaskPlanning
from segwright.tasks.count.network import TwoDecoders
from segwright.tasks.count.settings import CountSettings
from segwright.volumes.box import Array

_SIGMAS_ACROSS = 4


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
            sigma=round(float(np.clip(across / _SIGMAS_ACROSS, 1, 4)), 1),
            dots=not any(case.details.is_outlined for case in fingerprint.cases),
        )
        if choices.given.get("count.optimizers") == "separate":
            adam = {"name": "adam", "lr": 1e-5, "weight_decay": 0}
            objectives = [
                {"name": "segmentation"},
                {"name": "density"},
                {"name": "count", "optimizer": adam, "schedule": {"name": "poly"}},
            ]
            choices.choose("count.objectives", objectives, "Each has its own moments. The count's is a gentle Adam.")

    def passes_per_step(self, plan: Plan) -> int:
        return 3 if plan.count.optimizers == "separate" else 1

    def kept_settings(self, plan: Plan) -> dict[str, Any]:
        return {"count.attention": plan.count.attention}
