"""A run on texts, which fine-tunes a pre-trained encoder to classify them."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from torch import nn

from segwright.choices import build_config, nest_settings
from segwright.engine.budget import Budget
from segwright.engine.hardware import fastest_precision
from segwright.engine.terms import Term
from segwright.engine.validation import Validation
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.losses.basic import cross_entropy
from segwright.losses.dice_ce import pseudo_dice
from segwright.methods.base import Setup
from segwright.metrics.scores import Scores
from segwright.networks.transformer import TextClassifier
from segwright.planning.settings import OBSERVER_KEYS
from segwright.runs.job import Job
from segwright.runs.run_folder import START_AFRESH, RunFolder
from segwright.runs.starting import find_pretrained
from segwright.runs.texts.dataset import TextStream, read_texts
from segwright.runs.texts.scoring import report_texts, score_texts
from segwright.runs.trainer import Components, Experiment
from segwright.sampling.batch import Batch
from segwright.storage.checkpoint import Checkpoint, read_checkpoint
from segwright.storage.formats import read_versioned, write_json
from segwright.texts.model import TextRecord, build_text_model
from segwright.training.setup import (
    Hyperparameters,
    apply_methods,
    build_methods,
    list_general_methods,
    plan_validation,
    seed_weights,
)

FORMAT = 1
_DEFAULTS = {
    "batch": 32,
    "class_balance": 0.5,
    "optimizer.name": "adamw",
    "optimizer.lr": 5e-4,
    "optimizer.weight_decay": 1e-4,
    "schedule.name": "poly",
}
_SECONDS_TO_CLOSE = 1.5
_SCORING_STEPS_PER_CASE = 0.1


class TextPlan(Hyperparameters):
    """The settings for training a text classifier."""

    class_balance: float


class TextExperiment(Experiment):
    """One fold of classifying texts. `texts.json` is its record."""

    plan: TextPlan

    def __init__(self, job: Job, path: Path) -> None:
        self.job = job
        self.folder = RunFolder(path, path / "texts.json")
        self._methods = build_methods(job.settings, "classifying texts")
        _require_text_settings(job)
        tree = nest_settings({"precision": fastest_precision(job.device)} | _DEFAULTS | job.settings)
        self.plan = build_config(TextPlan, {name: tree[name] for name in TextPlan.model_fields if name in tree})
        start = find_pretrained(job.init) if job.init else None
        if not start:
            raise InputError(f"{job.data[0]}: texts need a pre-trained encoder. Give --init a pretrain run's folder.")
        start.require("text")
        self._start = start
        self._record = read_versioned(self.folder.record, FORMAT) if self.folder.has_begun else {}
        self._data = read_texts(job, find_patients=not self._record or self._record.get("by_patient", False))
        self._classifier = TextRecord(
            transformer=start.transformer,
            tokenizer=start.checkpoint.record["tokenizer"],
            classes=tuple(sorted(set(self._data.classes.values()))),
            field=job.settings.get("field"),
            target=job.settings.get("target"),
        )

    def begin(self) -> None:
        self.folder.require_free(self.job.config.paths)
        write_json(self.folder.record, {"format": FORMAT, **self._identify(), "budget": self.job.budget.model_dump()})

    def check_resumable(self, *, is_finished: bool) -> None:
        for key, value in self._identify().items():
            if value != self._record.get(key, False):
                raise InputError(f"{self.folder.root}: holds a run that differs in its {key}. {START_AFRESH}")

    def build(self, *, is_resumed: bool) -> Components:
        job = self.job
        plan = self.plan
        split = self._data.split
        classes = self._classifier.classes
        log.info("Task: classify texts; classes: %s.", format_list(classes, 8))
        log.info("Cases: %d to train, %d to validate (%s).", len(split.train), len(split.validation), split.how)
        validation = plan_validation(job.settings, self._methods)
        with seed_weights(job.seed):
            network = TextClassifier(self._classifier.transformer, len(classes))
            self._start.load_encoder(network, "text")
            setup = Setup(
                network=network,
                criterion=lambda outputs, batch: {"cross_entropy": cross_entropy(outputs[0], batch.targets["classes"])},
                forward=lambda network, batch: [network(**batch.inputs)[..., None]],
                epoch=math.ceil(len(split.train) / (plan.batch * plan.accumulate)),
                seed=job.seed,
                closing_steps=_SCORING_STEPS_PER_CASE * len(split.validation),
                validations=validation.times,
                is_timed=bool(job.budget.seconds),
            )
            setup = apply_methods(setup, self._methods, has_classes=True)

        def validate(_: nn.Module, batch: Batch) -> dict[str, Term]:
            outputs = setup.outputs(batch)
            dice = pseudo_dice(outputs[0], batch.targets["classes"], range(len(classes)), regions=False)
            return setup.criterion(outputs, batch) | {"pseudo_dice": dice}

        stream = TextStream(job, self._data, self._classifier, split.train, plan.batch, plan.class_balance)
        held_out = TextStream(job, self._data, self._classifier, split.validation, plan.batch)
        return Components(
            setup=setup,
            stream=stream,
            plugins=[Validation(validation, held_out, validate, "pseudo_dice", classes)],
            record={"task": "classify", "text": self._classifier.model_dump(mode="json")},
            deadline=job.deadline - _SECONDS_TO_CLOSE,
        )

    def score(self) -> Scores:
        model = build_text_model(read_checkpoint(self.folder.final), self.job.device)
        return score_texts(self.folder, model, self._data, self._methods)

    def report(self, scores: Scores) -> Scores:
        report_texts(self.job, self.folder, self._data, scores, _DEFAULTS | self.job.settings)
        return scores

    def read_budget(self, checkpoint: Checkpoint) -> Budget:
        # Checkpoints from earlier releases have no budget: they used the budget that the run started with.
        return Budget.model_validate(checkpoint.record.get("budget") or self._record["budget"])

    def _identify(self) -> dict[str, Any]:
        """Return the values that must be unchanged for a job to resume the run."""
        data = self._data
        validation = [case.name for case in data.split.validation]
        content = json.dumps([sorted(data.texts.items()), sorted(data.classes.items()), validation])
        encoder = self._classifier.model_dump_json(include={"transformer", "tokenizer"}, exclude_defaults=True)
        return {
            "data": hashlib.sha256(content.encode()).hexdigest(),
            "encoder": hashlib.sha256(encoder.encode()).hexdigest(),
            "seed": self.job.seed,
            "settings": {key: value for key, value in self.job.settings.items() if key not in {"task", *OBSERVER_KEYS}},
            "by_patient": data.by_patient,
        }


def _require_text_settings(job: Job) -> None:
    sections = ["field", "target", *TextPlan.model_fields, "validation", "report", *list_general_methods()]
    for key, value in job.settings.items():
        if key.partition(".")[0] not in sections and (key, value) != ("task", "classify"):
            raise InputError(f"{key} is not for classifying texts. That takes {', '.join(sections)}.")
    if job.each_fold or len(job.data) > 1 or job.user_parts.metrics:
        raise InputError("Texts train from one file and on one fold at a time, with no metrics of your own.")
