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
_LINES_PER_RUN = 200


def read_history(path: Path) -> list[dict[str, Any]]:
    """Return the lines of a log, skipping any line that a crash has truncated."""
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
    """Logs a line after every 0.5% of the run and after each validation, with the means since the previous line."""

    name = "history"

    def __init__(self, path: Path, elapsed: Callable[[], float], epoch: int) -> None:
        """`epoch` is the number of steps in which each training case is sampled once."""
        super().__init__()
        self._path = path
        self._elapsed = elapsed
        self._steps_per_epoch = epoch
        self._reports: list[Report] = []
        self._last_interval = 0
        self._first_progress = 0.0
        self._seconds = 0.0

    def rewind(self, step: int) -> None:
        """Drop the lines after a checkpoint's step, since those steps will be repeated."""
        lines = [json.dumps(line) + "\n" for line in read_history(self._path) if line["step"] <= step]
        write_text(self._path, "".join(lines))

    def before_step(self, loop: Loop) -> None:
        if not self._seconds:
            self._first_progress = loop.progress

    def after_step(self, loop: Loop, report: Report) -> None:
        self._reports.append(report)
        self._seconds += report.seconds
        interval = int(loop.progress * _LINES_PER_RUN)
        if interval == self._last_interval and not report.measured:
            return
        is_gpu = loop.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated(loop.device) if is_gpu else psutil.Process().memory_info().rss
        line: dict[str, Any] = {
            "format": FORMAT,
            "step": loop.step,
            "progress": loop.progress,
            "epoch": loop.step / self._steps_per_epoch,
            "elapsed_seconds": self._elapsed(),
            "step_seconds": fmean(r.seconds for r in self._reports),
            "seconds_left": self._seconds / max(loop.progress - self._first_progress, 1e-9) * max(1 - loop.progress, 0),
            "device_bytes": memory,
            "train": {name: self._average_updates(name) for name in report.updates},
            **report.measured,
        }
        report.logged = line
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._reports = []
        self._last_interval = interval

    def _average_updates(self, phase: str) -> dict[str, Any]:
        updates = [report.updates[phase] for report in self._reports if phase in report.updates]
        valid = [update for update in updates if update.terms and math.isfinite(update.loss)]
        terms = {}
        for name in dict.fromkeys(name for update in valid for name in update.terms):
            present = [update for update in valid if name in update.terms]  # a missing term does not count as 0
            terms[name] = fmean([update.terms[name] for update in present], [max(u.samples, 1) for u in present])
        norms = [update.gradient_norm for update in valid if math.isfinite(update.gradient_norm)]
        return {
            "loss": fmean([update.loss for update in valid], [max(u.samples, 1) for u in valid]) if valid else None,
            "terms": terms,
            "lr": updates[-1].lr,
            "gradient_norm": fmean(norms) if norms else None,
            "skipped": len(updates) - len(norms),
            "data_seconds": fmean(update.data_seconds for update in updates),
        }
