"""Counting: a mask and a density, whose sum is the count."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from segwright.engine.loop import Loop
from segwright.engine.optimizers import Optimizer
from segwright.engine.protocols import Phase, Plugin, Report
from segwright.engine.terms import Term, combined
from segwright.losses.dice_ce import dice_and_cross_entropy
from segwright.losses.marks import at_least_float32, count_error, counts, squared_error
from segwright.methods.protocols import Setup
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.batch import Batch, Target
from segwright.sampling.mark_targets import density
from segwright.sampling.patches import Example, PatchStream
from segwright.sampling.targets import ClassTargets, TargetMaker, Warp
from segwright.sampling.transfer import to_device
from segwright.training.patch_task import PatchTask

_AT_TWO_SIGMAS = math.exp(-2)


class Count(PatchTask):
    @property
    def targets(self) -> TargetMaker:
        config, outlines = self.plan.count, ClassTargets(self.labels)
        sigmas = config.sigmas(self.plan.target_spacing)

        def targets(crop: Tensor, warp: Warp, undrawn: Tensor | None) -> dict[str, Target]:
            maps = np.stack([density(placement, warp.patch, sigmas) for placement in warp.placements])
            values = to_device((maps[:, None] * self._gain).astype(np.float32), crop.device)
            if config.dots:
                balls = (values > _AT_TWO_SIGMAS).float()
                classes = Target(torch.cat([1 - balls, balls], 1), warp((crop != self.outside).float()))
            else:
                classes = outlines(crop, warp)["classes"]
            return {"classes": classes, "density": Target(values, classes.weight)}

        return targets

    def criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        mask = dice_and_cross_entropy(outputs[0][:, :2], batch.targets["classes"], self.plan.loss, regions=False)
        terms = {
            "segmentation": combined(list(mask.values())),
            "density": squared_error(at_least_float32(outputs[0][:, 2:]), batch.targets["density"]),
            "count": count_error(self._counts(outputs[0], batch)),
        }
        return {goal.name: replace(terms[goal.name], weight=goal.weight) for goal in self.plan.count.objectives}

    def prior(self, shares: Sequence[float]) -> Tensor:
        return torch.tensor(shares).clamp_min(0.01).log()

    def class_logits(self, output: Tensor) -> Tensor:
        return output[:, :2]

    def phases(self, setup: Setup, examples: Sequence[Example]) -> list[Phase]:
        """Terms that methods add go with the first objective that takes part from the start."""
        (whole,), goals = super().phases(setup, examples), self.plan.count.objectives
        if self.plan.count.optimizers == "one":
            return [whole]
        names, first = {goal.name for goal in goals}, next(goal for goal in goals if not goal.start)

        def objective(own: str, others: Collection[str] | None, _: nn.Module, batch: Batch) -> dict[str, Term]:
            terms = setup.terms(batch)
            return {own: terms[own]} if others is None else {n: t for n, t in terms.items() if n not in others}

        return [
            replace(
                whole,
                name=goal.name,
                objective=partial(objective, goal.name, names - {goal.name} if goal is first else None),
                optimizer=Optimizer(goal.optimizer or self.plan.optimizer),
                schedule=goal.schedule or self.plan.schedule,
                start=goal.start,
            )
            for goal in goals
        ]

    def measuring(self, setup: Setup, examples: Sequence[Example], held_out: Sequence[Example]) -> list[Plugin]:
        stream = self._stream(held_out, Augmentation(), "validation")
        logged = _Counts(stream, lambda batch: self._counts(setup.outputs(batch)[0], batch))
        return [*super().measuring(setup, examples, held_out), logged]

    @property
    def _gain(self) -> float:
        return self.plan.count.gain(self.plan.target_spacing)

    def _counts(self, output: Tensor, batch: Batch) -> Tensor:
        return counts(at_least_float32(output[:, 2:]), batch.targets["density"]) / self._gain


class _Counts(Plugin):
    """At each validation, logs the predicted and the true count of each patch in the first batch, and their sums."""

    name = "counts"

    def __init__(self, stream: PatchStream, counted: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self._stream, self._counted = stream, counted

    def after_step(self, loop: Loop, report: Report) -> None:
        def in_own_slots(_: nn.Module, batch: Batch) -> dict[str, Term]:
            table = torch.zeros(2, self._stream.samples, device=loop.device)
            table[:, loop.ranks.rank :: loop.ranks.world] = self._counted(batch)
            return {"counts": Term(table, lambda sums: sums.nan_to_num())}

        if "validation" in report.measured:
            found = dict(
                zip(("predicted", "true"), loop.measure(self._stream, in_own_slots, 1)["counts"].tolist(), strict=True)
            )
            report.measured["counts"] = found
            report.measured["validation"]["counts"] = {side: sum(each) for side, each in found.items()}
