"""Classification: each whole image is one patch, with one label."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from segwright.engine.terms import Term
from segwright.losses.marks import at_least_float32, class_cross_entropy
from segwright.methods.own_parts import as_terms
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.batch import Batch, Target
from segwright.sampling.patches import DerivedExamples, Example, PatchStream
from segwright.sampling.targets import TargetMaker, Warp
from segwright.sampling.transfer import to_device
from segwright.training.patch_task import PatchTask
from segwright.volumes.box import Array


class Classify(PatchTask):
    """Its `classes` have one voxel, so pseudo-Dice is the mean F1."""

    @property
    def targets(self) -> TargetMaker:
        rows = np.eye(self.labels.outputs, dtype=np.float32)[self.labels.structure_outputs()]

        def targets(crop: Tensor, warp: Warp, undrawn: Tensor | None) -> dict[str, Target]:
            values = self.class_logits(
                to_device(rows[[_class_of(each.marks) for each in warp.placements]], crop.device)
            )
            return {"classes": Target(values, torch.ones_like(values[:, :1]))}

        return targets

    def criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        logits, target = at_least_float32(self.class_logits(outputs[0])), batch.targets["classes"]
        if self.own.loss:
            return as_terms(self.own.loss, "custom", logits.flatten(1), target.mapped(lambda values: values.flatten(1)))
        return {"cross_entropy": class_cross_entropy(logits, target)}

    def prior(self, shares: Sequence[float]) -> Tensor:
        return torch.zeros(len(shares))

    def class_logits(self, output: Tensor) -> Tensor:
        return output.reshape(len(output), -1, *[1] * self.data.dims)

    def _training(self, examples: Sequence[Example], purpose: str) -> PatchStream:
        return super()._training(DerivedExamples(examples, partial(balanced, power=self.plan.class_balance)), purpose)

    def _stream(self, examples: Sequence[Example], augmentation: Augmentation, purpose: str) -> PatchStream:
        return super()._stream(DerivedExamples(examples, _without_spots), augmentation, purpose)


def _without_spots(examples: Sequence[Example]) -> list[Example]:
    return [replace(example, spots=()) for example in examples]


def balanced(examples: Sequence[Example], power: float) -> list[Example]:
    """With the rarer classes' repeated. At a power of 1, each class has as many as the commonest."""
    by_class = defaultdict(list)
    for example in examples:
        by_class[_class_of(example.marks)].append(example)
    most = max(map(len, by_class.values()))
    return [e for own in by_class.values() for e in islice(cycle(own), round(len(own) ** (1 - power) * most**power))]


def _class_of(marks: Array | None) -> int:
    assert marks is not None
    return int(marks[0, 0])
