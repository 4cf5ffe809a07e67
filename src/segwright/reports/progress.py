"""The progress bar. In a notebook it is one output that is replaced, and in a file a line for each tenth of the run."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, track

from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.reports.notebook import Output, in_notebook

_REDRAW_SECONDS, _SECONDS_A_LINE = 0.5, 60


def counted(items: Sequence[str]) -> Iterable[str]:
    """The items, with a bar if there is a terminal to show it."""
    console = Console(stderr=True)
    return track(items, "", console=console, transient=True) if console.is_terminal else items


def follow(counts: Iterable[int], title: str, total: int) -> None:
    """Runs through a rising count with a bar, or without a terminal with a line a minute."""
    console, last = Console(stderr=True, highlight=False), time.monotonic()
    with Progress(console=console, transient=True) if console.is_terminal else nullcontext() as bar:
        task = bar.add_task(escape(title), total=total) if bar else None
        for count in counts:
            if bar and task is not None:
                bar.update(task, completed=count)
            elif time.monotonic() > last + _SECONDS_A_LINE:
                last = time.monotonic()
                console.print(f"{title}: {count:,} of {total:,}", markup=False)


class ProgressBar(Plugin):
    name = "progress"

    def __init__(self, *, quiet: bool, end: float | None, on_drawn_voxels: bool = False) -> None:
        """`end` is when the command will be over, by `time.monotonic`, if that is known."""
        super().__init__()
        self._scope = " on drawn voxels" * on_drawn_voxels
        self._console = Console(stderr=True, quiet=quiet, highlight=False, force_jupyter=False)
        self._cell = Output() if in_notebook() and not quiet else None
        self._is_live = (
            self._console.is_terminal and not in_notebook()
        )  # a kernel may ask for colours as a terminal does
        columns = (BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, disable=not self._is_live)
        self._task = self._bar.add_task("", total=1)
        self._end, self._drawn, self._tenth = end, 0.0, 0
        self._first: tuple[float, float] | None = None
        self._last: Report | None = None
        self._loss = math.nan
        self._score = ""

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def after_step(self, loop: Loop, report: Report) -> None:
        now, last, self._last = time.monotonic(), self._last, report
        if last:  # one step behind, since a GPU is still at work on this one
            loss = sum(update.loss for update in last.updates.values())
            self._loss = loss if math.isnan(self._loss) else 0.9 * self._loss + 0.1 * loss
        self._first = began, progress = self._first or (now, loop.progress)
        if (score := report.measured.get("validation", {}).get("pseudo_dice")) is not None:
            self._score = f"  pseudo-Dice {score:.3f}{self._scope}"
        left = (now - began) * (1 - loop.progress) / max(loop.progress - progress, 1e-9)
        left = left if self._end is None or self._end < now else self._end - now
        when = f"{timedelta(seconds=round(left))} left" if loop.progress < 1 else "trained"
        text = f"{when}  step {loop.step}" + f"  loss {self._loss:.3f}" * bool(last) + self._score
        if not (self._is_live or self._cell):
            if (tenth := int(10 * loop.progress + 1e-9)) > self._tenth:
                self._tenth = tenth
                self._console.print(f"{loop.progress:4.0%}  {text}", soft_wrap=True)
        elif now - self._drawn > _REDRAW_SECONDS or loop.progress >= 1:
            self._drawn = now
            if self._cell:
                bar = f'<progress value="{loop.progress:.3f}"></progress> {loop.progress:.0%} {text}'
                self._cell.show({"text/html": bar, "text/plain": f"{loop.progress:4.0%}  {text}"})
            else:
                self._bar.update(self._task, completed=loop.progress, description=text, refresh=True)
