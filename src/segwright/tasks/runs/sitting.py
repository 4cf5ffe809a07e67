"""A loop at work in a folder, with its history, displays and checkpoints, for the runs that cut no patches."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from segwright.engine.budget import Pace
from segwright.engine.hardware import Precision
from segwright.engine.interrupts import Interrupts
from segwright.engine.loop import Loop
from segwright.engine.protocols import Phase, Plugin
from segwright.engine.ranks import Ranks
from segwright.errors import TrainingError
from segwright.reports.board import TensorBoard
from segwright.reports.history import History
from segwright.reports.progress import ProgressBar
from segwright.storage.checkpoint import Checkpoint
from segwright.tasks.runs.run_folder import RunFolder
from segwright.tasks.runs.saving import Saver

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Sitting:
    folder: RunFolder
    about: Mapping[str, Any]
    """Goes into each checkpoint."""
    latest: Checkpoint | None
    elapsed: Callable[[], float]
    ranks: Ranks
    seed: int
    precision: Precision
    epoch: int
    tensorboard: bool
    quiet: bool

    def run(self, network: nn.Module, phase: Phase, plugins: Sequence[Plugin], pace: Callable[[float], Pace]) -> Loop:
        """To the end, from the latest checkpoint if there is one. `pace` is made from the progress so far."""
        history, saver = (
            History(self.folder.log, self.elapsed, self.epoch),
            Saver(self.folder.root, self.about, self.elapsed),
        )
        shown: list[Any] = [
            *[TensorBoard(self.folder.tensorboard)] * self.tensorboard,
            ProgressBar(quiet=self.quiet, end=None),
        ]
        writing, interrupts = [history, *shown, saver] if self.ranks.writes else [], Interrupts()
        loop = Loop(
            network,
            [phase],
            [*plugins, *writing, interrupts],
            seed=self.seed,
            precision=self.precision,
            ranks=self.ranks,
        )
        if self.latest:
            loop.restore(self.latest)
            log.info("Resuming from step %d.", loop.step)
        if self.ranks.writes:
            history.rewind(loop.step)
        with interrupts, ExitStack() as stack:
            for display in shown if self.ranks.writes else ():
                stack.enter_context(display)
            if loop.progress < 1:
                loop.run(pace(loop.progress))
            if self.ranks.writes:
                saver.save_state(loop)
            if loop.progress < 1:
                log.warning("Stopped at step %d. The same command resumes.", loop.step)
        if loop.progress < 1:
            raise TrainingError("Training was interrupted.")
        return loop
