"""Show progress: as a bar in a terminal, as an updating output in a notebook, and as occasional lines in a file."""

import math
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, track

from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report

_REDRAW_SECONDS = 0.5
_SECONDS_PER_LINE = 60


def track_items(items: Sequence[str]) -> Iterable[str]:
    """Return an iterable of the items that shows a bar, if there is a terminal."""
    console = Console(stderr=True)
    return track(items, "", console=console, transient=True) if console.is_terminal else items


def track_count(counts: Iterable[int], title: str, total: int) -> None:
    """Consume a rising count, and show it as a bar, or without a terminal as one line per minute."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(escape(title), total=total)
            for count in counts:
                bar.update(task, completed=count)
        return
    printed_at = time.monotonic()
    for count in counts:
        if time.monotonic() > printed_at + _SECONDS_PER_LINE:
            printed_at = time.monotonic()
            console.print(f"{title}: {count:,} of {total:,}", markup=False)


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
        self._start: tuple[float, float] | None = None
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
        self._start = self._start or (now, progress)
        began, first_progress = self._start
        if self._end is None or self._end < now:
            left = (now - began) * (1 - progress) / max(progress - first_progress, 1e-9)
        else:
            left = self._end - now
        return f"{timedelta(seconds=round(left))} left" if progress < 1 else "trained"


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
