"""Follows a loss or metric through a run, and cuts the learning rate or stops early when it stalls."""

import logging
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from segwright.config import Config
from segwright.engine.loop import Loop
from segwright.engine.protocols import Report, Restart, Stop
from segwright.errors import InputError, format_list
from segwright.methods.base import Method, MethodPlugin, Setup

SCORE = "pseudo_dice"
log = logging.getLogger(__name__)


class MonitorConfig(Config):
    """The settings that say which value a method follows."""

    monitor: str = SCORE
    """`pseudo_dice`, `loss`, a loss term or a metric. `train.` in front takes it from training, not validation."""
    mode: Literal["min", "max"] | None = None
    """Whether lower or higher is better. A metric of your own needs it."""


class MonitoringPlugin(MethodPlugin):
    """The plug-in of a method that follows the value that it names. Values are pooled, so all ranks see the same."""

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        split, _, name = config.monitor.lower().replace("-", "_").rpartition(".")
        self.monitored = name
        self._is_training = split == "train"
        self._metrics = {metric.lower().replace("-", "_"): metric for metric in setup.metrics}
        if split not in ("", "train", "validation") or (self._is_training and name == SCORE):
            raise InputError(f"{self.name}.monitor cannot be {config.monitor}. Give {SCORE}, train.loss or the like.")
        if name in self._metrics and config.mode is None:
            raise InputError(f"{self.name} cannot tell which way {name} is better. Set {self.name}.mode to min or max.")
        self.sign = -1 if (config.mode or ("max" if name == SCORE else "min")) == "max" else 1

    def read_value(self, report: Report) -> float | None:
        """Return the value, signed so that lower is better, if the step had a validation. Call it after every step."""
        name = self.monitored
        updates = report.updates.values()
        terms = {term: update for update in updates for term in update.names}
        known = [SCORE, "loss", *terms, *self._metrics]
        if name not in known:
            raise InputError(f"{self.name}.monitor: nothing is called {name}. Give one of {format_list(known, 20)}.")
        is_metric = name in self._metrics
        if self._is_training and not is_metric and not any(update.dropped for update in updates):
            new = sum(u.loss for u in updates) if name == "loss" else terms[name].terms[name]
            total, count = self.state.get("since", (0, 0))
            self.state["since"] = [total + new, count + 1]
        validation = report.measured.get("validation")
        if validation is None:
            return None
        if is_metric:
            metrics = report.measured["metrics"]["train" if self._is_training else "validation"]
            if self._metrics[name] not in metrics:
                raise InputError(f"{self.name}.monitor: {name} gives several values. Make one a metric alone.")
            found = metrics[self._metrics[name]]
        elif self._is_training:
            total, count = self.state.pop("since", (0, 0))
            found = total / count if count else None
        elif name in (SCORE, "loss") or name in validation["terms"]:
            found = validation["terms"].get(name, validation.get(name))
        else:
            raise InputError(f"{self.name}.monitor: {name} exists only in training. Give train.{name}.")
        return None if found is None else self.sign * found


class Plateau(Method, MonitorConfig):
    """Cuts the schedule's rate by `factor` at each plateau. Patience, cooldown and smoothing count validations."""

    apply_order = 70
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
        """Add a value, of which lower is better, to the state. Return whether that cut the state's `scale`."""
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


class EarlyStopping(Method, MonitorConfig):
    """Stops once the value has not improved by `delta` for `patience` validations, and restores the best weights."""

    apply_order = 80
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
