"""The plug-in that writes a run's checkpoints."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.inference.saved import checkpoint_path
from segwright.storage.checkpoint import Checkpoint

_EVERY_SECONDS = 20.0
_MOST_OF_THE_TIME = 0.01


class Saver(Plugin):
    """Saves `latest` by the clock, and `best` whenever validation reports a record."""

    name = "saver"

    def __init__(self, run: Path, about: Mapping[str, Any], elapsed: Callable[[], float]) -> None:
        """`about` goes into every file, and makes each a model on its own."""
        super().__init__()
        self._run, self._about, self._elapsed = run, about, elapsed
        self._due = time.monotonic() + _EVERY_SECONDS

    def after_step(self, loop: Loop, report: Report) -> None:
        if report.measured.get("validation", {}).get("best"):
            self.save_model(loop, "best")
        if time.monotonic() >= self._due and loop.progress < 1:
            self.save_state(loop)

    def save_state(self, loop: Loop) -> None:
        """All that resuming needs. The file before it is kept."""
        began, state = time.monotonic(), loop.snapshot()
        checkpoint = Checkpoint({**self._about, **state.record, "seconds": self._elapsed()}, state.tensors)
        checkpoint.write(checkpoint_path(self._run, "latest"), keep_as=checkpoint_path(self._run, "previous"))
        self._due = began + max(_EVERY_SECONDS, (time.monotonic() - began) / _MOST_OF_THE_TIME)

    def save_model(self, loop: Loop, name: str) -> Checkpoint:
        """The weights alone."""
        weights = {f"model/{key}": tensor for key, tensor in loop.model.state_dict().items()}
        checkpoint = Checkpoint({**self._about, "step": loop.step}, weights)
        checkpoint.write(checkpoint_path(self._run, name))
        return checkpoint
