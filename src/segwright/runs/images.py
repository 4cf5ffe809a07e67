"""A run on images: how it starts, resumes and ends. `ImageExperiment.build` shows the path from files to loss."""

import json
import math
import os
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from segwright.data.splits.patients import list_patient_groups
from segwright.engine.hardware import can_compile
from segwright.engine.loop import Plugin
from segwright.errors import InputError, TrainingError, format_list
from segwright.interop.loading import load_model
from segwright.logs import LogRecorder, log, record_log
from segwright.methods.base import Setup
from segwright.metrics.scores import Scores
from segwright.planning.cache import Cache
from segwright.planning.plan import Plan
from segwright.planning.plan_file import write_plan
from segwright.planning.settings import OBSERVER_KEYS, changed_settings, expand_axes, flatten_plan, read_settings
from segwright.predictions.placement import require_outside_data
from segwright.reports.patch_pictures import Previews
from segwright.runs.filtering import choose_filters, needs_filters
from segwright.runs.final_scores import score_run
from segwright.runs.job import Job
from segwright.runs.loader import IncrementalCaseLoader, divide_cases
from segwright.runs.opening import Source, open_source
from segwright.runs.preparation import log_plan, prepare, require_memory
from segwright.runs.run_folder import FORMAT, START_AFRESH, Run, RunFolder, RunRecord
from segwright.runs.run_report import record_ending, report_finished, report_unfinished
from segwright.runs.scoring_time import plan_scoring
from segwright.runs.starting import open_warm_start
from segwright.runs.trainer import Components, Experiment
from segwright.runs.trials import Trials
from segwright.runs.unlabelled import UnlabelledLoader, list_unlabelled_cases
from segwright.sampling.patches import Example
from segwright.storage.atomic import write_text
from segwright.storage.checkpoint import read_record
from segwright.storage.formats import write_json
from segwright.tasks import find_task
from segwright.training.monitors import Monitors
from segwright.training.setup import apply_methods, seed_weights
from segwright.version import __version__

_SECONDS_TO_SAVE = 0.3


