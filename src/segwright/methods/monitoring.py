"""Follows one named loss or metric through a run. Its values are pooled, so all ranks see the same."""

from collections.abc import Collection
from typing import Any, Literal

from segwright.config import Config
from segwright.engine.protocols import Report
from segwright.errors import InputError, format_list

_SCORE = "pseudo_dice"


class MonitorConfig(Config):
    """The settings that say which value a method follows."""

    monitor: str = _SCORE
    """`pseudo_dice`, `loss`, a loss term or a metric. `train.` in front takes it from training, not validation."""
    mode: Literal["min", "max"] | None = None
    """Whether lower or higher is better. A metric of your own needs it."""


class MetricMonitor:
    """Gives the value at each validation, with a sign that makes lower better. It accumulates in `state`."""

    def __init__(self, config: MonitorConfig, owner: str, metrics: Collection[str], state: dict[str, Any]) -> None:
        split, _, name = config.monitor.lower().replace("-", "_").rpartition(".")
        self._is_training = split == "train"
        self._name = name
        self._owner = owner
        self._state = state
        self._metrics = {metric.lower().replace("-", "_"): metric for metric in metrics}
        if split not in ("", "train", "validation") or (self._is_training and name == _SCORE):
            raise InputError(
                f"{owner}.monitor cannot be {config.monitor}. Give {_SCORE}, loss, train.loss or the like."
            )
        if name in self._metrics and config.mode is None:
            raise InputError(f"{owner} cannot tell which way {name} is better. Set {owner}.mode to min or max.")
        self._sign = -1 if (config.mode or ("max" if name == _SCORE else "min")) == "max" else 1

    @property
    def is_score(self) -> bool:
        """Whether it follows pseudo-Dice, whose 0 means that nothing is learnt yet."""
        return self._name == _SCORE

    def format(self, value: float | None) -> str:
        """Return a value as text, with its original sign."""
        return "none" if value is None else f"{self._sign * value:z.4f}"

    def value(self, report: Report) -> float | None:
        """Return the value if the step had a validation, or else None. It must be called after every step."""
        updates = report.updates.values()
        terms = {name: update for update in updates for name in update.names}
        known = [_SCORE, "loss", *terms, *self._metrics]
        if self._name not in known:
            raise InputError(
                f"{self._owner}.monitor: nothing is called {self._name}. Give one of {format_list(known, 20)}."
            )
        is_metric = self._name in self._metrics
        if self._is_training and not is_metric and not any(update.dropped for update in updates):
            new = sum(u.loss for u in updates) if self._name == "loss" else terms[self._name].terms[self._name]
            total, count = self._state.get("since", (0, 0))
            self._state["since"] = [total + new, count + 1]
        validation = report.measured.get("validation")
        if validation is None:
            return None
        if is_metric:
            metrics = report.measured["metrics"]["train" if self._is_training else "validation"]
            if self._metrics[self._name] not in metrics:
                raise InputError(f"{self._owner}.monitor: {self._name} gives several values. Make one a metric alone.")
            found = metrics[self._metrics[self._name]]
        elif self._is_training:
            total, count = self._state.pop("since", (0, 0))
            found = total / count if count else None
        elif self._name in (_SCORE, "loss") or self._name in validation["terms"]:
            found = validation["terms"].get(self._name, validation.get(self._name))
        else:
            raise InputError(f"{self._owner}.monitor: {self._name} exists only in training. Give train.{self._name}.")
        return None if found is None else self._sign * found
