"""An exponential moving average of the weights."""

from dataclasses import replace

from pydantic import Field

from segwright.engine.loop import Loop
from segwright.engine.protocols import Report
from segwright.methods.averaging import ROLE, Averager
from segwright.methods.base import Method, Setup


class Ema(Method):
    """Makes the final model an exponential moving average of the weights, and of the norms' statistics."""

    apply_order = 100
    keeps_step_fixed = True
    role = ROLE
    decay: float = Field(default=0.999, gt=0, lt=1)
    """It is lower at first, so that the average covers about the last tenth of the steps."""

    def applied(self, setup: Setup) -> Setup:
        return replace(setup, plugins=(*setup.plugins, _EmaPlugin(self, setup)))


class _EmaPlugin(Averager):
    config: Ema

    def after_step(self, loop: Loop, report: Report) -> None:
        steps = loop.step - self.state.get("restart", 0)
        self.merge(loop.model, 1 - min(self.config.decay, steps / (steps + 9)))
