"""Write a run's scalars, previews and histograms for TensorBoard."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report

_OTHER_SCALARS = ("step_seconds", "device_bytes", "gradients", "search", "parameters")
_NO_TENSORFLOW = "tensorboard.compat.notf"


class TensorBoard(Plugin, AbstractContextManager["TensorBoard"]):
    """Writes training and validation as two runs with the same tags, so that their curves share a chart."""

    name = "tensorboard"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._writers: dict[str, Any] = {}

    def __exit__(self, *_: object) -> None:
        for writer in self._writers.values():
            writer.close()

    def before_step(self, loop: Loop) -> None:
        if not self._writers:  # events logged after the resumed checkpoint are purged
            if "tensorflow" not in sys.modules:  # otherwise TensorBoard spends seconds importing it, if installed
                sys.modules.setdefault(_NO_TENSORFLOW, ModuleType(_NO_TENSORFLOW))
            from torch.utils.tensorboard import SummaryWriter

            options: Any = {"purge_step": loop.step + 1, "flush_secs": 5, "max_queue": 1000}
            self._writers = {name: SummaryWriter(self._folder / name, **options) for name in ("train", "validation")}

    def after_step(self, loop: Loop, report: Report) -> None:
        line = report.logged
        if line:
            phases = line["train"]
            training = next(iter(phases.values())) if len(phases) == 1 else phases
            training = training | {key: line[key] for key in _OTHER_SCALARS if key in line}
            for split, values in (("train", training), ("validation", line.get("validation", {}))):
                for tag, value in _flatten_scalars(values | {"metrics": line.get("metrics", {}).get(split)}):
                    self._writers[split].add_scalar(tag, value, loop.step)
        for (split, kind), picture in report.pictures.items():
            self._writers[split].add_image(kind, picture, loop.step, dataformats="HWC")
        for tag, values in report.histograms.items():
            self._writers["train"].add_histogram(tag, values.float().numpy(), loop.step, bins=40)


def _flatten_scalars(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_scalars(value, f"{prefix}{name}/")
        elif value is not None and not isinstance(value, bool):
            yield prefix + name, value
