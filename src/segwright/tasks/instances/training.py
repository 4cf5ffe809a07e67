"""Instance segmentation: the network learns maps, from which a decoder makes objects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from segwright.data.labels import LabelScheme, Structure
from segwright.data.objects import NOT_COUNTED
from segwright.engine.terms import Term
from segwright.losses.maps import map_terms
from segwright.sampling.batch import Batch, Target
from segwright.sampling.map_targets import MapTargets
from segwright.sampling.targets import TargetMaker, Warp
from segwright.training.patch_task import PatchTask

_PRIORS = {"contour": -2.0, "affinity": 1.0}


class Instances(PatchTask):
    """Its `classes` are the foreground, or where that is not learnt, the boundaries that the affinities show."""

    @property
    def labels(self) -> LabelScheme:
        if self._followed[0] != "affinity":
            return self.data.labels
        return LabelScheme(values=(0, 1), structures=(Structure(name="boundaries", values=(1,)),))

    @property
    def outside(self) -> int:
        return NOT_COUNTED

    @property
    def targets(self) -> TargetMaker:
        maps, (kind, channel) = MapTargets(self.plan.maps, self.plan.target_spacing), self._followed

        def with_classes(crop: Tensor, warp: Warp, undrawn: Tensor | None) -> dict[str, Target]:
            targets = maps(crop, warp)
            values, weight = targets[kind].values, targets[kind].weight
            ours = 1 - values[:, channel] if kind == "affinity" else values[:, channel]
            return {
                "classes": Target(torch.stack([1 - ours, ours], 1), weight.expand_as(values)[:, channel, None])
            } | targets

        return with_classes

    def criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        return map_terms(outputs[0], batch.targets, self.plan.maps)

    def prior(self, shares: Sequence[float]) -> Tensor:
        priors = _PRIORS | dict.fromkeys(("binary", "polarity"), torch.tensor(shares[-1]).logit(0.01).item())
        return torch.tensor([priors.get(t.kind, 0.0) for t in self.plan.maps.targets for _ in range(t.channels)])

    def class_logits(self, output: Tensor) -> Tensor:
        kind, channel = self._followed
        logits = output[:, self.plan.maps.spans[kind].start + channel]
        return torch.stack([torch.zeros_like(logits), -logits if kind == "affinity" else logits], 1)

    @property
    def _followed(self) -> tuple[str, int]:
        """A target, and one of its channels."""
        maps = self.plan.maps
        if "binary" in maps.spans:
            return "binary", 0
        if "polarity" in maps.spans:
            return "polarity", 2
        offsets = list(maps.offsets.values())
        return "affinity", offsets.index(min(offsets))  # the nearest along x
