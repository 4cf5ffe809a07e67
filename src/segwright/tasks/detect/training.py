"""Train detection without anchors, on a map of each class's centres and on each voxel's box size and offset."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from segwright.data.labels.scheme import LabelScheme
from segwright.engine.terms import Term
from segwright.losses.basic import promote_to_float32
from segwright.sampling.batch import Batch, Target, to_device
from segwright.sampling.targets import Warp
from segwright.tasks.detect.targets import draw_box_maps
from segwright.training.base import Training

_CENTRE_PRIOR = -4.0
_SIZE_PRIOR = math.log(16)
_PSEUDO_DICE_SHIFT = 1.4  # the focal loss keeps scores low, so pseudo-Dice takes those above 0.2


class DetectTraining(Training):
    """Learns CenterNet's maps. The target `classes` holds the heat maps of the centres."""

    def make_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        samples = [draw_box_maps(placement, warp.patch, self._class_count) for placement in warp.placements]
        heat, geometry, weight = (to_device(np.stack(maps), labels.device) for maps in zip(*samples, strict=True))
        valid = self.valid_voxels(labels, warp)
        return {"classes": Target(heat, valid), "boxes": Target(geometry, weight * valid)}

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        heat, geometry = promote_to_float32(outputs[0]).tensor_split([self._class_count], 1)
        boxes = batch.targets["boxes"]
        return {
            "centres": _focal_loss(heat, batch.targets["classes"]),
            "boxes": _mean_per_object((geometry - boxes.values).abs() * boxes.weight, boxes.weight),
        }

    def prior(self, shares: Sequence[float]) -> Tensor:
        return torch.tensor([_CENTRE_PRIOR] * self._class_count + [_SIZE_PRIOR] * self.data.dims + [0] * self.data.dims)

    @property
    def classes(self) -> LabelScheme:
        values = tuple(structure.values[0] for structure in self.data.labels.structures)
        return LabelScheme(values=(0, *values), structures=self.data.labels.structures, paint=values)

    def class_logits(self, output: Tensor) -> Tensor:
        return output[:, : self._class_count] + _PSEUDO_DICE_SHIFT

    @property
    def _class_count(self) -> int:
        return len(self.data.labels.structures)


def _focal_loss(logits: Tensor, heat: Target) -> Term:
    """Return CenterNet's focal loss, in which a false alarm costs less the nearer it lies to a centre."""
    scores = logits.sigmoid()
    is_centre = heat.values == 1
    hits = (1 - scores) ** 2 * logsigmoid(logits)
    alarms = (1 - heat.values) ** 4 * scores**2 * logsigmoid(-logits)
    return _mean_per_object(-torch.where(is_centre, hits, alarms) * heat.weight, is_centre * heat.weight)


def _mean_per_object(errors: Tensor, objects: Tensor) -> Term:
    return Term(torch.stack([errors.sum(), objects.sum()]), lambda sums: sums[0] / sums[1].clamp_min(1))
