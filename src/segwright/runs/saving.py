"""Write a run's checkpoints while it trains."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.inference.checkpoints import checkpoint_path
from segwright.runs.job import Job
from segwright.storage.checkpoint import Checkpoint, is_complete_file
from segwright.version import __version__

_MIN_INTERVAL_SECONDS = 3.0
_USUAL_INTERVAL_SECONDS = 20.0
_FRACTION_AT_RISK = 0.25  # the fraction of the training so far that a crash may lose
_MAX_SAVING_FRACTION = 0.01  # the fraction of wall time spent saving
_MAX_EARLY_SAVING_FRACTION = 0.05


def interval(trained_seconds: float, save_seconds: float) -> float:
    """Return the seconds until the next checkpoint: shorter early in a run, and longer if saving is slow."""
    early = max(_MIN_INTERVAL_SECONDS, _FRACTION_AT_RISK * trained_seconds, save_seconds / _MAX_EARLY_SAVING_FRACTION)
    return min(early, max(_USUAL_INTERVAL_SECONDS, save_seconds / _MAX_SAVING_FRACTION))


class Saver(Plugin):
    """Saves `latest` periodically, and `best` at each new best validation score. `record` is saved in each file."""

    name = "saver"

    def __init__(self, job: Job, run: Path, record: Mapping[str, Any]) -> None:
        super().__init__()
        self._run = run
        self._record = {"release": __version__, **record, "budget": job.budget.model_dump()}
        self._elapsed = job.elapsed
        self._began = time.monotonic()
        self._due = self._began + interval(0, 0)

    def after_step(self, loop: Loop, report: Report) -> None:
        if report.measured.get("validation", {}).get("best"):
            self.save_model(loop, "best")
        if time.monotonic() >= self._due and loop.progress < 1:
            self.save_state(loop)

    def save_state(self, loop: Loop) -> None:
        """Save the full training state as `latest`, and keep the file that it replaces as `previous`."""
        began = time.monotonic()
        state = loop.snapshot()
        checkpoint = Checkpoint({**self._record, **state.record, "seconds": self._elapsed()}, state.tensors)
        latest = checkpoint_path(self._run, "latest")
        checkpoint.write(latest, keep_as=checkpoint_path(self._run, "previous") if is_complete_file(latest) else None)
        self._due = began + interval(began - self._began, time.monotonic() - began)

    def save_model(self, loop: Loop, name: str, **details: Any) -> None:
        """Save only the weights, adding `details` to the checkpoint's metadata."""
        weights = {f"model/{key}": tensor for key, tensor in loop.model.state_dict().items()}
        record = {**self._record, "step": loop.step, "structure": loop.structure, **details}
        Checkpoint(record, weights).write(checkpoint_path(self._run, name))
