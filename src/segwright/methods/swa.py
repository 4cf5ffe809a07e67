"""Stochastic weight averaging."""

import math
from dataclasses import replace

from pydantic import Field, NonNegativeFloat, PositiveInt

from segwright.engine.hardware import autocast
from segwright.engine.loop import Loop
from segwright.engine.protocols import Report
from segwright.engine.ranks import batch_norms
from segwright.methods.averaging import ROLE, Averager
from segwright.methods.base import Method, Setup

_STEPS_TO_SETTLE = 10


class Swa(Method):
    """Stochastic weight averaging: a constant learning rate late in the run, and the mean of the weights from then."""

    apply_order = 90  # its rate overrides plateau's, and its mean overrides early stopping's weights
    keeps_step_fixed = True
    role = ROLE
    start: float = Field(default=0.75, ge=0, lt=1)
    """When averaging starts, as a fraction of the run."""
    rate: NonNegativeFloat = 0.05
    """The constant learning rate, as a fraction of `optimizer.lr`."""
    period: PositiveInt = 10
    refresh_batches: PositiveInt = 20
    """The number of batches for recomputing batch norm's statistics."""

    def applied(self, setup: Setup) -> Setup:
        cost = self.refresh_batches / 2 if batch_norms(setup.network) else 0  # a forward pass is half a step
        plugins = (*setup.plugins, _SwaPlugin(self, setup))
        return replace(setup, plugins=plugins, closing_steps=setup.closing_steps + cost)


class _SwaPlugin(Averager):
    config: Swa

    def before_step(self, loop: Loop) -> None:
        if loop.progress < self.config.start:  # also when a finished run is given a far larger budget
            self.state.clear()
            self.tensors.clear()
        else:
            self.state.setdefault("since", loop.step)

    def rate(self, loop: Loop, planned: float, base: float) -> float:
        if "since" not in self.state:
            return planned
        initial = self.state.setdefault("from", planned / (base or 1))
        steady = self.config.rate
        settled = min((loop.step - self.state["since"]) / _STEPS_TO_SETTLE, 1)
        return base * (steady + (initial - steady) * (1 + math.cos(math.pi * settled)) / 2)

    def after_step(self, loop: Loop, report: Report) -> None:
        if "since" in self.state and (loop.step - 1) % self.config.period == 0:
            self.state["merges"] = self.state.get("merges", 0) + 1
            self.merge(loop.model, 1 / self.state["merges"])

    def finish(self, loop: Loop) -> None:
        super().finish(loop)
        momenta = {norm: norm.momentum for norm in batch_norms(loop.model)}
        if not (self.tensors and momenta):
            return
        with loop.observing():
            for norm in momenta:
                norm.reset_running_stats()
                norm.train().momentum = None  # a plain mean over the batches
            for index in range(self.config.refresh_batches):
                batch = loop.phases[0].stream.batch(index, loop.ranks.rank, loop.ranks.world)
                with autocast(loop.device, loop.precision):
                    self.setup.outputs(batch)
        for norm, momentum in momenta.items():
            norm.momentum = momentum