class ImageExperiment(Experiment):
    """One fold of any task on images."""

    def __init__(self, job: Job, path: Path) -> None:
        self.job = job
        self.folder = RunFolder(path)
        self._log_recorder = LogRecorder()
        self._labels_misplaced = False
        if job.ranks.is_main and not self.folder.record.exists():
            self._require_outside_data()  # before the run's folder is made

    @cached_property
    def run(self) -> Run:
        """The run, with its cases split and read in the same way as when it started."""
        record = self.folder.read_record()
        self._source.reader.set_reading(record.data.reading)
        return Run(self.job, self.folder, record, replace(self._source.split, how=record.split), self._source.reader)

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        return self.run.plan

    def build(self, *, is_resumed: bool) -> Components:
        # Find the cases, and split them into training and validation.
        run = self.run
        job = self.job
        plan = run.plan
        data = run.record.data
        log_plan(job, run.split, run.record.plan, data)

        # Read, preprocess and cache each case. Under a short time budget, some cases are loaded between steps.
        cache = Cache(self.folder.cache, run.reader, plan, data)
        train_cases, validation_cases, later_cases = divide_cases(run, cache)
        train_examples = cache.examples(train_cases)
        validation_examples = cache.examples(validation_cases)
        run.reader.free_memory()
        self._loader = IncrementalCaseLoader(train_examples, later_cases, cache.example, run.deadline)

        # Sample patches and augment them. The task makes their targets from their labels.
        training = find_task(plan.task).training(plan, data, job.seed, job.device, job.user_parts.resolve(plan.custom))
        stream = training.sample_patches(train_examples, "training", augment=True)
        unlabelled, loaders = self._load_unlabelled(cache, train_examples)

        # Build the network, and pair it with the task's loss. Methods may change both.
        with seed_weights(job.seed):
            network = training.build_network(run.record.class_shares)
            if not is_resumed and not job.init:
                plan.architecture(data, job.user_parts.network).load_pretrained(network)
            setup = Setup(
                network=network,
                criterion=training.compute_loss,
                epoch=math.ceil(len(run.split.train) / (plan.batch * plan.accumulate)),
                seed=job.seed,
                metrics=tuple(training.user_parts.metrics),
                validations=plan.validation.times,
                is_timed=bool(job.budget.seconds),
                grown=plan.grown,
                is_fixed=training.has_fixed_step,
                has_exclusive_classes=training.has_exclusive_classes,
                unlabelled=training.sample_patches(unlabelled, "unlabelled", augment=True) if unlabelled else None,
            )
            setup = apply_methods(setup, plan.methods, has_classes=training.classes is not None)
        if job.init and not is_resumed:
            self._load_starting_weights(setup.network)

        # Each step minimises criterion(network(batch), batch) on one batch of the stream.
        phases = training.make_phases(setup, stream)

        # Monitor training on fixed patches, and reserve time for scoring whole cases.
        monitors = Monitors(training, setup, train_examples, validation_examples)
        self._diagnosis = monitors.make_diagnosis(labels_misplaced=self._labels_misplaced)
        plugins = [self._loader, *loaders, *monitors.make_validation(), self._diagnosis]
        if job.ranks.is_main:
            plugins.append(Previews(setup.previews, setup.epoch, train_examples, self.folder.pictures))
            plugins += monitors.make_pictures(self.folder.pictures)
        self._scoring = plan_scoring(run, validation_examples)
        return Components(
            setup=setup,
            stream=stream,
            phases=phases,
            plugins=plugins,
            record=run.record.model_dump(mode="json", include={"release", "task", "plan", "data"}),
            deadline=self._scoring.deadline - self._scoring.seconds - _SECONDS_TO_SAVE,
            has_ignore_label=data.labels.ignore is not None,
            compiles=self._should_compile(),
        )

    def _load_unlabelled(self, cache: Cache, labelled: list[Example]) -> tuple[list[Example], list[Plugin]]:
        """Return the unlabelled examples that the run's methods need, and the plug-in that adds the rest of them."""
        if not any(method.uses_unlabelled for method in self.plan.methods.values()):
            return [], []
        cases = list_unlabelled_cases(self._source)
        loader = UnlabelledLoader(cases, cache, labelled, self.run.deadline)
        if not loader.examples:
            log.warning("There is no unlabelled image to learn from, so the training images stand in for them.")
            return [], []
        log.info("Unlabelled images to learn from: %d.", len(cases))
        return loader.examples, [loader]

    def begin(self) -> None:
        job = self.job
        folder = self.folder
        folder.require_free(job.config.paths)
        plan_is_config = folder.is_plan_among(job.config.paths)
        if folder.record.exists() and not plan_is_config:
            self._require_unedited_plan(folder.read_record())
        with record_log(into=self._log_recorder):
            prepared = prepare(self._source)
        self._source = source = prepared.source
        self.job = job = source.job  # its device may have changed
        require_memory(job, prepared.planned)
        self._labels_misplaced = prepared.labels_misplaced
        plan = prepared.planned.plan
        fingerprint = prepared.fingerprint
        root = f"{source.dataset.root}{os.sep}"
        warnings = [text.replace(root, "") if len(root) > 2 else text for text in self._log_recorder.warnings]
        record = RunRecord(
            release=__version__,
            task=plan.task,
            data_folder=str(job.data[0].resolve()),
            **self._list_data(plan),
            fold=job.fold,
            split=source.split.how,
            patients=list_patient_groups(source.dataset),
            named_split=source.dataset.named_split,
            read_first=tuple(facts.case.name for facts in fingerprint.cases) if fingerprint.unread else None,
            seed=job.seed,
            settings=job.settings,
            plan=plan,
            data=fingerprint.data,
            class_shares=fingerprint.shares.tolist(),
            init=str(job.init.resolve()) if job.init else None,
            reasons=prepared.planned.reasons,
            warnings=tuple(zip(warnings, self._log_recorder.blanked, strict=True)),
        )
        self._write_record(record)
        if not plan_is_config:
            write_plan(folder.plan, plan, record.reasons)

    def check_resumable(self, *, is_finished: bool) -> None:
        job = self.job
        root = self.folder.root
        record = self.folder.read_record()
        self._require_unedited_plan(record)
        for name, recorded, requested in (("fold", record.fold, job.fold), ("seed", record.seed, job.seed)):
            if recorded != requested:
                raise InputError(f"{root}: holds a run with {name} {recorded}, not {requested}. {START_AFRESH}")
        init_has_moved = record.init and not Path(record.init).exists()
        if job.init and record.init != str(job.init.resolve()) and not init_has_moved:
            raise InputError(f"{root}: holds a run that started from {record.init or 'no model'}. {START_AFRESH}")
        required = flatten_plan(record.plan).keys() - {*job.settings, *OBSERVER_KEYS, "task"}
        omitted = {key: value for key, value in record.settings.items() if key in required}
        differences = omitted | _find_differences(job.settings, record)
        if differences:
            listed = format_list(f"{key}={json.dumps(value)}" for key, value in differences.items())
            raise InputError(f"{root}: holds a run with other settings: {listed}. Give the same. {START_AFRESH}")
        self._require_same_data(record, migrate=not is_finished)
        if not is_finished:
            self._source.reader.set_reading(record.data.reading)
            trials = Trials(self._source.reader, self._source.split.train[0], record.data, record.class_shares)
            self.job = job.on(trials.confirm(record.plan, job.device))

    def score(self) -> Scores:
        for warning in self._loader.warnings:
            log.warning("%s", warning)
        cells = self.plan.restructure(read_record(self.folder.final)["structure"]).cells
        if cells.down:
            write_text(self.folder.architecture, json.dumps({"format": 1, "cells": cells.model_dump()}) + "\n")
            if self.plan.search.enabled:
                log.info("%s", f"To train these cells on other data, give --config {self.folder.architecture}")
        model = load_model([self.folder.root], self.job.device, network=self.job.user_parts.network)
        scores = score_run(self.run, model, self._scoring)
        record_ending(self.run, [*self._loader.warnings, *self._diagnosis.warnings])
        return scores

    def report(self, scores: Scores) -> Scores:
        if needs_filters(self.run, scores) and not self.job.each_fold:  # a cross-validation chooses for all its folds
            (scores,) = choose_filters([self.run], [scores])
        report_finished(self.run, scores)
        return scores

    def report_unfinished(self, error: TrainingError | None = None) -> None:
        report_unfinished(self.run, self._diagnosis.warnings, error)

    @cached_property
    def _source(self) -> Source:
        if self.folder.has_begun or not self.job.ranks.is_main:
            return open_source(self.job, self.folder.read_record())
        # All folds of a cross-validation use the same patient groups.
        patients = RunFolder(self.folder.root.parent).read_fold_patients() if self.job.each_fold else None
        return open_source(self.job, patients=patients)

    def _require_outside_data(self) -> None:
        """Refuse an output folder where the run's figures and masks would later be mistaken for cases or classes."""
        root = self.folder.root.parent if self.job.each_fold else self.folder.root
        with record_log(into=self._log_recorder):
            cases = self._source.dataset.cases.values()
        classes = {case.stratum for case in cases if case.stratum}
        require_outside_data(root, classes)
        require_outside_data(self.folder.root if self.job.each_fold else self.folder.masks, classes)
        folders = {file.parent for case in cases for file in (*case.images, *case.masks)}
        if root.resolve() in {folder.resolve() for folder in folders}:
            raise InputError(f"-o {root}: holds the data, so the run's files would be taken for cases. Give another.")

    def _require_unedited_plan(self, record: RunRecord) -> None:
        """Refuse a `plan.yaml` that the user has edited, since the edits would be ignored or overwritten."""
        edited = _find_differences(read_settings(self.folder.plan), record) if self.folder.plan.exists() else {}
        if edited:
            raise InputError(
                f"{self.folder.plan}: was edited ({format_list(sorted(edited))}), but a run keeps the plan that it "
                "began with. To train with it, give it to --config, with another folder."
            )

    def _require_same_data(self, record: RunRecord, *, migrate: bool) -> None:
        """Refuse cases, files or a split that differ from the run's. With `migrate`, update a record of format 1."""
        source = self._source
        listed = {*record.train, *record.validation}  # in format 1, only the cases that there was time to read
        if record.format == FORMAT:
            digest = source.checksums.hash_data(source.dataset, source.split, record.plan)
        else:
            digest = source.checksums.hash_data_in_format_1(source.dataset, source.split, listed, record.plan)
        if digest != record.data_digest:
            raise InputError(
                f"{self.folder.root}: holds a run on other data: the cases, their split or their files differ from "
                f"those in {record.data_folder} when it began. {START_AFRESH}"
            )
        if migrate and record.format < FORMAT:
            read_first = tuple(sorted(listed)) if len(listed) < len(source.split.cases) else None
            self._write_record(record.model_copy(update={**self._list_data(record.plan), "read_first": read_first}))

    def _list_data(self, plan: Plan) -> dict[str, Any]:
        split = self._source.split
        return {
            "format": FORMAT,
            "data_digest": self._source.checksums.hash_data(self._source.dataset, split, plan),
            "train": tuple(case.name for case in split.train),
            "validation": tuple(case.name for case in split.validation),
        }

    def _write_record(self, record: RunRecord) -> None:
        if self.folder.cache.exists():  # stale: from another plan, or from format 1 (VOC boxes a pixel too small)
            shutil.rmtree(self.folder.cache)
        write_json(self.folder.record, record.model_dump(mode="json"))

    def _load_starting_weights(self, network: nn.Module) -> None:
        tensors = open_warm_start(self.job).load(network, self.plan, self.run.record.data)
        if self.job.ranks.is_main:
            write_json(self.folder.root / "init.json", {"format": 1, **tensors})

    def _should_compile(self) -> bool:
        if self.plan.compile and not can_compile(self.job.device):
            log.warning("The plan asks to compile the network, but PyTorch finds no compiler here. It runs uncompiled.")
            return False
        return self.plan.compile


def _find_differences(settings: dict[str, Any], record: RunRecord) -> dict[str, Any]:
    """Return the run's values for the settings that differ from its plan. Monitoring settings may differ."""
    planned = flatten_plan(record.plan)
    changed = changed_settings(record.plan, expand_axes(settings, record.data.dims))
    return {key: planned.get(key) for key in changed if key not in OBSERVER_KEYS}
