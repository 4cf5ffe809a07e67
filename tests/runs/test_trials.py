"""Real steps correct the planner's estimate before a plan is final."""

import pytest
import toy

from segwright.planning.speed import Speed
from segwright.runs import preparation
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.trials import Trials


@pytest.fixture
def plan(tmp_path, monkeypatch):
    data = toy.pictures(tmp_path, shape=(300, 300))
    monkeypatch.setattr(preparation, "measure_speed", lambda *_: Speed(1e12))

    def make_plan(**budget):
        return preparation.prepare(open_source(Job.create(data, device="cpu", **budget))).planned

    return make_plan


def test_steps_that_are_slower_than_estimated_give_a_smaller_plan(plan, monkeypatch):
    monkeypatch.setattr(Trials, "_time_step", lambda *_: 0.02)
    fast = plan(duration="2m")
    monkeypatch.setattr(Trials, "_time_step", lambda *_: 0.6)
    slow = plan(duration="2m")
    assert slow.plan.patch < fast.plan.patch
    assert slow.step_seconds == pytest.approx(0.6, rel=0.5)


def test_no_step_is_timed_under_a_budget_of_steps_or_of_a_few_seconds(plan, monkeypatch):
    timed = []
    time_step = Trials._time_step
    monkeypatch.setattr(Trials, "_time_step", lambda *given: timed.append(time_step(*given)) or 0.02)
    plan(steps=1000)
    plan(duration="5s")
    assert not timed
    plan(duration="2m")
    assert 0 < timed[0] < 60
