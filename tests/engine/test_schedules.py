import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from segwright import InputError
from segwright.engine.budget import MIN_STEPS, Budget, pace_by_clock, parse_duration
from segwright.engine.schedules import Schedule


def test_poly():
    schedule = Schedule(name="poly", warmup=0)
    rates = [0.01 * schedule.factor(t / 1000) for t in (0, 500, 1000, 1010)]
    assert rates == pytest.approx([0.01, 0.005358867, 0, 0], abs=1e-9)


def test_warm_up_cosine():
    schedule = Schedule(name="cosine", warmup=0.01, warmup_from=0.001)
    rates = [0.04 * schedule.factor(t / 100_000) for t in (0, 500, 1000, 50_000)]
    assert rates == pytest.approx([4e-5, 0.020018765, 0.039990131, 0.02], abs=1e-9)


def test_multistep():
    schedule = Schedule(name="multistep", warmup=0)
    assert [schedule.factor(t / 40_000) for t in (29_999, 30_000, 35_000)] == pytest.approx([1, 0.1, 0.01])


def test_trapezoid():
    assert [Schedule().factor(p) for p in (0, 0.04, 0.3, 0.65, 1)] == pytest.approx([0.1, 1, 1, 0.5, 0])


def test_the_clock_paces_a_run_from_where_it_stood_once_its_slow_first_step_is_over(monkeypatch):
    moments = iter([0, 10, 15, 20, 99])
    monkeypatch.setattr("segwright.engine.budget.time", SimpleNamespace(monotonic=lambda: next(moments)))
    pace = pace_by_clock(20, progress=0.5)
    assert [pace(step) for step in range(100, 105)] == [0.5, 0.5, 0.75, 1, 1]


def test_a_spent_budget_still_buys_a_whole_short_schedule():
    pace = pace_by_clock(time.monotonic() - 4)
    assert [pace(step) for step in (0, MIN_STEPS // 2, MIN_STEPS)] == [0, 0.5, 1]


@pytest.mark.parametrize("given", ["90s", "1.5m", "1m30s", " 1 min 30 sec", "0.025H", 90, timedelta(seconds=90)])
def test_durations(given):
    assert parse_duration(given) == pytest.approx(90)


@pytest.mark.parametrize("given", ["10", "", "soon", "-5s", "0s", "1:30", "10ms", float("nan")])
def test_an_unclear_duration_is_refused(given):
    with pytest.raises(InputError, match="60s, 10m"):
        parse_duration(given)


def test_a_budget_is_time_or_steps():
    assert Budget.of(None, None) == Budget(seconds=600)
    with pytest.raises(InputError, match="Both"):
        Budget.of("1m", 10)
