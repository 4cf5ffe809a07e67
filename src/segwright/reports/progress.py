"""Show progress: as a bar in a terminal, as an updating output in a notebook, and as occasional lines in a file."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.logs import log

_REDRAW_SECONDS = 0.5
_MIN_SECONDS_PER_LINE = 10
_MAX_SECONDS_PER_LINE = 60


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Yield a function that takes a title and the fraction of the work that is done, and shows them with the time left.

    A terminal gets a bar. A log gets a line after ten seconds, and then ever fewer, down to one a minute.
    """
    console = Console(stderr=True, highlight=False, force_jupyter=False)
    is_live = console.is_terminal and not in_notebook() and log.isEnabledFor(logging.INFO)
    bar = Progress(BarColumn(24), TextColumn("{task.description}", markup=False), console=console, transient=True)
    task = bar.add_task("", total=1)
    clock = _Clock()
    began = time.monotonic()
    next_line_at = began + _MIN_SECONDS_PER_LINE

    def update(title: str, done: float) -> None:
        nonlocal next_line_at
        now = time.monotonic()
        left = clock.seconds_left(now, done)
        text = f"{title}: {math.floor(100 * done)}%" + ("" if left is None else f", {_format_time_left(left)}")
        if is_live:
            bar.update(task, completed=done, description=text)
        elif now >= next_line_at and done < 1:
            next_line_at = now + min(now - began, _MAX_SECONDS_PER_LINE)
            log.info("%s", text)

    with bar if is_live else nullcontext():
        yield update


class _Clock:
    """Estimates the time left from the pace since the first reading, which leaves out start-up and earlier work."""

    _first: tuple[float, float] | None = None

    def seconds_left(self, now: float, done: float) -> float | None:
        """Return the seconds until `done` reaches 1, or None if it has not moved yet."""
        self._first = self._first or (now, done)
        began, first_done = self._first
        return (now - began) * (1 - done) / (done - first_done) if done > first_done else None


def _format_time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


class ProgressBar(Plugin):
    """Shows the time left, the step, the loss and the latest pseudo-Dice."""

    name = "progress"

    def __init__(self, *, quiet: bool, end: float | None, on_drawn_voxels: bool = False) -> None:
        """`end` is the `time.monotonic` time at which the command will finish, if known."""
        super().__init__()
        self._scope = " on drawn voxels" if on_drawn_voxels else ""
        self._console = Console(stderr=True, quiet=quiet, highlight=False, force_jupyter=False)
        self._notebook_output = Output() if in_notebook() and not quiet else None
        # A notebook kernel may ask for colours, and so be taken for a terminal.
        self._is_live = self._console.is_terminal and not in_notebook()
        columns = (BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, disable=not self._is_live)
        self._task = self._bar.add_task("", total=1)
        self._end = end
        self._drawn_at = 0.0
        self._printed_tenth = 0
        self._clock = _Clock()
        self._last_report: Report | None = None
        self._loss = math.nan
        self._score = ""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def after_step(self, loop: Loop, report: Report) -> None:
        now = time.monotonic()
        text = f"{self._time_left(now, loop.progress)}  step {loop.step}"
        if self._last_report:  # one step behind, since a GPU is still computing the current step
            loss = sum(update.loss for update in self._last_report.updates.values())
            self._loss = loss if math.isnan(self._loss) else 0.9 * self._loss + 0.1 * loss
            text += f"  loss {self._loss:.3f}"
        self._last_report = report
        score = report.measured.get("validation", {}).get("pseudo_dice")
        if score is not None:
            self._score = f"  pseudo-Dice {score:.3f}{self._scope}"
        text += self._score
        if not (self._is_live or self._notebook_output):
            tenth = int(10 * loop.progress + 1e-9)
            if tenth > self._printed_tenth:
                self._printed_tenth = tenth
                self._console.print(f"{loop.progress:4.0%}  {text}", soft_wrap=True)
        elif now - self._drawn_at > _REDRAW_SECONDS or loop.progress >= 1:
            self._drawn_at = now
            if self._notebook_output:
                bar = f'<progress value="{loop.progress:.3f}"></progress> {loop.progress:.0%} {text}'
                self._notebook_output.show({"text/html": bar, "text/plain": f"{loop.progress:4.0%}  {text}"})
            else:
                self._bar.update(self._task, completed=loop.progress, description=text, refresh=True)

    def _time_left(self, now: float, progress: float) -> str:
        left = self._clock.seconds_left(now, progress) or 0
        if self._end is not None and self._end >= now:
            left = self._end - now
        return _format_time_left(left) if progress < 1 else "trained"


def in_notebook() -> bool:
    """Return whether this process is a notebook kernel. IPython is not imported here: a kernel has already done so."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Output:
    """An output of a notebook cell, which each call of `show` replaces."""

    _handle: Any = None

    def show(self, bundle: dict[str, Any]) -> None:
        """Display some content, given as a mapping from MIME type to data."""
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
