"""Run pre-training: train each stage that is not finished, and continue the last one under a larger budget."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from segwright.engine.budget import Budget
from segwright.engine.hardware import describe_device
from segwright.engine.validation import Validation
from segwright.errors import format_list
from segwright.inference.checkpoints import checkpoint_path
from segwright.metrics.scores import Scores
from segwright.planning.observers import TensorBoardConfig
from segwright.pretraining.config import StageConfig, open_sources
from segwright.pretraining.plan import Pretraining
from segwright.pretraining.recording import require_same_job, update_record
from segwright.pretraining.report import write_results
from segwright.pretraining.stage import StageGroup
from segwright.pretraining.store import Record, Store
from segwright.runs.experiment import Components, Experiment
from segwright.runs.job import Job
from segwright.runs.methods import build_methods, plan_validation, read_section
from segwright.runs.run_folder import RunFolder
from segwright.runs.trainer import Trainer, hold_folder
from segwright.storage.checkpoint import Checkpoint, read_checkpoint, read_record
from segwright.storage.paths import strip_folders
from segwright.storage.text import read_json
from segwright.training.setup import apply_methods, make_phase, seed_weights
from segwright.version import __version__

_SECONDS_TO_CLOSE = 1.5  # saving a stage, and the report
log = logging.getLogger(__name__)


def run_pretraining(job: Job, stages: Sequence[StageConfig], path: Path, *, quiet: bool) -> dict[str, Any]:
    """Train the stages in turn, and return what `stages.json` holds. On ranks but the first, that is empty."""
    store = Store(path)
    ranks = job.ranks
    record = store.read()
    if record and store.count_begun(record):
        require_same_job(job, stages, store, record)
        if _is_finished(job, stages, store, record):
            log.info("%s is finished already. A larger budget or another stage would continue it.", path)
            return read_json(store.losses) if ranks.writes else {}
    sources = open_sources(stages)
    if record:
        for index in range(store.count_begun(record)):
            sources[index] = sources[index].restore_samples(record.stages[index].digest)
    ranks.wait()  # all have read the folder before the first changes it
    with hold_folder(job, RunFolder(path, store.record)):
        if ranks.writes:
            store.write(update_record(job, stages, sources, store))
        ranks.wait()
        record = store.read()
        assert record
        plan = record.plan
        log.info("Plan: the %s %s, %d samples a step.", plan.preset, plan.network, plan.batch)
        log.info("Device: %s, %s.", describe_device(job.device), plan.precision)
        facts = {
            "Command": strip_folders(job.command(private=False)),
            "Versions": f"Segwright {__version__}, PyTorch {torch.__version__}",
        }
        pending = store.find_pending(record, job.budget)
        for indices in pending:
            stage_job = replace(
                job,
                budget=store.share_budget(record, indices, job.budget),
                seed=record.seed + indices.start,
                began=job.began if indices == pending[0] else time.monotonic(),
            )
            group = StageGroup(store, record, sources, indices, job.device)
            Trainer(StageExperiment(stage_job, group, facts), quiet=quiet).train()
            ranks.wait()
        if not ranks.writes:
            return {}
        if not pending:
            write_results(StageGroup(store, record, sources, record.groups[-1], job.device), facts)
        shutil.rmtree(store.cache, ignore_errors=True)
        return read_json(store.losses)


def _is_finished(job: Job, stages: Sequence[StageConfig], store: Store, record: Record) -> bool:
    """Return whether all is trained and reported, so that the data need not even be opened."""
    sources = [(str(stage.data.resolve()), stage.field) for stage in stages]
    if sources != [(stage.data, stage.field) for stage in record.stages] or store.find_pending(record, job.budget):
        return False
    report = RunFolder(store.root).report
    finished = store.final(record.groups[-1]).stat().st_mtime
    return store.losses.exists() and report.exists() and report.stat().st_mtime >= finished


class StageExperiment(Experiment):
    """One stage of pre-training, or in joint training all of them. `facts` go into the report."""

    def __init__(self, job: Job, group: StageGroup, facts: Mapping[str, str]) -> None:
        super().__init__(job, group.store.folder(group.stages))
        self._group = group
        self._facts = facts
        if job.ranks.writes and self.folder.final.exists() and not checkpoint_path(self.folder.root, "latest").exists():
            self._make_final_resumable()

    @property
    def plan(self) -> Pretraining:
        tensorboard = TensorBoardConfig(**read_section(self.job.settings, "tensorboard"))
        return self._group.record.plan.model_copy(update={"tensorboard": tensorboard})

    def begin(self) -> None:
        """Do nothing, since all stages are planned and recorded together."""

    def check_resumable(self, *, is_finished: bool) -> None:
        """Do nothing, since all stages are checked together, before any trains."""

    def build(self, *, is_resumed: bool) -> Components:
        group = self._group
        record = group.record
        stages = (record.stages[index] for index in group.stages)
        log.info("%s", f"Stage {format_list((f'{s.name} ({s.kind}, {s.samples} samples)' for s in stages), 12)}:")
        methods = build_methods(self.job.settings, "pre-training")
        validation = plan_validation(self.job.settings, methods)
        with seed_weights(self.job.seed):
            setup = replace(group.make_setup(), seed=self.job.seed, validations=validation.times)
            setup = apply_methods(replace(setup, is_timed=bool(self.job.budget.seconds)), methods, has_classes=False)
        stream = group.sample_training()
        plugins = []
        if methods or self.job.own.plugins or read_section(self.job.settings, "validation"):  # none else would use it
            plugins.append(Validation(validation, group.sample_validation(), group.compute_held_out_loss, None, ()))
        plan = record.plan.model_dump(mode="json")
        plan |= {key: strip_folders(plan[key]) for key in ("init", "tokenizer") if plan[key]}
        kinds = record.kinds(group.stages)
        return Components(
            setup=setup,
            stream=stream,
            phases=[make_phase(setup, stream, record.plan)],
            plugins=plugins,
            record={
                "task": "pretrain",
                "plan": plan,
                "kinds": kinds,
                "tokenizer": record.tokenizer if "text" in kinds else None,
            },
            deadline=self.job.deadline - _SECONDS_TO_CLOSE,
        )

    def describe_final(self, network: Any) -> Mapping[str, Any]:
        return {
            "losses": self._group.measure_losses(network.state_dict()),
            "buffer": self._group.choose_buffer(network),
            "seconds": self.job.elapsed(),
        }

    def score(self) -> Scores:
        checkpoint_path(self.folder.root, "previous").unlink(missing_ok=True)
        if self._group.stages != self._group.record.groups[-1]:  # only the last stage can be continued
            checkpoint_path(self.folder.root, "latest").unlink(missing_ok=True)
        return dict(read_record(self.folder.final)["losses"])

    def write_report(self, scores: Scores) -> None:
        write_results(self._group, self._facts)

    def read_budget(self, checkpoint: Checkpoint) -> Budget:
        return self._group.store.read_budget(self._group.record, self._group.stages, checkpoint.record)

    def _make_final_resumable(self) -> None:
        """Let a stage that kept only its final weights continue from them, with a fresh optimizer."""
        final = read_checkpoint(self.folder.final)
        state = {"progress": 1.0, "skipped": {}, "plugins": {}}
        Checkpoint({**final.record, **state}, final.tensors).write(checkpoint_path(self.folder.root, "latest"))
