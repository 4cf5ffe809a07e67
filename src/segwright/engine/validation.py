"""Periodic validation on fixed batches, and the running score that picks the best model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from segwright.config import Config
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report, Restart
from segwright.engine.terms import Objective
from segwright.sampling.batch import Stream

_EMA_DECAY = 0.9


class ValidationConfig(Config):
    """How often, and on how many batches, a run is validated."""

    times: int = Field(default=10, ge=1)
    """How often in a run, at even stretches of progress. The last is after the final step."""
    batches: int = Field(default=2, ge=1)


class Validation(Plugin):
    """Adds `validation` to a step's report: each term, the running mean of `metric`, and whether that is the best yet.

    The metric has a value for each of `parts`. NaN values are reported as None and left out of the mean.
    Without a metric, the negative loss is averaged instead, so the lowest loss is the best.
    """

    name = "validation"

    def __init__(
        self, config: ValidationConfig, stream: Stream, objective: Objective, metric: str | None, parts: Sequence[str]
    ) -> None:
        super().__init__()
        self.config = config
        self.stream = stream
        self.objective = objective
        self.metric = metric
        self.parts = parts
        self.state = {"stretch": 0, "running": None, "best": None}

    def restarted(self, loop: Loop, request: Restart) -> None:
        if request.afresh:
            self.state.update(running=None, best=None)

    def after_step(self, loop: Loop, report: Report) -> None:
        interval = math.floor(loop.progress * self.config.times + 1e-9)
        is_due = interval > self.state["stretch"] or loop.progress >= 1
        self.state["stretch"] = interval  # it falls when a finished run is given a larger budget
        if not is_due:
            return
        values = loop.measure(self.stream, self.objective, self.config.batches)
        scores = values.pop(self.metric).flatten() if self.metric else None
        loss = sum(value.item() for value in values.values())
        terms = {name: _finite(value.item()) for name, value in values.items()}
        result: dict[str, Any] = {"loss": _finite(loss), "terms": terms}
        score = -loss
        if scores is not None:
            score = scores.nanmean().item()
            result[f"{self.metric}"] = _finite(score)
            result[f"{self.metric}_by_class"] = dict(zip(self.parts, map(_finite, scores.tolist()), strict=True))
        report.measured["validation"] = result | {"best": self.record(score), "running": self.state["running"]}

    def record(self, score: float) -> bool:
        """Add a score to the running mean, and return whether the mean is the highest so far (true at first)."""
        if not math.isfinite(score):
            return False
        running = self.state["running"]
        best = self.state["best"]
        running = score if running is None else _EMA_DECAY * running + (1 - _EMA_DECAY) * score
        is_best = best is None or running > best
        self.state.update(running=running, best=running if is_best else best)
        return is_best


class Metrics(Plugin):
    """At each validation, adds `metrics` to the report: the objective's terms on the first batches of each stream."""

    name = "metrics"

    def __init__(self, streams: Mapping[str, Stream], objective: Objective, batches: int) -> None:
        super().__init__()
        self._streams = streams
        self._objective = objective
        self._batches = batches

    def after_step(self, loop: Loop, report: Report) -> None:
        if "validation" in report.measured:
            metrics = report.measured["metrics"] = {}
            for split, stream in self._streams.items():
                values = loop.measure(stream, self._objective, self._batches)
                metrics[split] = {name: _finite(value.nanmean().item()) for name, value in values.items()}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
