"""Run pre-training: plan and check the stages, and train any that are unfinished or have a larger budget."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from segwright.choices import flatten_settings
from segwright.engine.devices import describe_device
from segwright.engine.hardware import fastest_precision
from segwright.engine.probe import measure_convolution_flops
from segwright.errors import Faults, InputError, format_list
from segwright.interop.hub import read_vit_settings
from segwright.logs import log
from segwright.planning.settings import OBSERVER_KEYS
from segwright.pretraining.config import StageConfig, open_sources, read_config
from segwright.pretraining.plan import FIELDS, Pretraining, choose_plan
from segwright.pretraining.report import write_results
from segwright.pretraining.sources import Source
from segwright.pretraining.stage import StageGroup
from segwright.pretraining.store import Record, Stage, Store
from segwright.runs.job import Job, distributed_context
from segwright.runs.run_folder import START_AFRESH
from segwright.runs.trainer import Trainer, training_context
from segwright.storage.checkpoint import read_record
from segwright.storage.hub import fetch_file
from segwright.storage.text import read_json, read_text
from segwright.texts.vocabulary import Vocabulary
from segwright.training.setup import build_methods
from segwright.version import __version__

_OUTPUTS = ("run.json", "stages", "stages.json", "report.html", "cache")


def run_pretraining(job: Job, path: Path, settings: Mapping[str, Any], *, quiet: bool) -> dict[str, Any]:
    """Train the stages of the config in `job.data`, which `settings` override. Only rank 0 returns results."""
    stages, settings = read_config(job.data[0], settings)
    job = replace(job, verb="pretrain", settings=settings | job.settings)
    build_methods(job.settings, "pre-training")  # refuse unsupported methods before any data is read
    with distributed_context(job, path) as job:
        _train_stages(job, stages, Store(path), quiet=quiet)
        return read_json(Store(path).losses) if job.ranks.is_main else {}


def _train_stages(job: Job, stages: Sequence[StageConfig], store: Store, *, quiet: bool) -> None:
    ranks = job.ranks
    record = store.read()
    if record and store.count_begun(record):
        _require_same_job(job, stages, store, record)
        if _is_finished(job, stages, store, record):
            log.info("%s is finished already. A larger budget or another stage would continue it.", store.root)
            return
    sources = open_sources(stages)
    if record:
        for index in range(store.count_begun(record)):
            sources[index] = sources[index].restore_samples(record.stages[index].digest)
    ranks.wait()  # every rank must read the folder before rank 0 changes it
    with training_context(job, store.run):
        if ranks.is_main:
            store.write(_update_record(job, stages, sources, store))
        ranks.wait()
        record = store.read()
        assert record
        plan = record.plan
        log.info("Plan: the %s %s, %d samples a step.", plan.preset, plan.network, plan.batch)
        log.info("Device: %s, %s.", describe_device(job.device), plan.precision)
        versions = f"Segwright {__version__}, PyTorch {torch.__version__}"
        facts = {"Command": job.command(private=False), "Versions": versions}
        pending = store.find_pending(record, job.budget)
        began = job.began
        for indices in pending or record.groups[-1:]:  # with none pending, only the report is missing
            budget = store.share_budget(record, indices, job.budget)
            stage_job = replace(job, budget=budget, seed=record.seed + indices.start, began=began)
            group = StageGroup(stage_job, store, record, sources, indices)
            if pending:
                group.make_resumable()
                Trainer(group, quiet=quiet).train()
            if ranks.is_main:
                write_results(group, facts)
            ranks.wait()
            began = time.monotonic()
        if ranks.is_main:
            shutil.rmtree(store.run.cache, ignore_errors=True)


def _is_finished(job: Job, stages: Sequence[StageConfig], store: Store, record: Record) -> bool:
    """Return whether every stage is trained and reported, so that the data need not be opened."""
    sources = [(str(stage.data.resolve()), stage.field) for stage in stages]
    if sources != [(stage.data, stage.field) for stage in record.stages] or store.find_pending(record, job.budget):
        return False
    finished = store.final(record.groups[-1]).stat().st_mtime
    return store.losses.exists() and store.run.report.exists() and store.run.report.stat().st_mtime >= finished


def _require_same_job(job: Job, configs: Sequence[StageConfig], store: Store, record: Record) -> None:
    """Refuse settings or a seed that differ from the run's, and a config that does not start with the run's stages."""
    recorded = record.settings | flatten_settings(record.plan.model_dump(mode="json"))
    changed = record.settings.keys() - job.settings.keys()
    for key, value in job.settings.items():
        if value not in (recorded.get(key), record.settings.get(key, recorded.get(key))):
            changed.add(key)
    changed -= OBSERVER_KEYS
    if changed or job.seed != record.seed:
        listed = format_list(f"{key}={recorded.get(key, 'unset')}" for key in sorted(changed))
        listed = listed or f"the seed {record.seed}"
        raise InputError(f"{store.root}: holds a run with {listed}. To continue it, give the same. {START_AFRESH}")
    begun = [stage.name for stage in record.stages[: store.count_begun(record)]]
    names = [config.name for config in configs]
    if begun != (names if record.plan.joint else names[: len(begun)]):
        rule = "A joint run takes no others" if record.plan.joint else "They must come first, in that order"
        raise InputError(f"{store.root}: holds the stages {format_list(begun, 12)}. {rule}. {START_AFRESH}")


def _update_record(job: Job, configs: Sequence[StageConfig], sources: Sequence[Source], store: Store) -> Record:
    """Return the run's record, with the config's new stages appended to the stages that have started."""
    record = store.read()
    existing = [name for name in _OUTPUTS if (store.root / name).exists()]
    if record is None and existing:
        raise InputError(f"{store.root}: is no pre-training run, and holds {format_list(existing)}. {START_AFRESH}")
    begun = store.count_begun(record) if record else 0
    if record is None or not begun:
        record = Record(release=__version__, seed=job.seed, settings=job.settings, plan=_plan(job, sources), stages=())
    finished = sum(map(len, store.finished(record)))
    # New stages join an unfinished round and share its time budget. Otherwise they start a new round.
    round_number = finished
    if finished < len(record.stages) and (finished < begun or record.stages[finished].budget == job.budget):
        round_number = record.stages[finished].round
    stages = list(record.stages[:begun])
    for config, source in zip(configs[begun:], sources[begun:], strict=True):
        if len(source.samples) == 1:
            log.warning("The stage %s has one sample, so its loss is measured on what it trains on.", config.name)
        stage = Stage(
            name=config.name,
            kind=source.kind,
            data=str(config.data.resolve()),
            field=config.field,
            samples=len(source.samples),
            digest=source.digest(),
            held_out=source.checksums(source.held_out()),
            round=round_number,
            budget=job.budget,
        )
        stages.append(stage)
        if record.plan.network == "unet" and (stage.kind == "text" or stage.kind != stages[0].kind):
            raise InputError(f"The stage {stage.name}: a U-Net takes only 2D or only 3D images. Use the transformer.")
    record = record.model_copy(update={"stages": tuple(stages)})
    _require_same_data(job, sources, store, record)
    first_text = next((index for index, stage in enumerate(stages) if stage.kind == "text"), -1)
    return _add_vocabulary(record, sources[first_text]) if first_text >= begun else record


def _plan(job: Job, sources: Sequence[Source]) -> Pretraining:
    settings = {key: value for key, value in job.settings.items() if key in FIELDS}
    inherited = read_vit_settings(settings["init"]) if settings.get("init") else {}
    for key, value in inherited.items():
        if settings.get(key, value) != value and "size" not in key:
            raise InputError(f"init keeps the model's architecture, so {key} cannot be set. Leave it out.")
    precision = settings.get("precision", fastest_precision(job.device))
    flops = 0.0
    if job.budget.seconds:
        flops = measure_convolution_flops(job.device, precision) * job.ranks.world * job.budget.seconds / len(sources)
    kinds = {source.kind for source in sources}
    return choose_plan(inherited | settings, kinds, precision, job.ranks.world, steps=job.budget.steps, flops=flops)


def _require_same_data(job: Job, sources: Sequence[Source], store: Store, record: Record) -> None:
    """Refuse changed data. An unfinished stage needs all its samples, a finished stage its buffer and held-out set."""
    faults = Faults()
    pending = store.find_pending(record, job.budget)
    for group in record.groups:
        folder = store.folder(group)
        if not folder.has_begun:
            continue
        for index in group:
            stage = record.stages[index]
            source = sources[index]
            where = f"The stage {stage.name}: {source.path}:"
            if group not in pending:
                needed = stage.held_out | read_record(folder.final)["buffer"]
                lost = [key for key, checksum in source.checksums(list(needed)).items() if checksum != needed[key]]
                if lost:
                    what = f"{len(lost)} text(s)" if source.kind == "text" else format_list(lost)
                    remedy = "Put them back, or give their new place."
                    faults.append(f"{where} has lost or changed {what}, of its buffer and held-out samples. {remedy}")
            elif not source.has_digest(stage.digest):
                remedy = f"Put them back. To begin only this stage again, delete {folder.root}."
                faults.append(f"{where} holds other samples than when the stage began. {remedy}")
    faults.refuse()


def _add_vocabulary(record: Record, source: Source) -> Record:
    """Return the record with the tokenizer that the plan names, or with one learnt from the source's training texts."""
    plan = record.plan
    if plan.tokenizer:
        vocabulary = Vocabulary(read_text(fetch_file(plan.tokenizer, "tokenizer.json")))
    else:
        ids = sorted(source.samples.keys() - set(source.held_out()) or source.samples)
        vocabulary = Vocabulary.learn([str(source.samples[key]) for key in ids], plan.transformer.vocabulary)
    plan = plan.model_copy(update={"transformer": plan.transformer.model_copy(update={"vocabulary": vocabulary.size})})
    return record.model_copy(update={"plan": plan, "tokenizer": vocabulary.stored})
