"""A loop at work in a folder, with its history, displays and checkpoints."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from segwright.engine.budget import Pace
from segwright.engine.hardware import Precision
from segwright.engine.interrupts import Interrupts
from segwright.engine.loop import Loop
from segwright.engine.protocols import Phase, Plugin
from segwright.engine.ranks import Ranks
from segwright.errors import TrainingError
from segwright.networks.structure import reshape
from segwright.reports.board import TensorBoard
from segwright.reports.history import History
from segwright.reports.progress import ProgressBar
from segwright.runs.run_folder import RunFolder
from segwright.runs.saving import Saver
from segwright.storage.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        network: nn.Module,
        phases: Sequence[Phase],
        plugins: Sequence[Plugin],
        *,
        folder: RunFolder,
        about: Mapping[str, Any],
        latest: Checkpoint | None,
        elapsed: Callable[[], float],
        ranks: Ranks,
        seed: int,
        precision: Precision,
        epoch: int,
        tensorboard: bool,
        quiet: bool,
        end: float | None = None,
        on_drawn_voxels: bool = False,
    ) -> None:
        """Its loop stands at the `latest` checkpoint. `about` goes into each new one, and the bar counts to `end`."""
        self.saver, self._interrupts = Saver(folder.root, about, elapsed), Interrupts()
        history = History(folder.log, elapsed, epoch)
        self._shown: list[Any] = []
        if ranks.writes:
            self._shown += [TensorBoard(folder.tensorboard)] if tensorboard else []
            self._shown.append(ProgressBar(quiet=quiet, end=end, on_drawn_voxels=on_drawn_voxels))
            plugins = [*plugins, history, *self._shown, self.saver]
        plugins = [*plugins, self._interrupts]
        self.loop = Loop(network, phases, plugins, seed=seed, precision=precision, ranks=ranks, reshape=reshape)
        self._is_over = False
        if latest:
            self.loop.restore(latest)
            log.info("Resuming from step %d.", self.loop.step)
            self._is_over = self.loop.progress >= 1 and latest.record.get("budget") == about.get("budget")
        if ranks.writes:
            history.rewind(self.loop.step)

    def run(self, pace: Pace, cut_short: Callable[[TrainingError | None], None] = lambda _: None) -> None:
        """To the end, or it raises. `cut_short` is then called first, with the error if it is not a signal."""
        if self._is_over:
            return
        with self._interrupts:  # they also guard the saving
            try:
                with ExitStack() as stack:
                    for display in self._shown:
                        stack.enter_context(display)
                    self.loop.run(pace)
                if self.loop.ranks.writes:
                    self.saver.save_state(self.loop)
            except TrainingError as error:
                cut_short(error)
                raise
            if self.loop.progress < 1:
                log.warning("Stopped at step %d: the same command resumes.", self.loop.step)
                cut_short(None)
        if self.loop.progress < 1:  # the program's own handler let the signal pass, or another rank had it
            raise TrainingError("Training was interrupted.")
