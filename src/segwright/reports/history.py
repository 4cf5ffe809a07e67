"""Record a run's training history in `log.jsonl`, as one JSON object per line."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.storage.atomic import write_text
from segwright.storage.formats import require_format

FORMAT = 1
_LINES = 200


def read_history(path: Path) -> list[dict[str, Any]]:
    """Return the lines of a log, without any that a crash has cut short."""
    if not path.exists():
        return []
    lines = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            lines.append(json.loads(line))
    if lines:
        require_format(path, lines[-1].get("format"), FORMAT)
    return lines


class History(Plugin):
    """Writes a line for each 200th of the run and for each validation, with the means since the line before."""

    name = "history"

    def __init__(self, path: Path, elapsed: Callable[[], float], epoch: int) -> None:
        """`epoch` is the steps that draw each training case once."""
        super().__init__()
        self._path = path
        self._elapsed = elapsed
        self._epoch = epoch
        self._reports: list[Report] = []
        self._stretch = 0
        self._first_progress = 0.0
        self._seconds = 0.0

    def rewind(self, step: int) -> None:
        """Drop the lines past a checkpoint, since those steps will be made again."""
        lines = [json.dumps(line) + "\n" for line in read_history(self._path) if line["step"] <= step]
        write_text(self._path, "".join(lines))

    def before_step(self, loop: Loop) -> None:
        if not self._seconds:
            self._first_progress = loop.progress

    def after_step(self, loop: Loop, report: Report) -> None:
        self._reports.append(report)
        self._seconds += report.seconds
        stretch = int(loop.progress * _LINES)
        if stretch == self._stretch and not report.measured:
            return
        is_gpu = loop.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated(loop.device) if is_gpu else psutil.Process().memory_info().rss
        line: dict[str, Any] = {
            "format": FORMAT,
            "step": loop.step,
            "progress": loop.progress,
            "epoch": loop.step / self._epoch,
            "elapsed_seconds": self._elapsed(),
            "step_seconds": fmean(r.seconds for r in self._reports),
            "seconds_left": self._seconds / max(loop.progress - self._first_progress, 1e-9) * max(1 - loop.progress, 0),
            "device_bytes": memory,
            "train": {name: self._means(name) for name in report.updates},
            **report.measured,
        }
        report.logged = line
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._reports = []
        self._stretch = stretch

    def _means(self, phase: str) -> dict[str, Any]:
        updates = [report.updates[phase] for report in self._reports if phase in report.updates]
        made = [update for update in updates if update.terms and math.isfinite(update.loss)]
        terms = {}
        for name in dict.fromkeys(name for update in made for name in update.terms):
            having = [update for update in made if name in update.terms]  # a term that a batch lacks is not 0
            terms[name] = fmean([update.terms[name] for update in having], [max(u.samples, 1) for u in having])
        norms = [update.gradient_norm for update in made if math.isfinite(update.gradient_norm)]
        return {
            "loss": fmean([update.loss for update in made], [max(u.samples, 1) for u in made]) if made else None,
            "terms": terms,
            "lr": updates[-1].lr,
            "gradient_norm": fmean(norms) if norms else None,
            "skipped": len(updates) - len(norms),
            "data_seconds": fmean(update.data_seconds for update in updates),
        }
