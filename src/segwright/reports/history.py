"""`log.jsonl`: the course of a run, a JSON object a line."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.storage.atomic import write_text
from segwright.storage.formats import require_format

FORMAT = 1
_LINES = 200


def read_history(path: Path) -> list[dict[str, Any]]:
    """The lines that are whole. A crash may have cut one short."""
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(line))
    if lines:
        require_format(path, lines[-1].get("format"), FORMAT)
    return lines


def seconds_by_part(history: list[dict[str, Any]], total: float) -> dict[str, float]:
    """Where a run's `total` went. For one that is not finished, give 0."""
    steps = [line["step"] - before for line, before in zip(history, [0, *(x["step"] for x in history)], strict=False)]
    stepping = [count * line["step_seconds"] for count, line in zip(steps, history, strict=True)]
    data = sum(
        n * phase["data_seconds"] for n, line in zip(steps, history, strict=True) for phase in line["train"].values()
    )
    start = history[0]["elapsed_seconds"] - stepping[0]
    parts = {
        "Starting, reading and planning": start,
        "Training steps": sum(stepping) - data,
        "Cutting and augmenting patches": data,
        "Validation, logs, saving and any restarts": history[-1]["elapsed_seconds"] - start - sum(stepping),
        "Scoring whole cases": total - history[-1]["elapsed_seconds"],
    }
    return {name: max(seconds, 0) for name, seconds in parts.items() if total or not name.startswith("Scoring")}


def _memory(device: torch.device) -> int:
    """A GPU's peak, or what the process has resident."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


class History(Plugin):
    """Writes a line for each 200th of the run and for each validation, with the means since the line before."""

    name = "history"

    def __init__(self, path: Path, elapsed: Callable[[], float], epoch: int) -> None:
        """`epoch` is the steps that draw each training case once."""
        super().__init__()
        self._path, self._elapsed, self._epoch = path, elapsed, epoch
        self._reports: list[Report] = []
        self._stretch = 0
        self._from = self._seconds = 0.0

    def rewind(self, step: int) -> None:
        """Drops the lines past a checkpoint, since those steps will be made again."""
        write_text(
            self._path, "".join(json.dumps(line) + "\n" for line in read_history(self._path) if line["step"] <= step)
        )

    def before_step(self, loop: Loop) -> None:
        self._from = self._from if self._seconds else loop.progress

    def after_step(self, loop: Loop, report: Report) -> None:
        self._reports.append(report)
        self._seconds += report.seconds
        stretch = int(loop.progress * _LINES)
        if stretch == self._stretch and not report.measured:
            return
        line: dict[str, Any] = {
            "format": FORMAT,
            "step": loop.step,
            "progress": loop.progress,
            "epoch": loop.step / self._epoch,
            "elapsed_seconds": self._elapsed(),
            "step_seconds": fmean(r.seconds for r in self._reports),
            "seconds_left": self._seconds / max(loop.progress - self._from, 1e-9) * max(1 - loop.progress, 0),
            "device_bytes": _memory(loop.device),
            "train": {name: self._means(name) for name in report.updates},
            **report.measured,
        }
        report.logged = line
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._reports, self._stretch = [], stretch

    def _means(self, phase: str) -> dict[str, Any]:
        updates = [report.updates[phase] for report in self._reports if phase in report.updates]
        made = [update for update in updates if update.terms and math.isfinite(update.loss)]
        weights = [max(update.samples, 1) for update in made]
        values: dict[str, list[tuple[float, int]]] = defaultdict(list)  # a term that no batch had is missing, not 0
        for update, weight in zip(made, weights, strict=True):
            for name, value in update.terms.items():
                values[name].append((value, weight))
        terms = {
            name: fmean([value for value, _ in pairs], [weight for _, weight in pairs])
            for name, pairs in values.items()
        }
        norms = [update.gradient_norm for update in made if math.isfinite(update.gradient_norm)]
        return {
            "loss": fmean((update.loss for update in made), weights) if made else None,
            "terms": terms,
            "lr": updates[-1].lr,
            "gradient_norm": fmean(norms) if norms else None,
            "skipped": len(updates) - len(norms),
            "data_seconds": fmean(update.data_seconds for update in updates),
        }
