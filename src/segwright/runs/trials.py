"""Try a plan with a few real steps before it is final: for their time, their memory, and their results."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from segwright.data.case import Case
from segwright.data.reader import CaseReader
from segwright.engine.budget import pace_by_steps
from segwright.engine.devices import avoid_apple_gpu, confirm_device, is_out_of_memory
from segwright.engine.feed import TIMED_BATCHES
from segwright.engine.hardware import move_network
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report, Stop
from segwright.errors import TrainingError
from segwright.logs import silence_log
from segwright.methods.base import Setup
from segwright.planning.cache import Cache
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult, Resources
from segwright.tasks import find_task
from segwright.training.setup import seed_weights

_MAX_TIMINGS = 2
_MAX_CPU_TIME_FRACTION = 0.015  # of the budget, for one trial
_MAX_GPU_LOADING_FRACTION = 0.1
_MIN_TIMED_STEPS = 2
_MIN_TIMED_SECONDS = 0.15
_ROUNDING_OF_SLOWDOWN = 1.25  # a CPU's timings vary by less from minute to minute, and the estimate is steadier
_MEMORY_STEP = 0.9


@dataclass(frozen=True)
class Trials:
    """Runs plans on one training case, with a throw-away network and none of the methods."""

    reader: CaseReader
    case: Case
    data: DataProfile
    class_shares: Sequence[float]

    def fit(
        self,
        make_plan: Callable[[Resources], PlanResult],
        resources: Resources,
        device: torch.device,
        case_seconds: float,
    ) -> PlanResult:
        """Return the plan for the resources, corrected by what real steps take. A case takes `case_seconds` to load."""
        planned = make_plan(resources)
        timings = 0
        while timings < _MAX_TIMINGS and _is_worth_trying(planned, resources, case_seconds):
            try:
                seconds = self._time_step(planned.plan, resources, device)
            except TrainingError:  # it diverges, which the run itself reports
                break
            if seconds == math.inf:
                resources = replace(resources, memory_bytes=int(_MEMORY_STEP * planned.memory_bytes))
            elif resources.speed:
                slowdown = seconds * math.prod(m.cost_factors().time for m in planned.plan.methods.values())
                slowdown /= planned.step_seconds
                if not resources.is_gpu and 1 / _ROUNDING_OF_SLOWDOWN < slowdown < _ROUNDING_OF_SLOWDOWN:
                    break
                resources = replace(resources, slowdown=resources.slowdown * slowdown)
                timings += 1
            tried = _describe_step(planned.plan)
            planned = make_plan(resources)
            if _describe_step(planned.plan) == tried:
                break
        return planned

    def confirm(self, plan: Plan, device: torch.device) -> torch.device:
        """Return the device, or the CPU if an Apple GPU cannot make a step of the plan as the CPU does."""

        def compute_gradients(where: torch.device) -> Tensor:
            gradients = _Gradients()
            changes = {"precision": "fp32", "batch": min(plan.batch, 2)}
            self._run(plan.model_copy(update=changes), where, gradients)
            return gradients.values

        if plan.custom.network:
            return avoid_apple_gpu(device, "your own network")
        return confirm_device(device, compute_gradients)

    def _time_step(self, plan: Plan, resources: Resources, device: torch.device) -> float:
        """Return the seconds of one rank's step, or infinity if it takes more than its share of the memory."""
        clock = _Stopwatch(device)
        try:
            self._run(plan.model_copy(update={"batch": plan.batch // resources.ranks}), device, clock, resources.ranks)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return math.inf
        return math.inf if clock.peak_bytes > resources.memory_bytes else clock.seconds

    def _run(self, plan: Plan, device: torch.device, plugin: Plugin, ranks: int = 1) -> None:
        with tempfile.TemporaryDirectory() as folder, silence_log(True), seed_weights(0):
            example = Cache(Path(folder), self.reader, plan, self.data).example(self.case)
            training = find_task(plan.task).training(plan, self.data, 0, device)
            network = move_network(training.build_network(self.class_shares), device)
            setup = Setup(network, training.compute_loss, is_fixed=training.has_fixed_step and ranks == 1)
            phases = training.make_phases(setup, training.sample_patches([example], "trial", augment=True))
            phases = [replace(phase, start=0) for phase in phases]
            Loop(network, phases, [plugin], precision=plan.precision).run(pace_by_steps(10**6))


def _is_worth_trying(planned: PlanResult, resources: Resources, case_seconds: float) -> bool:
    if planned.plan.custom.network:  # it may be the very module that the user wants trained
        return False
    if resources.is_gpu:  # training reuses the kernels that a trial tunes
        return not resources.speed or case_seconds < _MAX_GPU_LOADING_FRACTION * resources.seconds
    seconds = case_seconds + max((1 + _MIN_TIMED_STEPS) * planned.step_seconds, _MIN_TIMED_SECONDS)
    return seconds < _MAX_CPU_TIME_FRACTION * resources.seconds


def _describe_step(plan: Plan) -> object:
    return plan.model_dump(include={"patch", "batch", "network", "encoder"})


class _Stopwatch(Plugin):
    """Times the steps after the first few, which tune kernels and start threads, and then stops the loop."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._warm_up = 1 if device.type == "cpu" else TIMED_BATCHES + 2
        self._began = 0.0
        self.seconds = 0.0
        self.peak_bytes = 0

    def after_step(self, loop: Loop, report: Report) -> Stop | None:
        steps = loop.step - self._warm_up
        is_over = steps >= _MIN_TIMED_STEPS and time.perf_counter() - self._began > _MIN_TIMED_SECONDS
        if steps == 0 or is_over:
            for update in report.updates.values():
                update.numbers.wait()
        if steps == 0:
            self._began = time.perf_counter()
        if not is_over:
            return None
        self.seconds = (time.perf_counter() - self._began) / steps
        if loop.device.type == "cuda":
            self.peak_bytes = torch.cuda.max_memory_allocated(loop.device)
        return Stop("timed")


class _Gradients(Plugin):
    """Keeps the gradients of the first update, and stops the loop after it."""

    values: Tensor

    def before_step(self, loop: Loop) -> None:
        for module in loop.model.modules():  # each device has its own random numbers for dropout
            module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)

    def before_update(self, loop: Loop, scale: float) -> None:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in loop.model.parameters()]
        self.values = torch.cat([gradient.flatten() for gradient in gradients])

    def after_step(self, loop: Loop, report: Report) -> Stop:
        if not all(parameter.isfinite().all() for parameter in loop.model.parameters()):
            raise TrainingError("the optimizer's step is not finite")
        return Stop("probed")
