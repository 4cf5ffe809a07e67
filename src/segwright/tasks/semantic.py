"""Semantic segmentation: ties class targets, Dice + cross-entropy and pseudo-Dice to the loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from segwright.engine.hardware import channels_last, placed
from segwright.engine.optimizers import Optimizer
from segwright.engine.protocols import Phase
from segwright.engine.terms import Term
from segwright.engine.validation import Validation
from segwright.losses.dice_ce import dice_and_cross_entropy, pseudo_dice
from segwright.networks.unet import UNet
from segwright.planning.plan import DataProfile, Plan
from segwright.randomness import torch_seed
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.batch import Batch
from segwright.sampling.patches import Example, PatchStream
from segwright.sampling.targets import ClassTargets

_RAREST_PRIOR = 0.01


@dataclass(frozen=True)
class Semantic:
    plan: Plan
    data: DataProfile
    seed: int
    device: torch.device

    def network(self, shares: Sequence[float]) -> nn.Module:
        """`shares` is how much of the images each class fills. Starting from them saves a short run many steps."""
        labels = self.data.labels
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(torch_seed(self.seed, "weights"))
            network = UNet(self.plan.network, len(self.data.channels), labels.outputs)
        prior = torch.from_numpy(labels.membership() @ shares).clamp(_RAREST_PRIOR, 1 - _RAREST_PRIOR)
        network.state_dict()["head.bias"].copy_(prior.logit() if labels.regions else prior.log())
        return placed(network, self.device)

    def phase(self, examples: Sequence[Example]) -> Phase:
        return Phase(
            stream=self._stream(examples, self.plan.augmentation, "training"),
            objective=self._loss,
            optimizer=Optimizer(self.plan.optimizer),
            schedule=self.plan.schedule,
            accumulate=self.plan.accumulate,
        )

    def validation(self, examples: Sequence[Example]) -> Validation:
        stream = self._stream(examples, Augmentation(), "validation")
        names = [structure.name for structure in self.data.labels.structures]
        return Validation(self.plan.validation, stream, self._loss_and_pseudo_dice, "pseudo_dice", names)

    def _stream(self, examples: Sequence[Example], augmentation: Augmentation, purpose: str) -> PatchStream:
        return PatchStream(
            examples=examples,
            patch=self.plan.patch,
            samples=self.plan.batch,
            foreground_share=self.plan.foreground_share,
            augmentation=augmentation,
            targets={"classes": ClassTargets(self.data.labels)},
            seed=self.seed,
            purpose=purpose,
            device=self.device,
        )

    def _loss(self, model: nn.Module, batch: Batch) -> dict[str, Term]:
        logits = model(channels_last(batch.inputs["image"]))
        return dice_and_cross_entropy(
            logits, batch.targets["classes"], self.plan.loss, regions=self.data.labels.regions
        )

    def _loss_and_pseudo_dice(self, model: nn.Module, batch: Batch) -> dict[str, Term]:
        labels, target = self.data.labels, batch.targets["classes"]
        logits = model(channels_last(batch.inputs["image"]))
        metric = pseudo_dice(logits, target, labels.structure_outputs(), regions=labels.regions)
        return dice_and_cross_entropy(logits, target, self.plan.loss, regions=labels.regions) | {"pseudo_dice": metric}
