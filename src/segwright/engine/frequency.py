"""How often a plug-in acts."""

from typing import Literal

from segwright.config import Config


class Frequency(Config):
    """An interval in steps, batches or epochs."""

    every: int | None = None
    """0 or less is never. None leaves it to the plug-in."""
    unit: Literal["step", "batch", "epoch"] = "step"
    """`batch` counts afresh in each epoch. An epoch is the steps that draw each training case once."""

    def is_due(self, done: int, epoch: int) -> bool:
        """Return whether the interval ends after `done` steps, with `epoch` steps in an epoch."""
        if not self.every or self.every < 0:
            return False
        count = (done - 1) % epoch + 1 if self.unit == "batch" else done
        return count % (self.every * (epoch if self.unit == "epoch" else 1)) == 0
