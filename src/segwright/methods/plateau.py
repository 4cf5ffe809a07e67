"""Plateau: cuts the learning rate when a loss or metric stops improving. The schedule still applies on top."""

import logging
from dataclasses import replace
from statistics import fmean
from typing import ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.engine.watching import Watch, Watcher
from segwright.methods.protocols import Method, Setup

log = logging.getLogger(__name__)


class Plateau(Method, Watch):
    """Patience, cooldown and smoothing count validations."""

    validations: ClassVar[int] = 25
    factor: float = Field(default=0.5, gt=0, lt=1)
    patience: PositiveInt = 5
    delta: NonNegativeFloat = 1e-4
    smoothing: PositiveInt = 5
    cooldown: NonNegativeInt = 0
    floor: NonNegativeFloat = 1e-8

    def applied(self, setup: Setup) -> Setup:
        return replace(setup, plugins=(*setup.plugins, _Cutter(self, setup)))


class _Cutter(Plugin):
    name = "plateau"

    def __init__(self, config: Plateau, setup: Setup) -> None:
        super().__init__()
        self.state.update(recent=[], best=None, wait=0, cool=0, scale=1.0)
        self._config, self._watcher = config, Watcher(config, self.name, setup.metrics, self.state)

    def rate(self, loop: Loop, planned: float, base: float) -> float:
        return max(planned * self.state["scale"], min(planned, self._config.floor))

    def after_step(self, loop: Loop, report: Report) -> None:
        if (value := self._watcher.value(report)) is None:
            return
        config, state = self._config, self.state
        state["recent"] = [*state["recent"], value][-config.smoothing :]
        if state["cool"]:
            state.update(cool=state["cool"] - 1, wait=0)
        if state["best"] is None or fmean(state["recent"]) < state["best"] - config.delta:
            state.update(best=fmean(state["recent"]), wait=0)
        elif not state["cool"]:
            state["wait"] += 1
            if state["wait"] >= config.patience and any(u.lr > config.floor for u in report.updates.values()):
                state.update(scale=state["scale"] * config.factor, cool=config.cooldown, wait=0)
                cut = f"the rate is cut to {state['scale']:.3g} of the schedule's"
                log.info("%s", f"Step {loop.step}: {config.monitor} has stalled, so {cut}.")
