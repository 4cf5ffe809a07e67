"""Semantic segmentation: ties class targets, Dice + cross-entropy and pseudo-Dice to the loop."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from segwright.datasets.labels import IGNORED
from segwright.engine.hardware import can_compile, channels_last, placed
from segwright.engine.optimizers import Optimizer
from segwright.engine.protocols import Phase
from segwright.engine.terms import Term
from segwright.engine.validation import Validation
from segwright.inference.decoding import activate
from segwright.losses.dice_ce import dice_and_cross_entropy, hard_counts, pseudo_dice
from segwright.methods.protocols import Setup
from segwright.networks.unet import UNet
from segwright.planning.plan import DataProfile, Plan
from segwright.randomness import torch_seed
from segwright.reports.patch_pictures import Pictures
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.batch import Batch
from segwright.sampling.patches import Example, PatchStream
from segwright.sampling.targets import ClassTargets
from segwright.tasks.diagnosis import Diagnosis

_RAREST_PRIOR = 0.01
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Semantic:
    plan: Plan
    data: DataProfile
    seed: int
    device: torch.device

    def setup(self, shares: Sequence[float], epoch: int = 1) -> Setup:
        """`shares` is how much of the images each class fills. Starting from them saves a short run many steps."""
        labels = self.data.labels
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(torch_seed(self.seed, "weights"))
            setup = Setup(UNet(self.plan.network, len(self.data.channels), labels.outputs), self._criterion, epoch)
            if self.plan.network.init == "uniform":
                prior = torch.from_numpy(labels.membership() @ shares).clamp(_RAREST_PRIOR, 1 - _RAREST_PRIOR)
                setup.network.state_dict()["head.bias"].copy_(prior.logit() if labels.regions else prior.log())
            for method in self.plan.methods:
                setup = method.applied(setup)
        placed(setup.network, self.device)
        if self.plan.compile and can_compile(self.device):
            setup.network.compile(dynamic=False)
        elif self.plan.compile:
            log.warning("The plan asks to compile the network, but PyTorch finds no compiler here. It runs uncompiled.")
        return setup

    def phase(self, setup: Setup, examples: Sequence[Example]) -> Phase:
        return Phase(
            stream=self._stream(examples, self.plan.augmentation, "training"),
            objective=lambda model, batch: setup.criterion(_outputs(model, batch), batch),
            optimizer=Optimizer(self.plan.optimizer),
            schedule=self.plan.schedule,
            accumulate=self.plan.accumulate,
        )

    def validation(self, setup: Setup, examples: Sequence[Example]) -> Validation:
        labels = self.data.labels

        def loss_and_pseudo_dice(model: nn.Module, batch: Batch) -> dict[str, Term]:
            outputs, target = _outputs(model, batch), batch.targets["classes"]
            metric = pseudo_dice(outputs[0], target, labels.structure_outputs(), regions=labels.regions)
            return setup.criterion(outputs, batch) | {"pseudo_dice": metric}

        stream, names = self._stream(examples, Augmentation(), "validation"), [s.name for s in labels.structures]
        return Validation(self.plan.validation, stream, loss_and_pseudo_dice, "pseudo_dice", names)

    def diagnosis(self, examples: Sequence[Example], held_out: Sequence[Example]) -> Diagnosis:
        labels = self.data.labels

        def counts(model: nn.Module, batch: Batch) -> dict[str, Term]:
            found = hard_counts(_outputs(model, batch)[0], batch.targets["classes"], regions=labels.regions)
            return {"counts": Term(found[:, labels.structure_outputs()], lambda sums: sums)}

        training, validation = (
            replace(self._stream(side, Augmentation(), "diagnosis"), foreground_share=1)
            for side in (examples, held_out)
        )
        names = [structure.name for structure in labels.structures]
        return Diagnosis(training, validation, counts, names, self.plan.validation.batches)

    def pictures(
        self, setup: Setup, examples: Sequence[Example], held_out: Sequence[Example], folder: Path
    ) -> Pictures:
        labels = self.data.labels

        def scores(model: nn.Module, batch: Batch) -> Tensor:
            return activate(_outputs(model, batch)[0][0].float(), labels)[None]

        streams = {
            "train": self._stream(examples, self.plan.augmentation, "pictures"),
            "validation": replace(self._stream(held_out, Augmentation(), "pictures"), foreground_share=1),
        }
        return Pictures(self.plan.pictures, streams, scores, labels, epoch=setup.epoch, folder=folder)

    def _stream(self, examples: Sequence[Example], augmentation: Augmentation, purpose: str) -> PatchStream:
        hard = self.plan.augmentation.recipe == "nnunet"
        return PatchStream(
            examples=examples,
            patch=self.plan.patch,
            samples=self.plan.batch,
            foreground_share=self.plan.foreground_share,
            augmentation=augmentation,
            targets={"classes": ClassTargets(self.data.labels, hard=hard)},
            outside=0 if hard else IGNORED,
            seed=self.seed,
            purpose=purpose,
            device=self.device,
        )

    def _criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        target, regions = batch.targets["classes"], self.data.labels.regions
        return dice_and_cross_entropy(outputs[0], target, self.plan.loss, regions=regions)


def _outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    outputs = model(channels_last(batch.inputs["image"]))
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)
