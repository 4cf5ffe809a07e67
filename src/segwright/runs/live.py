"""Training that goes on while its labels are drawn. It is the usual plan and loop, without a budget or a folder."""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from segwright.data.case import Case
from segwright.data.scribbles import IGNORED
from segwright.engine.hardware import keep_freed_memory, move_network
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report, Stop
from segwright.engine.schedules import Schedule
from segwright.inference.building import build_model
from segwright.inference.model import Model
from segwright.logs import silence_log
from segwright.methods.averaging import Averager
from segwright.methods.base import Setup
from segwright.methods.ema import Ema
from segwright.planning.cache import Cache
from segwright.runs.job import Job
from segwright.runs.opening import Source, open_source
from segwright.runs.preparation import prepare
from segwright.sampling.patches import Example
from segwright.storage.checkpoint import Checkpoint
from segwright.tasks import find_task
from segwright.training.setup import apply_methods, seed_weights
from segwright.version import __version__

PLANNED_STEPS = 240
"""The budget that the plan is made for, so that its steps are quick."""
_RATE_FACTOR = 0.5  # the learning rate never falls, so it is lower than a run's highest
_CRF_FACTOR = 0.4  # at its full weight, it holds a wrong region together against the stroke that corrects it
_AVERAGE = Ema(enabled=True, decay=0.9)  # over few steps, so that a correction shows at once
_LAST_PROGRESS = 0.99
_FOCUS_STEPS = 40  # for which half of the patches lie on the newest strokes

_Stamps = dict[str, tuple[int, int, int]]


class LiveRun:
    """A network that follows a data set's labels as they change. It begins anew if the classes do."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._scratch = TemporaryDirectory(prefix="segwright-")
        self._loop: Loop | None = None
        self._timer = _Timer()
        self._stamps: _Stamps = {}
        self._cases: dict[str, Example] = {}
        self._examples: list[Example] = []
        self._focus_until = 0
        self._values: dict[str, set[int]] = {}

    @property
    def steps(self) -> int:
        return self._loop.step if self._loop else 0

    def train(self, seconds: float) -> Model:
        """Read the labels that have changed, train until `seconds` have passed, and return the model so far."""
        self._timer.deadline = time.monotonic() + seconds
        with silence_log(self._loop is not None):
            self._read_changes(open_source(self._job))
        assert self._loop
        if self._loop.step > self._focus_until:
            self._examples[:] = self._cases.values()
        self._loop.run(lambda step: min(step / PLANNED_STEPS, _LAST_PROGRESS))
        return build_model(self.checkpoint(), self._job.device)

    def checkpoint(self) -> Checkpoint:
        """Return the model so far, as a model file holds it."""
        assert self._loop
        average = next(plugin for plugin in reversed(self._loop.plugins) if isinstance(plugin, Averager))
        weights = {f"model/{name}": tensor.to("cpu", copy=True) for name, tensor in average.tensors.items()}
        return Checkpoint({**self._record, "step": self._loop.step, "structure": {}}, weights)

    def _read_changes(self, source: Source) -> None:
        cases = {case.name: case for case in source.split.train}
        stamps = {name: _stamp(case) for name, case in cases.items()}
        changed = [case for name, case in cases.items() if stamps[name] != self._stamps.get(name)]
        values = {name: self._values.get(name, set()) for name in cases}
        values |= {case.name: source.reader.label_values(case) for case in changed}
        has_other_classes = {IGNORED}.union(*values.values()) != {IGNORED}.union(*self._values.values())
        if self._loop is None or has_other_classes or source.reader.task != self._plan.task:
            self._begin(source)
            changed = list(cases.values())
        self._values = values
        source.reader.set_reading(self._data.reading)
        cache = Cache(Path(self._scratch.name), source.reader, self._plan, self._data)
        focused = []
        for case in changed:
            earlier = self._cases.get(case.name)
            before = np.array(earlier.label.array) if earlier else None
            cache.forget(case)
            example = cache.example(case)
            self._cases[case.name] = example
            differences = np.argwhere(example.label.array[0] != before[0]) if before is not None else None
            focused.append(example if differences is None else replace(example, foreground=[differences]))
        self._cases = {name: self._cases[name] for name in cases}
        if stamps != self._stamps:
            focused = [example for example in focused if all(map(len, example.foreground))]
            self._examples[:] = [*self._cases.values(), *focused * (len(cases) // max(len(focused), 1))]
            self._focus_until = self.steps + _FOCUS_STEPS
        self._stamps = stamps

    def _begin(self, source: Source) -> None:
        keep_freed_memory()
        prepared = prepare(source)
        job = self._job = prepared.source.job
        planned = prepared.planned.plan
        optimizer = planned.optimizer.model_copy(update={"lr": _RATE_FACTOR * planned.optimizer.lr})
        crf = planned.gated_crf.model_copy(update={"weight": _CRF_FACTOR * planned.gated_crf.weight})
        schedule = Schedule(name="constant", warmup=0.02)
        changes = {"optimizer": optimizer, "schedule": schedule, "ema": _AVERAGE, "gated_crf": crf}
        plan = self._plan = planned.model_copy(update=changes)
        data = self._data = prepared.fingerprint.data.model_copy(update={"provenance": None})
        self._record: dict[str, Any] = {"release": __version__, "task": plan.task}
        self._record |= {"plan": plan.model_dump(mode="json"), "data": data.model_dump(mode="json")}
        self._cases = {}

        training = find_task(plan.task).training(plan, data, job.seed, job.device)
        with seed_weights(job.seed):
            network = training.build_network(prepared.fingerprint.shares.tolist())
            plan.architecture(data).load_pretrained(network)
            setup = Setup(network, training.compute_loss, has_exclusive_classes=training.has_exclusive_classes)
            setup = apply_methods(setup, plan.methods, has_classes=training.classes is not None)
        phases = training.make_phases(setup, training.sample_patches(self._examples, "training", augment=True))
        network = move_network(setup.network, job.device)
        self._loop = Loop(network, phases, [*setup.plugins, self._timer], seed=job.seed, precision=plan.precision)


class _Timer(Plugin):
    deadline = 0.0

    def after_step(self, loop: Loop, report: Report) -> Stop | None:
        return Stop("the time is up", finished=False) if time.monotonic() + report.seconds > self.deadline else None


def _stamp(case: Case) -> tuple[int, int, int]:
    status = case.label.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
