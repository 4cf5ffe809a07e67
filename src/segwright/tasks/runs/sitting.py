"""A loop at work in a folder, with its history, displays and checkpoints."""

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


def displays(folder: RunFolder, *, tensorboard: bool, quiet: bool, end: float | None = None) -> list[Any]:
    """Plug-ins that are open while the loop runs."""
    bar = ProgressBar(quiet=quiet, end=end)
    return [TensorBoard(folder.tensorboard), bar] if tensorboard else [bar]


def run_and_save(loop: Loop, pace: Pace, shown: Sequence[Any], saver: Saver) -> None:
    """Until the pace or a signal ends it. Call it within the loop's `Interrupts`, which guard the saving."""
    with ExitStack() as stack:
        for display in shown:
            stack.enter_context(display)
        loop.run(pace)
    if loop.ranks.writes:
        saver.save_state(loop)
    if loop.progress < 1:
        log.warning("Stopped at step %d: the same command resumes.", loop.step)


@dataclass(frozen=True, kw_only=True)
class Sitting:
    """For the runs that cut no patches: pre-training stages, and texts."""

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
        history = History(self.folder.log, self.elapsed, self.epoch)
        saver = Saver(self.folder.root, self.about, self.elapsed)
        shown = displays(self.folder, tensorboard=self.tensorboard, quiet=self.quiet) if self.ranks.writes else []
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
        if loop.progress < 1:
            with interrupts:
                run_and_save(loop, pace(loop.progress), shown, saver)
        if loop.progress < 1:
            raise TrainingError("Training was interrupted.")
        return loop
