"""What the tasks that learn from patches share: the network, the streams, pseudo-Dice, diagnosis and pictures."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from segwright.data.labels import LabelScheme
from segwright.engine.hardware import can_compile, channels_last, move_network
from segwright.engine.optimizers import Optimizer
from segwright.engine.protocols import Phase, Plugin
from segwright.engine.terms import Term
from segwright.engine.validation import Metrics, Validation
from segwright.errors import InputError, format_shape
from segwright.inference.decoding import activate
from segwright.losses.dice_ce import hard_counts, pseudo_dice
from segwright.methods.own_parts import UserParts, as_terms, built
from segwright.methods.protocols import Setup
from segwright.networks.dendrites import grow
from segwright.networks.outputs import as_output_list
from segwright.planning.plan import DataProfile, Plan
from segwright.randomness import torch_seed
from segwright.reports.patch_pictures import Pictures
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.batch import Batch
from segwright.sampling.patches import Example, PatchStream
from segwright.sampling.targets import TargetMaker
from segwright.training.diagnosis import Diagnosis

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PatchTask(ABC):
    """Each batch has the target `classes`, which is what the curves, the diagnosis and the pictures follow."""

    plan: Plan
    data: DataProfile
    seed: int
    device: torch.device
    own: UserParts = field(default_factory=UserParts)
    is_timed: bool = False

    @property
    def labels(self) -> LabelScheme:
        """What the target `classes` holds."""
        return self.data.labels

    @property
    def outside(self) -> int:
        """The label of what lies beyond an image."""
        return self.data.labels.ignored_index

    @property
    @abstractmethod
    def targets(self) -> TargetMaker: ...

    @abstractmethod
    def criterion(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]: ...

    @abstractmethod
    def prior(self, shares: Sequence[float]) -> Tensor:
        """The logits to start from."""

    def class_logits(self, output: Tensor) -> Tensor:
        return output

    def setup(self, shares: Sequence[float], epoch: int = 1) -> Setup:
        """`shares` is how much of the images each class fills. Starting from them saves a short run many steps."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(torch_seed(self.seed, "weights"))
            setup = Setup(self._network(shares), self.criterion, epoch, self.seed, tuple(self.own.metrics))
            setup = replace(
                setup, validations=self.plan.validation.times, is_timed=self.is_timed, grown=self.plan.grown
            )
            for method in self.plan.methods.values():
                setup = method.applied(setup)
        move_network(setup.network, self.device)
        if self.plan.compile and can_compile(self.device):
            setup.network.compile(dynamic=False)
        elif self.plan.compile:
            log.warning("The plan asks to compile the network, but PyTorch finds no compiler here. It runs uncompiled.")
        return replace(setup, plugins=(*setup.plugins, *self.own.plugins))

    def all_phases(self, setup: Setup, examples: Sequence[Example]) -> Sequence[Phase]:
        """The task's own, as the methods change them."""
        phases: Sequence[Phase] = self.phases(setup, examples)
        for change in setup.phases:
            phases = change(setup, phases, self._training(examples, "training"))
        return phases

    def phases(self, setup: Setup, examples: Sequence[Example]) -> list[Phase]:
        phase = Phase(
            stream=setup.wrapped(self._training(examples, "training")),
            objective=lambda _, batch: setup.terms(batch),
            optimizer=Optimizer(self.plan.optimizer),
            schedule=self.plan.schedule,
            accumulate=self.plan.accumulate,
        )
        return [phase]

    def measuring(self, setup: Setup, examples: Sequence[Example], held_out: Sequence[Example]) -> list[Plugin]:
        """Validation, and the user's metrics."""
        labels, config = self.labels, self.plan.validation

        def loss_and_pseudo_dice(_: nn.Module, batch: Batch) -> dict[str, Term]:
            outputs, target = setup.outputs(batch), batch.targets["classes"]
            metric = pseudo_dice(
                self.class_logits(outputs[0]), target, labels.structure_outputs(), regions=labels.regions
            )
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

    def diagnosis(
        self, setup: Setup, examples: Sequence[Example], held_out: Sequence[Example], *, doubts_labels: bool
    ) -> Diagnosis:
        labels = self.labels

        def counts(_: nn.Module, batch: Batch) -> dict[str, Term]:
            found = hard_counts(
                self.class_logits(setup.outputs(batch)[0]), batch.targets["classes"], regions=labels.regions
            )
            return {"counts": Term(found[:, labels.structure_outputs()], lambda sums: sums)}

        training, validation = (
            replace(self._stream(side, Augmentation(), "diagnosis"), foreground_share=1)
            for side in (examples, held_out)
        )
        names = [structure.name for structure in labels.structures]
        return Diagnosis(training, validation, counts, names, self.plan.validation.batches, doubts_labels=doubts_labels)

    def pictures(
        self, setup: Setup, examples: Sequence[Example], held_out: Sequence[Example], folder: Path
    ) -> Pictures:
        streams = {
            "train": self._training(examples, "pictures"),
            "validation": replace(self._stream(held_out, Augmentation(), "pictures"), foreground_share=1),
        }
        scores = partial(self._probabilities, setup)
        return Pictures(self.plan.pictures, streams, scores, self.labels, epoch=setup.epoch, folder=folder)

    def _network(self, shares: Sequence[float]) -> nn.Module:
        outputs, channels = self.plan.outputs(self.data), len(self.data.channels)
        if self.own.network is not None:
            return grow(self._tried(built(self.own.network, channels, outputs)), self.plan.grown)
        network = self.plan.make_network(self.plan.network, channels, outputs)
        if self.plan.network.init == "uniform":
            network.state_dict()["head.bias"].copy_(self.prior(shares))
        return network

    def _tried(self, network: nn.Module) -> nn.Module:
        given, wanted = (
            (1, count, *self.plan.patch) for count in (len(self.data.channels), self.plan.outputs(self.data))
        )
        try:
            with torch.no_grad():
                found = tuple(as_output_list(network.cpu().eval()(channels_last(torch.zeros(given))))[0].shape)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"Your network cannot take an input of {format_shape(given)} ({str(error).splitlines()[0]}). "
                "Check its channels and axes, or set a patch that it can take."
            ) from error
        if self.plan.task == "classify":
            found, wanted = (1, math.prod(found)), wanted[:2]
        if found != wanted:
            raise InputError(
                f"Your network's first output is {format_shape(found)}, but this data needs logits of {format_shape(wanted)}."
            )
        return network

    def _training(self, examples: Sequence[Example], purpose: str) -> PatchStream:
        stream = self._stream(examples, self.plan.augmentation, purpose)
        return replace(stream, sections=self.plan.sections, stay=self.plan.chunks.steps)

    def _stream(self, examples: Sequence[Example], augmentation: Augmentation, purpose: str) -> PatchStream:
        return PatchStream(
            examples=examples,
            patch=self.plan.patch,
            samples=self.plan.batch,
            foreground_share=self.plan.foreground_share,
            augmentation=augmentation,
            targets=self.targets,
            outside=self.outside,
            seed=self.seed,
            purpose=purpose,
            device=self.device,
        )

    def _probabilities(self, setup: Setup, _: nn.Module, batch: Batch) -> Tensor:
        return activate(self.class_logits(setup.outputs(batch)[0]).float().movedim(1, 0), self.labels).movedim(0, 1)
