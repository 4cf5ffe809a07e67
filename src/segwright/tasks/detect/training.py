"""Detection without anchors: a map of each class's centres, and at each voxel its box's size and offset."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels import LabelScheme
from segwright.engine.terms import Term
from segwright.losses.marks import at_least_float32, box_error, centre_focal
from segwright.sampling.batch import Batch, Target
from segwright.sampling.mark_targets import box_maps
from segwright.sampling.targets import TargetMaker, Warp
from segwright.sampling.transfer import to_device
from segwright.training.patch_task import PatchTask

_CENTRE_PRIOR, _SIZE_PRIOR = -4.0, math.log(16)
_LENIENCE = 1.4  # the focal loss keeps scores low, so pseudo-Dice takes those above 0.2


class Detect(PatchTask):
    """Its `classes` are the maps of centres."""

    @property
    def labels(self) -> LabelScheme:
        paint = tuple(structure.values[0] for structure in self.data.labels.structures)
        return LabelScheme(values=(0, *paint), structures=self.data.labels.structures, paint=paint)

    @property
    def targets(self) -> TargetMaker:
        def targets(crop: Tensor, warp: Warp, undrawn: Tensor | None) -> dict[str, Target]:
            each = (box_maps(placement, warp.patch, self._classes) for placement in warp.placements)
            heat, shape, weight = (to_device(np.stack(maps), crop.device) for maps in zip(*each, strict=True))
            inside = warp((crop != self.outside).float())
            return {"classes": Target(heat, inside), "boxes": Target(shape, weight * inside)}

        return targets

    def criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        heat, shape = at_least_float32(outputs[0]).tensor_split([self._classes], 1)
        return {
            "centres": centre_focal(heat, batch.targets["classes"]),
            "boxes": box_error(shape, batch.targets["boxes"]),
        }

    def prior(self, shares: Sequence[float]) -> Tensor:
        return torch.tensor([_CENTRE_PRIOR] * self._classes + [_SIZE_PRIOR] * self.data.dims + [0] * self.data.dims)

    def class_logits(self, output: Tensor) -> Tensor:
        return output[:, : self._classes] + _LENIENCE

    @property
    def _classes(self) -> int:
        return len(self.data.labels.structures)
