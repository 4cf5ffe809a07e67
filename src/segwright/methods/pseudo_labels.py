"""What consistency and self-training share: a teacher labels patches, which are pasted together with labelled ones."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import nn

from segwright.config import UnitInterval
from segwright.engine.loop import Loop
from segwright.engine.protocols import Report
from segwright.engine.terms import Term
from segwright.errors import InputError
from segwright.methods.averaging import Averager
from segwright.methods.base import CostFactors, Method, Setup
from segwright.methods.cutmix import cut_box, paste_box
from segwright.randomness import generator
from segwright.sampling.augmentation import Augmentation, vary_intensity
from segwright.sampling.batch import Batch, Stream, Target
from segwright.volumes.box import Box

_STRONG = Augmentation(contrast=0.25, brightness=0.25, gamma=0.4, noise=0.1)
_TEACHER_DECAY = 0.99
_KEPT_FRACTION = 0.55  # of a patch, outside the pasted box
_CHANGES_NETWORK = "the teacher cannot follow a network that changes"
_EXTRAS = "unlabelled"


class PseudoLabels(Method):
    """A method that learns from unlabelled images. The teacher is a moving average of the network."""

    role = "replace the batch"
    excludes: ClassVar = {"search": _CHANGES_NETWORK, "dendrites": _CHANGES_NETWORK}
    uses_unlabelled = True
    freezes_teacher: ClassVar[bool]
    start: UnitInterval
    """The progress until which only the labels train."""
    threshold: UnitInterval = 0.8
    """The probability from which the teacher's class counts."""
    weight: NonNegativeFloat = 0.5
    """That of a voxel which the teacher labelled."""

    def cost_factors(self) -> CostFactors:
        return CostFactors(time=1 + (1 - self.start) / 3)

    def applied(self, setup: Setup) -> Setup:
        if not setup.has_exclusive_classes:
            raise InputError("Only semantic segmentation, of classes that do not overlap, learns unlabelled images.")
        teacher = _Teacher(self, setup)
        return replace(
            setup,
            streams=(*setup.streams, lambda stream: _PairedStream(stream, setup.unlabelled or stream, setup.seed)),
            passes=(*setup.passes, teacher.compute_terms),
            plain_pass=False,
            plugins=(*setup.plugins, teacher),
        )


@dataclass(frozen=True)
class _Unlabelled:
    """Unlabelled patches as the teacher sees them and as the student does, and the box to paste."""

    weak: Batch
    strong: Batch
    box: Box
    is_inside: bool
    """Whether they fill the box, or else all around it."""


@dataclass(frozen=True)
class _PairedStream:
    labelled: Stream
    unlabelled: Stream
    seed: int

    def batch(self, step: int, rank: int, world: int) -> Batch:
        batch = self.labelled.batch(step, rank, world)
        weak = self.unlabelled.batch(step, rank, world)
        images = weak.inputs["image"]
        generators = [generator(self.seed, "strong", step, rank + n * world) for n in range(len(images))]
        strong = replace(weak, inputs={"image": vary_intensity(_STRONG, images.clone(), generators)})
        lengths = tuple(images.shape[2:])
        plane = cut_box(tuple(n for n in lengths if n > 1), _KEPT_FRACTION, generator(self.seed, "paste", step))
        spans = iter(plane.slices)
        box = Box.from_key(tuple(next(spans) if length > 1 else slice(None) for length in lengths), lengths)
        return replace(batch, extras={**batch.extras, _EXTRAS: _Unlabelled(weak, strong, box, step % 2 == 0)})


class _Teacher(Averager):
    config: PseudoLabels
    _network: nn.Module | None = None
    _is_teaching = False

    def before_step(self, loop: Loop) -> None:
        self._is_teaching = loop.progress >= self.config.start and bool(self.tensors)
        if self._is_teaching and self._network is None:
            self._network = deepcopy(loop.model).eval().requires_grad_(False)
            self._network._compiled_call_impl = None  # it would run the student
            self._network.load_state_dict(self.tensors)
            self.tensors.update(self._network.state_dict())  # from now on, the average changes its weights in place

    def after_step(self, loop: Loop, report: Report) -> None:
        if not (self._is_teaching and self.config.freezes_teacher):
            self.merge(loop.model, 1 - min(_TEACHER_DECAY, loop.step / (loop.step + 9)))

    def finish(self, loop: Loop) -> None:
        """The student is the final model."""

    def compute_terms(self, setup: Setup, batch: Batch) -> dict[str, Term]:
        if self._is_teaching:
            unlabelled: _Unlabelled = batch.extras[_EXTRAS]
            taught = replace(unlabelled.strong, targets={"classes": self._label(setup, unlabelled.weak, batch)})
            pair = (batch, taught) if unlabelled.is_inside else (taught, batch)
            batch = paste_box(*pair, unlabelled.box)
        return setup.criterion(setup.outputs(batch), batch)

    @torch.no_grad()
    def _label(self, setup: Setup, weak: Batch, labelled: Batch) -> Target:
        probabilities = setup.forward(self._network, weak)[0].float().softmax(1)
        highest = probabilities.amax(1, keepdim=True)
        weight = self.config.weight * weak.targets["classes"].weight * (highest >= self.config.threshold)
        undrawn = labelled.targets["classes"].undrawn
        return Target((probabilities == highest).float(), weight, None if undrawn is None else 0 * undrawn)
