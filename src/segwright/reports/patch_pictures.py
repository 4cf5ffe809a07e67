"""The plug-in that draws patches with the model's outputs while it trains."""

import base64
import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from PIL import Image
from torch import Tensor, nn

from segwright.data.labels import LabelScheme
from segwright.engine.hardware import autocast
from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.planning.observers import PicturesConfig
from segwright.reports.drawing import save_picture, sheet
from segwright.reports.notebook import Output, in_notebook
from segwright.reports.patch_sheets import Sample, Sheets
from segwright.sampling.batch import Batch
from segwright.sampling.patches import PatchStream

_LOOKS, _LEAST_STEPS_BETWEEN = 4, 50


class Pictures(Plugin):
    """Adds pictures to a step's report, and saves or shows them if asked. Validation shows the same patches each time.

    `scores` gives the probabilities of a batch, with a channel for each of the labels' outputs.
    """

    name = "pictures"

    def __init__(
        self,
        config: PicturesConfig,
        streams: Mapping[str, PatchStream],
        scores: Callable[[nn.Module, Batch], Tensor],
        labels: LabelScheme,
        *,
        epoch: int,
        folder: Path,
    ) -> None:
        super().__init__()
        self._config, self._streams, self._scores, self._labels = config, streams, scores, labels
        self._epoch, self._folder, self._cell = epoch, folder, Output()
        self._sheets = Sheets(config, labels)
        self._last = (0, 0)

    def after_step(self, loop: Loop, report: Report) -> None:
        config, stretch = self._config, int(loop.progress * _LOOKS)
        if config.every is not None:
            is_due = config.is_due(loop.step, self._epoch)
        else:
            is_due = loop.progress >= 1 or (
                stretch > self._last[0] and loop.step >= self._last[1] + _LEAST_STEPS_BETWEEN
            )
        if not is_due or not config.kinds:
            return
        self._last = (stretch, loop.step)
        for split, stream in self._streams.items():
            samples = self._samples(
                loop, replace(stream, samples=self._sheets.samples), loop.step if split == "train" else 0
            )
            report.pictures |= {(split, kind): self._sheets.drawn(kind, samples) for kind in config.kinds}
        for (split, kind), picture in report.pictures.items() if config.enabled or config.every else ():
            save_picture(self._folder / f"{split}-{kind}-{loop.step:06d}.png", picture)
        if config.notebook and in_notebook():
            rows = [[report.pictures[split, kind] for split in self._streams] for kind in config.kinds]
            Image.fromarray(sheet(rows, list(self._streams))).save(file := io.BytesIO(), "png")
            self._cell.show(
                {"image/png": base64.b64encode(file.getvalue()).decode(), "text/plain": f"Step {loop.step}"}
            )

    def _samples(self, loop: Loop, stream: PatchStream, step: int) -> list[Sample]:
        """One at a time, so that they need no more memory than training does."""
        examples, outputs, samples = {e.name: e for e in stream.examples}, self._labels.structure_outputs(), []
        for slot in range(stream.samples):
            batch = stream.batch(step, slot, stream.samples)
            with loop.observing(), autocast(loop.device, loop.precision):
                scores = self._scores(loop.model, batch)
            example = examples[batch.cases[0]]
            samples.append(Sample.of(batch, scores, outputs, example.image.spacing, example.display))
        return samples
