"""Train anchor-free detection, on a map of each class's centres and on each voxel's box size and offset."""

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
from segwright.sampling.targets import Placement, Warp
from segwright.training.base import Training
from segwright.volumes.box import Array, Shape

_CENTRE_PRIOR = -4.0
_SIZE_PRIOR = math.log(16)
_PSEUDO_DICE_SHIFT = 1.4  # the focal loss keeps scores low, so pseudo-Dice thresholds them at 0.2
OFFSET_GAIN = 4.0
"""The factor that scales each voxel's offset to its box's centre. The offset is in units of the box's size."""

_RADIUS_IN_SIGMAS = 3
_SIGMA_PER_SIZE = 0.1
_MIN_SIGMA_VOXELS = 0.7
_MIN_HEAT = 0.1  # a voxel learns its box's size and offset only above this heat


class DetectTraining(Training):
    """Learns CenterNet's maps. The target `classes` contains the heat maps of the centres."""

    has_fixed_loss = True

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
    """Return CenterNet's focal loss, in which a false positive costs less the nearer it lies to a centre."""
    scores = logits.sigmoid()
    is_centre = heat.values == 1
    positives = (1 - scores) ** 2 * logsigmoid(logits)
    negatives = (1 - heat.values) ** 4 * scores**2 * logsigmoid(-logits)
    return _mean_per_object(-torch.where(is_centre, positives, negatives) * heat.weight, is_centre * heat.weight)


def _mean_per_object(errors: Tensor, objects: Tensor) -> Term:
    return Term(torch.stack([errors.sum(), objects.sum()]), lambda sums: sums[0] / sums[1].clamp_min(1))


def draw_box_maps(placement: Placement, patch: Shape, classes: int) -> tuple[Array, Array, Array]:
    """Return each class's heat map, the boxes' log sizes and offsets, and the box weights, all channels first.

    The heat is 1 at a centre. Each box's weights sum to 1, so that small boxes count as much as large boxes.
    """
    heat = np.zeros((classes, *patch), np.float32)
    geometry = np.zeros((2 * len(patch), *patch), np.float32)
    weight = np.zeros((1, *patch), np.float32)
    hottest = np.full(patch, _MIN_HEAT, np.float32)
    indices, centres, sizes = placement.transform_boxes(patch)  # warping finished maps would blur them
    peaks = np.floor(centres + 0.5).astype(int)
    sigmas = np.maximum(_SIGMA_PER_SIZE * sizes, _MIN_SIGMA_VOXELS)
    radii = np.ceil(_RADIUS_IN_SIGMAS * sigmas).astype(int)
    lows = np.maximum(peaks - radii, 0)
    highs = np.minimum(peaks + radii + 1, patch)
    for n in np.flatnonzero((lows < highs).all(1)):
        window = tuple(map(slice, lows[n], highs[n]))
        voxels = np.moveaxis(np.mgrid[window], 0, -1)
        gaussian = np.exp(-(((voxels - peaks[n]) / sigmas[n]) ** 2).sum(-1) / 2)
        np.maximum(heat[indices[n]][window], gaussian, out=heat[indices[n]][window])
        is_hottest = gaussian > hottest[window]
        offsets = OFFSET_GAIN * (centres[n] - voxels[is_hottest]) / sizes[n]
        geometry[:, *window][:, is_hottest] = np.hstack([np.broadcast_to(np.log(sizes[n]), offsets.shape), offsets]).T
        hottest[window][is_hottest] = gaussian[is_hottest]
        weight[0][window][is_hottest] = gaussian[is_hottest] / np.prod(math.sqrt(2 * math.pi) * sigmas[n])
    return heat, geometry, weight
