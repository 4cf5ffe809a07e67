"""The plug-in that writes a run's checkpoints."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.inference.saved import checkpoint_path
from segwright.storage.checkpoint import Checkpoint, is_whole

_SOONEST, _EVERY = 3.0, 20.0  # seconds
_SHARE_AT_RISK = 0.25
_MOST_OF_THE_TIME, _MOST_AT_FIRST = 0.01, 0.05


def interval(trained: float, cost: float) -> float:
    """The seconds until the next save, after that many of training, if a save takes `cost`. A young run saves often."""
    young = max(_SOONEST, _SHARE_AT_RISK * trained, cost / _MOST_AT_FIRST)
    return min(young, max(_EVERY, cost / _MOST_OF_THE_TIME))


class Saver(Plugin):
    """Saves `latest` by the clock, and `best` whenever validation reports a record."""

    name = "saver"

    def __init__(self, run: Path, about: Mapping[str, Any], elapsed: Callable[[], float]) -> None:
        """`about` goes into every file, and makes each a model on its own."""
        super().__init__()
        self._run, self._about, self._elapsed = run, about, elapsed
        self._began = time.monotonic()
        self._due = self._began + interval(0, 0)

    def after_step(self, loop: Loop, report: Report) -> None:
        if report.measured.get("validation", {}).get("best"):
            self.save_model(loop, "best")
        if time.monotonic() >= self._due and loop.progress < 1:
            self.save_state(loop)

    def save_state(self, loop: Loop) -> None:
        """All that resuming needs. The file before it is kept."""
        began, state = time.monotonic(), loop.snapshot()
        checkpoint = Checkpoint({**self._about, **state.record, "seconds": self._elapsed()}, state.tensors)
        latest = checkpoint_path(self._run, "latest")
        checkpoint.write(latest, keep_as=checkpoint_path(self._run, "previous") if is_whole(latest) else None)
        self._due = began + interval(began - self._began, time.monotonic() - began)

    def save_model(self, loop: Loop, name: str) -> Checkpoint:
        checkpoint = self.model(loop)
        checkpoint.write(checkpoint_path(self._run, name))
        return checkpoint

    def model(self, loop: Loop) -> Checkpoint:
        """The weights alone."""
        weights = {f"model/{key}": tensor for key, tensor in loop.model.state_dict().items()}
        return Checkpoint({**self._about, "step": loop.step, "structure": loop.structure}, weights)
