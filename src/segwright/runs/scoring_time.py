"""Decide how much of a time budget a run keeps for scoring its validation cases."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from segwright.data.splits.folds import FOLDS
from segwright.engine.probe import convolution_rate
from segwright.evaluation.evaluator import find_evaluator
from segwright.inference.task import TuningTime, build_task
from segwright.inference.window_planning import plan_windows
from segwright.metrics.intervals import FEWEST_CASES
from segwright.planning.speed import Speed
from segwright.runs.run_folder import Run
from segwright.sampling.patches import Example

SHARE_OF_TIME = 0.08  # of a time budget, that scoring takes as a rule
_SHORT_BUDGET = 280  # seconds, for all folds together. Under a longer one, every case is scored whatever that takes
_SHORTEST_BUDGET = 45  # seconds: here each step counts for much
_MOST_SHARE = 0.3
_SHARE_FOR_A_SAMPLE = 0.15
_SHARE_OF_SHORTEST = 0.04
_MOST_OVERRUN_SHARE = 0.25
_LEAST_OVERRUN_SECONDS = 3.0
_MARGIN = 1.1
_SECONDS_AT_FIRST = 0.5  # to load the network, warm it up, and draw a picture
_SECONDS_A_CASE = 0.015
_SECONDS_A_SCORE = 2.5e-8  # one class at one input voxel: reading, the way back, writing and counting
_SECONDS_A_PAGE = 0.15
_SECONDS_TO_DRAW_A_VOLUME = 0.25
_SECONDS_TO_DRAW_A_VOXEL = 5e-8
_DRAWN_CASES = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    """The time that a run has for its final scores."""

    deadline: float  # by `time.monotonic`
    seconds: float = 0.0  # that training must leave before the deadline
    overrun: float = math.inf  # the seconds past the deadline that scoring every case, and not a sample, is worth
    tuning: TuningTime = field(default_factory=TuningTime)  # the part of `seconds` that is for tuning the decoder

    def has_time(self, scored: int, left: int, durations: Sequence[float]) -> bool:
        """Return whether to score another case, given the seconds that each took so far."""
        each = fmean(durations[1:] or [max(durations[0] - _SECONDS_AT_FIRST, durations[0] / 10)]) if durations else 0
        spare = self.deadline - time.monotonic()
        return left * each <= spare + self.overrun or each <= spare + (self.overrun if scored < FEWEST_CASES else 0)


def plan_scoring(run: Run, examples: Sequence[Example]) -> Scoring:
    """Return the time to keep for predicting the whole fold and for its report, if its cases are like the examples."""
    plan = run.plan
    data = run.record.data
    device = run.job.device
    cases = len(run.split.validation)
    finer = max(math.prod(plan.target_spacing) / math.prod(data.assumed_spacing), 1)
    voxels = fmean(math.prod(example.image.shape) for example in examples) * finer
    deadline = run.deadline - _SECONDS_A_PAGE
    if not plan.report.private:
        drawing = _SECONDS_TO_DRAW_A_VOXEL * voxels + (_SECONDS_TO_DRAW_A_VOLUME if data.dims == 3 else 0)
        deadline -= drawing * min(cases, _DRAWN_CASES)
    budget = run.job.budget.seconds
    if not budget:
        return Scoring(deadline)
    speed = Speed(convolution_rate(device, plan.precision))
    flops = fmean(plan_windows(example.image.shape, plan, data, "auto", device).flops for example in examples)
    evaluator = find_evaluator(plan.task)
    passes = (plan.planning.head(plan, data).outputs + 2) * (3 if evaluator.filters_components(plan) else 1)
    each = _SECONDS_A_CASE + speed.forward_seconds(flops * plan.final_cost_factor) + _SECONDS_A_SCORE * voxels * passes
    seconds, overrun = reserved_seconds(each * _MARGIN, cases, budget, FOLDS if run.job.each_fold else 1)
    late = cases * each - seconds
    if overrun == math.inf and late > _MOST_OVERRUN_SHARE * budget:
        log.info("Scoring the %d validation cases will take the run about %.0f s past its budget.", cases, late)
    tuning = build_task(plan, data).estimate_tuning(cases, voxels, budget)
    seconds += _SECONDS_AT_FIRST + tuning.search + tuning.decoding
    return Scoring(deadline - evaluator.summary_seconds, seconds, overrun, tuning)


def reserved_seconds(each: float, cases: int, budget: float, folds: int) -> tuple[float, float]:
    """Return the seconds of a fold's budget to keep for scoring, and those by which it may be overrun."""
    most = _MOST_SHARE * budget
    if budget * folds < _SHORTEST_BUDGET:
        for_a_few = min(FEWEST_CASES * each, _SHARE_FOR_A_SAMPLE * budget)
        return min(cases * each, max(for_a_few, _SHARE_OF_SHORTEST * budget)), _LEAST_OVERRUN_SECONDS
    overrun = max(_MOST_OVERRUN_SHARE * budget, _LEAST_OVERRUN_SECONDS) if budget * folds < _SHORT_BUDGET else math.inf
    if cases * each <= most + overrun:
        return min(cases * each, most), overrun
    return min(max(FEWEST_CASES * each, _SHARE_FOR_A_SAMPLE * budget), most), overrun
