"""Decide how much of a time budget a run reserves for scoring its validation cases."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from segwright.data.splits.folds import FOLDS
from segwright.evaluation.evaluator import find_evaluator
from segwright.inference.task import TuningTime, build_task
from segwright.inference.window_planning import plan_windows
from segwright.logs import log
from segwright.metrics.intervals import MIN_INTERVAL_CASES
from segwright.planning.speed import measure_speed
from segwright.runs.run_folder import Run
from segwright.sampling.patches import Example

SCORING_TIME_FRACTION = 0.08  # the fraction of a time budget that scoring usually takes
_SHORT_BUDGET = 280  # seconds, for all folds together; with a longer budget, every case is always scored
_TINY_BUDGET = 45  # seconds; below this, every training step matters
_MAX_FRACTION = 0.3
_SAMPLE_FRACTION = 0.15
_TINY_BUDGET_FRACTION = 0.04
_OVERRUN_FRACTION = 0.25
_MIN_OVERRUN_SECONDS = 3.0
_MARGIN = 1.1
_STARTUP_SECONDS = 0.5  # to load the network, warm it up, and render a figure
_CASE_SECONDS = 0.015
_VOXEL_SECONDS = 2.5e-8  # per class and input voxel: reading, resampling back, writing and counting
_REPORT_SECONDS = 0.15
_SECONDS_TO_DRAW_A_VOLUME = 0.25
_SECONDS_TO_DRAW_A_VOXEL = 5e-8
_CASES_IN_FIGURES = 3


@dataclass(frozen=True)
class Scoring:
    """The time that a run has for its final scores."""

    deadline: float  # by `time.monotonic`
    seconds: float = 0.0  # the time that training must leave before the deadline
    overrun: float = math.inf  # the seconds allowed past the deadline, to score every case instead of a sample
    tuning: TuningTime = field(default_factory=TuningTime)  # the part of `seconds` that is for tuning the decoder

    def has_time(self, scored: int, left: int, durations: Sequence[float]) -> bool:
        """Return whether to score another case, given the seconds that each took so far."""
        each = fmean(durations[1:] or [max(durations[0] - _STARTUP_SECONDS, durations[0] / 10)]) if durations else 0
        spare = self.deadline - time.monotonic()
        return left * each <= spare + self.overrun or each <= spare + (
            self.overrun if scored < MIN_INTERVAL_CASES else 0
        )


def plan_scoring(run: Run, examples: Sequence[Example]) -> Scoring:
    """Return the time to reserve for scoring and reporting the fold, assuming that its cases resemble `examples`."""
    plan = run.plan
    data = run.record.data
    device = run.job.device
    cases = len(run.split.validation)
    finer = max(math.prod(plan.target_spacing) / math.prod(data.assumed_spacing), 1)
    voxels = fmean(math.prod(example.image.shape) for example in examples) * finer
    deadline = run.deadline - _REPORT_SECONDS
    if not plan.report.private:
        drawing = _SECONDS_TO_DRAW_A_VOXEL * voxels + (_SECONDS_TO_DRAW_A_VOLUME if data.dims == 3 else 0)
        deadline -= drawing * min(cases, _CASES_IN_FIGURES)
    budget = run.job.budget.seconds
    if not budget:
        return Scoring(deadline)
    speed = measure_speed(device, 1, plan.architecture(data), plan.precision)
    flops = fmean(plan_windows(example.image.shape, plan, data, "auto", device).flops for example in examples)
    evaluator = find_evaluator(plan.task)
    passes = (plan.planning.head(plan, data).outputs + 2) * (3 if evaluator.filters_components(plan) else 1)
    each = _CASE_SECONDS + speed.forward_seconds(flops * plan.final_cost_factor) + _VOXEL_SECONDS * voxels * passes
    seconds, overrun = reserved_seconds(each * _MARGIN, cases, budget, FOLDS if run.job.each_fold else 1)
    late = cases * each - seconds
    if overrun == math.inf and late > _OVERRUN_FRACTION * budget:
        log.info("Scoring the %d validation cases will take the run about %.0f s past its budget.", cases, late)
    tuning = build_task(plan, data).estimate_tuning(cases, voxels, budget)
    seconds += _STARTUP_SECONDS + tuning.search + tuning.decoding
    return Scoring(deadline - evaluator.summary_seconds, seconds, overrun, tuning)


def reserved_seconds(each: float, cases: int, budget: float, folds: int) -> tuple[float, float]:
    """Return the seconds to reserve for scoring, and the allowed overrun. `each` is the seconds per case."""
    maximum = _MAX_FRACTION * budget
    if budget * folds < _TINY_BUDGET:
        sample_seconds = min(MIN_INTERVAL_CASES * each, _SAMPLE_FRACTION * budget)
        return min(cases * each, max(sample_seconds, _TINY_BUDGET_FRACTION * budget)), _MIN_OVERRUN_SECONDS
    overrun = max(_OVERRUN_FRACTION * budget, _MIN_OVERRUN_SECONDS) if budget * folds < _SHORT_BUDGET else math.inf
    if cases * each <= maximum + overrun:
        return min(cases * each, maximum), overrun
    return min(max(MIN_INTERVAL_CASES * each, _SAMPLE_FRACTION * budget), maximum), overrun
