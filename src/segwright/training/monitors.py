"""Build the plug-ins that measure and visualise a network on fixed patches while it trains."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from segwright.engine.loop import Plugin
from segwright.engine.terms import Term
from segwright.engine.validation import Metrics, Validation
from segwright.inference.decoding import activate
from segwright.losses.dice_ce import pseudo_dice
from segwright.methods.base import Setup
from segwright.methods.user_parts import compute_custom_terms
from segwright.reports.patch_pictures import Pictures, Sheets
from segwright.sampling.batch import Batch
from segwright.sampling.patches import Example, PatchStream
from segwright.training.base import Training
from segwright.training.diagnosis import Diagnosis


class Monitors:
    """Makes a run's validation, diagnosis and figures, all on patches that stay the same throughout the run."""

    def __init__(
        self, training: Training, setup: Setup, train: Sequence[Example], validation: Sequence[Example]
    ) -> None:
        self._training = training
        self._setup = setup
        self._examples = {"train": tuple(train), "validation": validation}  # a copy, since that list may grow
        self._classes = training.classes
        self._class_names = [structure.name for structure in self._classes.structures] if self._classes else []

    def make_validation(self) -> list[Plugin]:
        """Return the plug-ins that report the validation loss, pseudo-Dice, and the user's and the task's metrics."""
        config = self._training.plan.validation
        streams = self._sample_patches("validation")
        metric = "pseudo_dice" if self._classes else None
        plugins: list[Plugin] = [Validation(config, streams["validation"], self._validate, metric, self._class_names)]
        if self._training.user_parts.metrics:
            plugins.append(Metrics(streams, self._compute_metrics, config.batches))
        return plugins + self._training.make_plugins(self._setup, streams["validation"])

    def make_diagnosis(self, *, labels_misplaced: bool) -> Diagnosis:
        """Return the plug-in that warns of classes that are not learnt, and of slow data."""
        streams = self._sample_patches("diagnosis", foreground_share=1)
        batches = self._training.plan.validation.batches
        return Diagnosis(streams, self._count_voxels, self._class_names, batches, labels_misplaced)

    def make_pictures(self, folder: Path) -> list[Plugin]:
        """Return the plug-in that saves figures of patches with their predictions, if the plan asks for any."""
        config = self._training.plan.pictures
        is_wanted = self._training.plan.tensorboard.enabled or config.enabled or config.every or config.notebook
        if not is_wanted or not self._classes:
            return []
        streams = self._sample_patches("pictures", foreground_share=1)
        streams["train"] = self._training.sample_patches(self._examples["train"], "pictures", augment=True)
        sheets = Sheets(config, self._classes)
        return [Pictures(sheets, streams, self._predict, epoch=self._setup.epoch, folder=folder)]

    def _sample_patches(self, purpose: str, **changes: Any) -> dict[str, PatchStream]:
        return {
            split: replace(self._training.sample_patches(examples, purpose, augment=False), **changes)
            for split, examples in self._examples.items()
        }

    def _validate(self, _: nn.Module, batch: Batch) -> dict[str, Term]:
        outputs = self._setup.outputs(batch)
        terms = self._setup.criterion(outputs, batch)
        return terms | {"pseudo_dice": self._pseudo_dice(outputs[0], batch)} if self._classes else terms

    def _count_voxels(self, _: nn.Module, batch: Batch) -> dict[str, Term]:
        return {"counts": Term(self._pseudo_dice(self._setup.outputs(batch)[0], batch).sums, lambda sums: sums)}

    def _pseudo_dice(self, output: Tensor, batch: Batch) -> Term:
        classes = self._classes
        assert classes
        logits = self._training.class_logits(output)
        return pseudo_dice(logits, batch.targets["classes"], classes.structure_outputs(), regions=classes.regions)

    def _predict(self, _: nn.Module, batch: Batch) -> Tensor:
        """Return the classes' probabilities, or without classes the network's main output."""
        output = self._training.class_logits(self._setup.outputs(batch)[0]).float()
        return activate(output.movedim(1, 0), self._classes).movedim(0, 1) if self._classes else output

    def _compute_metrics(self, network: nn.Module, batch: Batch) -> dict[str, Term]:
        prediction = self._predict(network, batch)
        target = batch.targets.get("classes") or next(iter(batch.targets.values()))
        terms: dict[str, Term] = {}
        for name, metric in self._training.user_parts.metrics.items():
            terms |= compute_custom_terms(metric, name, prediction, target)
        return terms
