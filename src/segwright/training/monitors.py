"""Build the plug-ins that measure and draw a network on fixed patches while it trains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from segwright.engine.loop import Plugin
from segwright.engine.terms import Term
from segwright.engine.validation import Metrics, Validation
from segwright.inference.decoding import activate
from segwright.losses.dice_ce import hard_counts, pseudo_dice
from segwright.methods.base import Setup
from segwright.methods.user_parts import compute_custom_terms
from segwright.reports.patch_pictures import Pictures
from segwright.sampling.batch import Batch
from segwright.sampling.patches import Example, PatchStream
from segwright.training.base import Training
from segwright.training.diagnosis import Diagnosis


@dataclass(frozen=True)
class Monitors:
    """Makes a run's validation, diagnosis and pictures. The examples must not change, so that the patches do not."""

    training: Training
    setup: Setup
    train_examples: Sequence[Example]
    validation_examples: Sequence[Example]

    def make_validation(self) -> list[Plugin]:
        """Return the plug-ins that report the validation loss, pseudo-Dice, and the user's and the task's metrics."""
        config = self.training.plan.validation
        streams = self._sample_patches("validation")
        metric = "pseudo_dice" if self.training.classes else None
        plugins: list[Plugin] = [Validation(config, streams["validation"], self._validate, metric, self._class_names)]
        if self.training.own.metrics:
            plugins.append(Metrics(streams, self._compute_metrics, config.batches))
        return plugins + self.training.make_plugins(self.setup, streams["validation"])

    def make_diagnosis(self, *, labels_misplaced: bool) -> Diagnosis:
        """Return the plug-in that warns of classes that are not learnt, and of slow data."""
        streams = [replace(stream, foreground_share=1) for stream in self._sample_patches("diagnosis").values()]
        batches = self.training.plan.validation.batches
        return Diagnosis(
            streams[0], streams[1], self._count_voxels, self._class_names, batches, labels_misplaced=labels_misplaced
        )

    def make_pictures(self, folder: Path) -> list[Plugin]:
        """Return the plug-in that draws patches with their predictions, if the plan asks for any pictures."""
        config = self.training.plan.pictures
        is_wanted = self.training.plan.tensorboard.enabled or config.enabled or config.every or config.notebook
        if not is_wanted or not self.training.classes:
            return []
        streams = {
            "train": self.training.sample_patches(self.train_examples, "pictures", augment=True),
            "validation": replace(self._sample_patches("pictures")["validation"], foreground_share=1),
        }
        return [Pictures(config, streams, self._predict, self.training.classes, epoch=self.setup.epoch, folder=folder)]

    @property
    def _class_names(self) -> list[str]:
        classes = self.training.classes
        return [structure.name for structure in classes.structures] if classes else []

    def _sample_patches(self, purpose: str) -> dict[str, PatchStream]:
        return {
            "train": self.training.sample_patches(self.train_examples, purpose, augment=False),
            "validation": self.training.sample_patches(self.validation_examples, purpose, augment=False),
        }

    def _validate(self, _: nn.Module, batch: Batch) -> dict[str, Term]:
        outputs = self.setup.outputs(batch)
        terms = self.setup.criterion(outputs, batch)
        classes = self.training.classes
        if not classes:
            return terms
        logits = self.training.class_logits(outputs[0])
        dice = pseudo_dice(logits, batch.targets["classes"], classes.structure_outputs(), regions=classes.regions)
        return terms | {"pseudo_dice": dice}

    def _count_voxels(self, _: nn.Module, batch: Batch) -> dict[str, Term]:
        classes = self.training.classes
        assert classes
        logits = self.training.class_logits(self.setup.outputs(batch)[0])
        counts = hard_counts(logits, batch.targets["classes"], regions=classes.regions)
        return {"counts": Term(counts[:, classes.structure_outputs()], lambda sums: sums)}

    def _predict(self, _: nn.Module, batch: Batch) -> Tensor:
        """Return the classes' probabilities, or without classes the network's main output."""
        output = self.training.class_logits(self.setup.outputs(batch)[0]).float()
        classes = self.training.classes
        return activate(output.movedim(1, 0), classes).movedim(0, 1) if classes else output

    def _compute_metrics(self, network: nn.Module, batch: Batch) -> dict[str, Term]:
        prediction = self._predict(network, batch)
        target = batch.targets.get("classes") or next(iter(batch.targets.values()))
        terms: dict[str, Term] = {}
        for name, metric in self.training.own.metrics.items():
            terms |= compute_custom_terms(metric, name, prediction, target)
        return terms
