"""Follows one loss or metric through a run, for the methods that act when it stalls."""

from typing import Any, Literal

from segwright.config import Config
from segwright.engine.protocols import Report
from segwright.errors import InputError, format_list
from segwright.methods.base import MethodPlugin, Setup

DEFAULT_MONITOR = "pseudo_dice"


class MonitorConfig(Config):
    """The settings that say which value a method follows."""

    monitor: str = DEFAULT_MONITOR
    """`pseudo_dice`, `loss`, a loss term or a metric. The prefix `train.` selects training instead of validation."""
    mode: Literal["min", "max"] | None = None
    """Whether lower or higher is better. Required for a custom metric."""


class MonitoringPlugin(MethodPlugin):
    """Base class for the plug-in of a method that monitors a value. Values are pooled, so all ranks see the same."""

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        split, _, name = config.monitor.lower().replace("-", "_").rpartition(".")
        self.monitored = name
        self._is_training = split == "train"
        self._metrics = {metric.lower().replace("-", "_"): metric for metric in setup.metrics}
        if split not in ("", "train", "validation") or (self._is_training and name == DEFAULT_MONITOR):
            raise InputError(
                f"{self.name}.monitor cannot be {config.monitor}. Give {DEFAULT_MONITOR}, train.loss or the like."
            )
        if name in self._metrics and config.mode is None:
            raise InputError(f"{self.name} cannot tell which way {name} is better. Set {self.name}.mode to min or max.")
        self.sign = -1 if (config.mode or ("max" if name == DEFAULT_MONITOR else "min")) == "max" else 1

    def read_value(self, report: Report) -> float | None:
        """Return the value, signed so that lower is better, if the step had a validation. Call it after every step."""
        name = self.monitored
        updates = report.updates.values()
        terms = {term: update for update in updates for term in update.names}
        known = [DEFAULT_MONITOR, "loss", *terms, *self._metrics]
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
        elif name in (DEFAULT_MONITOR, "loss") or name in validation["terms"]:
            found = validation["terms"].get(name, validation.get(name))
        else:
            raise InputError(f"{self.name}.monitor: {name} exists only in training. Give train.{name}.")
        return None if found is None else self.sign * found
