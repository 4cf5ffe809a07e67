"""Semantic segmentation: ties class targets, Dice + cross-entropy and pseudo-Dice to the loop."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from segwright.datasets.labels import IGNORED
from segwright.engine.hardware import can_compile, channels_last, placed
from segwright.engine.optimizers import Optimizer
from segwright.engine.protocols import Phase, Plugin
from segwright.engine.terms import Term
from segwright.engine.validation import Metrics, Validation
from segwright.errors import InputError, by
from segwright.inference.decoding import activate
from segwright.losses.dice_ce import dice_and_cross_entropy, hard_counts, pseudo_dice
from segwright.losses.partial import marginal_and_exclusion
from segwright.methods.own_parts import OwnParts, as_terms, built, takes_weight
from segwright.methods.protocols import Setup
from segwright.networks.outputs import listed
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
    own: OwnParts = field(default_factory=OwnParts)

    def setup(self, shares: Sequence[float], epoch: int = 1) -> Setup:
        """`shares` is how much of the images each class fills. Starting from them saves a short run many steps."""
        has_gaps = self.plan.partial_labels or self.data.labels.ignore is not None
        if self.own.loss and has_gaps and not takes_weight(self.own.loss):
            raise InputError("Parts of these labels do not count, so your loss needs an argument called weight.")
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(torch_seed(self.seed, "weights"))
            setup = Setup(self._network(shares), self._criterion, epoch, self.seed, tuple(self.own.metrics))
            for method in self.plan.methods:
                setup = method.applied(setup)
        placed(setup.network, self.device)
        if self.plan.compile and can_compile(self.device):
            setup.network.compile(dynamic=False)
        elif self.plan.compile:
            log.warning("The plan asks to compile the network, but PyTorch finds no compiler here. It runs uncompiled.")
        return replace(setup, plugins=(*setup.plugins, *self.own.plugins))

    def phase(self, setup: Setup, examples: Sequence[Example]) -> Phase:
        return Phase(
            stream=setup.wrapped(self._stream(examples, self.plan.augmentation, "training")),
            objective=lambda _, batch: setup.terms(batch),
            optimizer=Optimizer(self.plan.optimizer),
            schedule=self.plan.schedule,
            accumulate=self.plan.accumulate,
        )

    def measuring(self, setup: Setup, examples: Sequence[Example], held_out: Sequence[Example]) -> list[Plugin]:
        """Validation, and the user's metrics."""
        labels, config = self.data.labels, self.plan.validation

        def loss_and_pseudo_dice(_: nn.Module, batch: Batch) -> dict[str, Term]:
            outputs, target = setup.outputs(batch), batch.targets["classes"]
            metric = pseudo_dice(outputs[0], target, labels.structure_outputs(), regions=labels.regions)
            return setup.criterion(outputs, batch) | {"pseudo_dice": metric}

        def metrics(model: nn.Module, batch: Batch) -> dict[str, Term]:
            scores, target = self._probabilities(setup, model, batch), batch.targets["classes"]
            return {
                key: term
                for name, metric in self.own.metrics.items()
                for key, term in as_terms(metric, name, scores, target).items()
            }

        streams = {
            name: self._stream(side, Augmentation(), "validation")
            for name, side in (("train", examples), ("validation", held_out))
        }
        names = [structure.name for structure in labels.structures]
        validation = Validation(config, streams["validation"], loss_and_pseudo_dice, "pseudo_dice", names)
        return [validation, Metrics(streams, metrics, config.batches)] if self.own.metrics else [validation]

    def diagnosis(self, setup: Setup, examples: Sequence[Example], held_out: Sequence[Example]) -> Diagnosis:
        labels = self.data.labels

        def counts(_: nn.Module, batch: Batch) -> dict[str, Term]:
            found = hard_counts(setup.outputs(batch)[0], batch.targets["classes"], regions=labels.regions)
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
        streams = {
            "train": self._stream(examples, self.plan.augmentation, "pictures"),
            "validation": replace(self._stream(held_out, Augmentation(), "pictures"), foreground_share=1),
        }
        scores = partial(self._probabilities, setup)
        return Pictures(self.plan.pictures, streams, scores, self.data.labels, epoch=setup.epoch, folder=folder)

    def _network(self, shares: Sequence[float]) -> nn.Module:
        labels, channels = self.data.labels, len(self.data.channels)
        if self.own.network is not None:
            return self._tried(built(self.own.network, channels, labels.outputs))
        network = UNet(self.plan.network, channels, labels.outputs)
        if self.plan.network.init == "uniform":
            prior = torch.from_numpy(labels.membership() @ shares).clamp(_RAREST_PRIOR, 1 - _RAREST_PRIOR)
            network.state_dict()["head.bias"].copy_(prior.logit() if labels.regions else prior.log())
        return network

    def _tried(self, network: nn.Module) -> nn.Module:
        given, wanted = ((1, count, *self.plan.patch) for count in (len(self.data.channels), self.data.labels.outputs))
        try:
            with torch.no_grad():
                found = tuple(listed(network.cpu().eval()(channels_last(torch.zeros(given))))[0].shape)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"Your network cannot take an input of {by(given)} ({str(error).splitlines()[0]}). "
                "Check its channels and axes, or set a patch that it can take."
            ) from error
        if found != wanted:
            raise InputError(f"Your network's first output is {by(found)}, but this data needs logits of {by(wanted)}.")
        return network

    def _stream(self, examples: Sequence[Example], augmentation: Augmentation, purpose: str) -> PatchStream:
        hard = self.plan.augmentation.recipe == "nnunet"
        return PatchStream(
            examples=examples,
            patch=self.plan.patch,
            samples=self.plan.batch,
            foreground_share=self.plan.foreground_share,
            augmentation=augmentation,
            targets={"classes": ClassTargets(self.data.labels, hard=hard)},
            outside=0 if hard or (self.own.loss and not takes_weight(self.own.loss)) else IGNORED,
            seed=self.seed,
            purpose=purpose,
            device=self.device,
        )

    def _criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        target, regions = batch.targets["classes"], self.data.labels.regions
        if self.own.loss:
            return as_terms(self.own.loss, "custom", outputs[0].float(), target)
        if target.undrawn is not None:
            return marginal_and_exclusion(outputs[0], target, self.plan.loss)
        return dice_and_cross_entropy(outputs[0], target, self.plan.loss, regions=regions)

    def _probabilities(self, setup: Setup, _: nn.Module, batch: Batch) -> Tensor:
        return activate(setup.outputs(batch)[0].float().movedim(1, 0), self.data.labels).movedim(0, 1)
