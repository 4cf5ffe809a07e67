from types import SimpleNamespace

import pytest
import torch

from segwright.engine import probe


def rate(monkeypatch, busy_for):
    """On a clock that only the passes move. Each takes 15 ms, or twice that while the machine is busy."""
    clock = [0.0]

    def seconds_of(layer, x, precision, tries):
        taken = []
        for _ in range(tries):
            taken.append(0.03 if clock[0] < busy_for else 0.015)
            clock[0] += taken[-1]
        return min(taken)

    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(probe, "time_layer", seconds_of)
    return probe.measure_convolution_flops.__wrapped__(torch.device("cpu"), "fp32")


@pytest.mark.parametrize(("busy_for", "share"), [(0.4, 1), (60, 0.5)])
def test_a_busy_moment_does_not_lower_the_rate_but_a_busy_machine_does(monkeypatch, busy_for, share):
    assert rate(monkeypatch, busy_for) == pytest.approx(share * rate(monkeypatch, 0))
