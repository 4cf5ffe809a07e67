"""Train counting on a mask and a density map, whose sum is the count."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from segwright.data.labels.scheme import LabelScheme
from segwright.engine.loop import Loop, Plugin
from segwright.engine.optimizers import Optimizer
from segwright.engine.protocols import Phase, Report
from segwright.engine.terms import Term, combine_terms
from segwright.losses.basic import promote_to_float32, squared_error
from segwright.losses.dice_ce import LossConfig, dice_and_cross_entropy
from segwright.methods.base import Setup
from segwright.sampling.batch import Batch, Stream, Target, to_device
from segwright.sampling.patches import PatchStream
from segwright.sampling.targets import ClassTargets, Placement, Warp
from segwright.training.base import Training
from segwright.volumes.box import Array, Shape

_DENSITY_AT_TWO_SIGMAS = math.exp(-2)
_RADIUS_IN_SIGMAS = 3


class CountTraining(Training):
    """Learns three outputs: the logits of background and foreground, and a density."""

    has_fixed_loss = True

    def make_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        sigmas = self.plan.count.sigmas(self.plan.target_spacing)
        gain = self.plan.count.gain(self.plan.target_spacing)
        maps = np.stack([draw_density(placement, warp.patch, sigmas) for placement in warp.placements])
        density = to_device((maps[:, None] * gain).astype(np.float32), labels.device)
        if self.plan.count.dots:
            balls = (density > _DENSITY_AT_TWO_SIGMAS).float()
            classes = Target(torch.cat([1 - balls, balls], 1), self.valid_voxels(labels, warp))
        else:
            classes = ClassTargets(self.classes)(labels, warp)["classes"]
        return {"classes": classes, "density": Target(density, classes.weight)}

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        mask = dice_and_cross_entropy(outputs[0][:, :2], batch.targets["classes"], LossConfig(), regions=False)
        terms = {
            "segmentation": combine_terms(list(mask.values())),
            "density": squared_error(outputs[0][:, 2:], batch.targets["density"]),
            "count": count_error(self._count(outputs[0], batch)),
        }
        return {goal.name: replace(terms[goal.name], weight=goal.weight) for goal in self.plan.count.objectives}

    def prior(self, shares: Sequence[float]) -> Tensor:
        return torch.tensor(shares).clamp_min(0.01).log()

    @property
    def classes(self) -> LabelScheme:
        return self.data.labels

    def class_logits(self, output: Tensor) -> Tensor:
        return output[:, :2]

    def make_phases(self, setup: Setup, stream: Stream) -> list[Phase]:
        """Return a single phase, or one phase for each objective if they have separate optimizers."""
        (joint,) = super().make_phases(setup, stream)
        if self.plan.count.optimizers == "one":
            return [joint]
        goals = self.plan.count.objectives
        names = {goal.name for goal in goals}
        first = next(goal.name for goal in goals if not goal.start)  # this phase also gets the terms that methods add

        def objective(name: str, _: nn.Module, batch: Batch) -> dict[str, Term]:
            terms = setup.terms(batch)
            return {key: term for key, term in terms.items() if key == name or (name == first and key not in names)}

        return [
            replace(
                joint,
                name=goal.name,
                objective=partial(objective, goal.name),
                optimizer=Optimizer(goal.optimizer or self.plan.optimizer),
                schedule=goal.schedule or self.plan.schedule,
                start=goal.start,
            )
            for goal in goals
        ]

    def make_plugins(self, setup: Setup, validation: PatchStream) -> list[Plugin]:
        return [_CountLogger(validation, lambda batch: self._count(setup.outputs(batch)[0], batch))]

    def _count(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the predicted and the true count of each patch, shaped (2, samples)."""
        target = batch.targets["density"]
        gain = self.plan.count.gain(self.plan.target_spacing)
        densities = (promote_to_float32(output[:, 2:]), target.values)
        return torch.stack([(density * (target.weight > 0.5)).flatten(1).sum(1) for density in densities]) / gain


def count_error(counts: Tensor) -> Term:
    """Return the summed squared difference of predicted and true counts, which are shaped (2, samples)."""
    return Term(((counts[0] - counts[1]) ** 2).sum()[None], lambda sums: sums[0])


class _CountLogger(Plugin):
    """At each validation, logs the predicted and the true count of each patch in the first batch, and their sums."""

    name = "counts"

    def __init__(self, stream: PatchStream, count: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self._stream = stream
        self._count = count

    def after_step(self, loop: Loop, report: Report) -> None:
        def gather_counts(_: nn.Module, batch: Batch) -> dict[str, Term]:
            table = torch.zeros(2, self._stream.samples, device=loop.device)
            table[:, loop.ranks.rank :: loop.ranks.world] = self._count(batch)
            return {"counts": Term(table, lambda sums: sums.nan_to_num())}

        if "validation" in report.measured:
            predicted, true = loop.measure(self._stream, gather_counts, 1)["counts"].tolist()
            report.measured["counts"] = {"predicted": predicted, "true": true}
            report.measured["validation"]["counts"] = {"predicted": sum(predicted), "true": sum(true)}


def gaussian_kernel(sigmas: Sequence[float], radius: int | None = None) -> tuple[Array, Array]:
    """Return a Gaussian's offsets, shaped (voxels, axes), and its weights there, which sum to 1."""
    radii = np.array([math.ceil(_RADIUS_IN_SIGMAS * sigma) if radius is None else radius for sigma in sigmas])
    offsets = np.argwhere(np.ones(2 * radii + 1)) - radii
    weights = np.exp(-((offsets / sigmas) ** 2).sum(1) / 2)
    return offsets, weights / weights.sum()


def draw_density(placement: Placement, patch: Shape, sigmas: Sequence[float]) -> Array:
    """Return the patch's density map. Each object sums to 1 within its image, and a patch may contain part of it."""
    offsets, weights = gaussian_kernel(sigmas)
    points = np.floor(placement.transform_boxes(patch)[1] + 0.5).astype(int)  # warping a finished map would blur it
    reaches_patch = ((points >= offsets[0]) & (points < patch + offsets[-1])).all(1)
    voxels = points[reaches_patch, None] + offsets
    weights = weights * placement.is_in_image(voxels, patch)
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-12)
    inside = ((voxels >= 0) & (voxels < patch)).all(2)
    flat = np.ravel_multi_index(tuple(voxels[inside].T), patch)
    return np.bincount(flat, weights[inside], math.prod(patch)).reshape(patch)
