"""Train classification, where each whole image is one patch with one label."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.engine.terms import Term
from segwright.losses.basic import cross_entropy, promote_to_float32
from segwright.methods.user_parts import compute_custom_terms
from segwright.sampling.batch import Batch, Target, to_device
from segwright.sampling.patches import Example, PatchStream
from segwright.sampling.targets import Warp
from segwright.training.base import Training


class ClassifyTraining(Training):
    """Learns one class for each image. The target `classes` has one voxel, so pseudo-Dice is the mean F1."""

    has_fixed_loss = True

    def make_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        one_hot = np.eye(self.classes.outputs, dtype=np.float32)[self.classes.structure_outputs()]
        indices = [int(placement.annotations[0, 0]) for placement in warp.placements]
        values = self.class_logits(to_device(one_hot[indices], labels.device))
        return {"classes": Target(values, torch.ones_like(values[:, :1]))}

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        logits = promote_to_float32(self.class_logits(outputs[0]))
        target = batch.targets["classes"]
        if self.user_parts.loss:
            flat = target.map(lambda values: values.flatten(1))
            return compute_custom_terms(self.user_parts.loss, "custom", logits.flatten(1), flat)
        return {"cross_entropy": cross_entropy(logits, target)}

    def prior(self, shares: Sequence[float]) -> Tensor:
        return torch.zeros(len(shares))

    @property
    def classes(self) -> LabelScheme:
        return self.data.labels

    def class_logits(self, output: Tensor) -> Tensor:
        return output.reshape(len(output), -1, *[1] * self.data.dims)

    def sample_patches(self, examples: Sequence[Example], purpose: str, *, augment: bool) -> PatchStream:
        def derive(source: Sequence[Example]) -> list[Example]:
            whole_images = [replace(example, foreground=()) for example in source]
            return balance_classes(whole_images, self.plan.class_balance) if augment else whole_images

        return super().sample_patches(_DerivedExamples(examples, derive), purpose, augment=augment)


def balance_classes(examples: Sequence[Example], power: float) -> list[Example]:
    """Return the examples with those of rarer classes repeated. At a power of 1, all classes are equally frequent."""
    by_class = defaultdict(list)
    for example in examples:
        by_class[example.annotations[0, 0]].append(example)
    largest = max(map(len, by_class.values()))
    balanced: list[Example] = []
    for members in by_class.values():
        balanced += islice(cycle(members), round(len(members) ** (1 - power) * largest**power))
    return balanced


class _DerivedExamples(Sequence[Example]):
    """The result of a function on a list of examples, recomputed whenever the list has grown."""

    def __init__(self, source: Sequence[Example], derive: Callable[[Sequence[Example]], Sequence[Example]]) -> None:
        self._source = source
        self._derive = lru_cache(1)(lambda length: derive(source[:length]))

    def __len__(self) -> int:
        return len(self._derive(len(self._source)))

    def __getitem__(self, index: Any) -> Any:
        return self._derive(len(self._source))[index]
