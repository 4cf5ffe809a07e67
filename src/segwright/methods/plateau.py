"""Cuts the learning rate when a loss or metric stops improving. The schedule still applies on top."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from segwright.engine.loop import Loop
from segwright.engine.protocols import Report, Restart
from segwright.logs import log
from segwright.methods.base import Method, Setup
from segwright.methods.monitoring import MonitorConfig, MonitoringPlugin


class Plateau(Method, MonitorConfig):
    """Cuts the schedule's rate by `factor` at each plateau. Patience, cooldown and smoothing count validations."""

    apply_order = 70
    keeps_step_fixed = True
    validations = 25
    factor: float = Field(default=0.5, gt=0, lt=1)
    patience: PositiveInt = 5
    delta: NonNegativeFloat = 1e-4
    smoothing: PositiveInt = 5
    cooldown: NonNegativeInt = 0
    floor: NonNegativeFloat = 1e-8

    def applied(self, setup: Setup) -> Setup:
        return replace(setup, plugins=(*setup.plugins, _PlateauPlugin(self, setup)))

    @staticmethod
    def initial_state() -> dict[str, Any]:
        """Return the state before the first validation."""
        return {"recent": [], "best": None, "wait": 0, "cool": 0, "scale": 1.0}

    def update(self, state: dict[str, Any], value: float, rate: float) -> bool:
        """Add a value, where lower is better, to the state. Return whether the state's `scale` was reduced."""
        state["recent"] = [*state["recent"], value][-self.smoothing :]
        if state["cool"]:
            state.update(cool=state["cool"] - 1, wait=0)
        if state["best"] is None or fmean(state["recent"]) < state["best"] - self.delta:
            state.update(best=fmean(state["recent"]), wait=0)
        elif not state["cool"]:
            state["wait"] += 1
            if state["wait"] >= self.patience and rate > self.floor:
                state.update(scale=state["scale"] * self.factor, cool=self.cooldown, wait=0)
                return True
        return False

    def scale_rate(self, rate: float, scale: float) -> float:
        """Return the rate times the scale, but not below the floor."""
        return max(rate * scale, min(rate, self.floor))


class _PlateauPlugin(MonitoringPlugin):
    def __init__(self, config: Plateau, setup: Setup) -> None:
        super().__init__(config, setup)
        self.state.update(config.initial_state())

    def restarted(self, loop: Loop, request: Restart) -> None:
        self.state.update(self.config.initial_state())

    def rate(self, loop: Loop, planned: float, base: float) -> float:
        return self.config.scale_rate(planned, self.state["scale"])

    def after_step(self, loop: Loop, report: Report) -> None:
        value = self.read_value(report)
        rate = max(update.lr for update in report.updates.values())
        if value is not None and self.config.update(self.state, value, rate):
            message = "Step %d: %s has stalled, so the rate is cut to %.3g of the schedule's."
            log.info(message, loop.step, self.config.monitor, self.state["scale"])
