"""Ends the run when a loss or metric stops improving."""

from dataclasses import replace

from pydantic import NonNegativeFloat, PositiveInt

from segwright.engine.loop import Loop
from segwright.engine.protocols import Report, Stop
from segwright.logs import log
from segwright.methods.base import Method, Setup
from segwright.methods.monitoring import MonitorConfig, MonitoringPlugin


class EarlyStopping(Method, MonitorConfig):
    """Stops once the value has not improved by `delta` for `patience` validations, and restores the best weights."""

    apply_order = 80
    keeps_step_fixed = True
    validations = 25
    patience: PositiveInt = 10
    delta: NonNegativeFloat = 1e-4
    restore: bool = True

    def applied(self, setup: Setup) -> Setup:
        return replace(setup, plugins=(*setup.plugins, _EarlyStoppingPlugin(self, setup)))


class _EarlyStoppingPlugin(MonitoringPlugin):
    def __init__(self, config: EarlyStopping, setup: Setup) -> None:
        super().__init__(config, setup)
        self.state.update(best=None, wait=0, stopped=False)

    def before_step(self, loop: Loop) -> None:
        if self.state["stopped"]:  # a larger budget has been given
            self.state.update(wait=0, stopped=False)

    def after_step(self, loop: Loop, report: Report) -> Stop | None:
        state = self.state
        value = self.read_value(report)
        if value is None:
            return None
        state["wait"] += 1
        if state["best"] is None or value < state["best"] - self.config.delta:
            state.update(best=value, wait=0, step=loop.step)
            if self.config.restore:
                self.tensors.update({name: x.to("cpu", copy=True) for name, x in loop.model.state_dict().items()})
        if state["wait"] < self.config.patience or loop.progress >= 1:
            return None
        state["stopped"] = True
        log.info("Stopping early at step %d: %s was best at step %d.", loop.step, self.config.monitor, state["step"])
        return Stop("no more improvement")

    def finish(self, loop: Loop) -> None:
        if self.state["stopped"]:
            super().finish(loop)
