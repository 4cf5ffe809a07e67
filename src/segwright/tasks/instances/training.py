"""Train instance segmentation on maps, from which a decoder makes objects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from segwright.data.labels.objects import IGNORED_ID
from segwright.data.labels.scheme import LabelScheme, Structure
from segwright.engine.terms import Term
from segwright.sampling.batch import Batch, Target
from segwright.sampling.targets import Warp
from segwright.tasks.instances.losses import compute_map_losses
from segwright.tasks.instances.targets import make_map_targets
from segwright.training.base import Training

_PRIORS = {"contour": -2.0, "affinity": 1.0}


class InstancesTraining(Training):
    """Learns the plan's maps. The target `classes` is the foreground or, if that is not learnt, the boundaries."""

    def make_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        targets = make_map_targets(labels, warp, self.plan.maps, self.plan.target_spacing)
        kind, channel = self._monitored_map
        values = targets[kind].values
        foreground = 1 - values[:, channel] if kind == "affinity" else values[:, channel]
        weight = targets[kind].weight.expand_as(values)[:, channel, None]
        return {"classes": Target(torch.stack([1 - foreground, foreground], 1), weight)} | targets

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        return compute_map_losses(outputs[0], batch.targets, self.plan.maps)

    def prior(self, shares: Sequence[float]) -> Tensor:
        priors = _PRIORS | dict.fromkeys(("binary", "polarity"), torch.tensor(shares[-1]).logit(0.01).item())
        return torch.tensor([priors.get(t.kind, 0.0) for t in self.plan.maps.targets for _ in range(t.channels)])

    @property
    def classes(self) -> LabelScheme:
        if self._monitored_map[0] != "affinity":
            return self.data.labels
        return LabelScheme(values=(0, 1), structures=(Structure(name="boundaries", values=(1,)),))

    def class_logits(self, output: Tensor) -> Tensor:
        kind, channel = self._monitored_map
        logits = output[:, self.plan.maps.spans[kind].start + channel]
        return torch.stack([torch.zeros_like(logits), -logits if kind == "affinity" else logits], 1)

    @property
    def outside(self) -> int:
        return IGNORED_ID

    @property
    def _monitored_map(self) -> tuple[str, int]:
        """The kind and the channel of the map that pseudo-Dice follows."""
        maps = self.plan.maps
        if "binary" in maps.spans:
            return "binary", 0
        if "polarity" in maps.spans:
            return "polarity", 2
        offsets = list(maps.offsets.values())
        return "affinity", offsets.index(min(offsets))  # the nearest along x
