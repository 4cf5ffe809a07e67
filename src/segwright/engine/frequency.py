"""How often a plug-in acts."""

from typing import Literal

from segwright.config import Config


class Frequency(Config):
    """An interval in steps, batches or epochs."""

    every: int | None = None
    """The length of the interval. 0 or less means never, and None means the plug-in's default."""
    unit: Literal["step", "batch", "epoch"] = "step"
    """The `batch` count restarts in each epoch. An epoch is the number of steps that sample each training case once."""

    def is_due(self, done: int, epoch: int) -> bool:
        """Return whether the interval ends after `done` steps, with `epoch` steps in an epoch."""
        if not self.every or self.every < 0:
            return False
        count = (done - 1) % epoch + 1 if self.unit == "batch" else done
        return count % (self.every * (epoch if self.unit == "epoch" else 1)) == 0
