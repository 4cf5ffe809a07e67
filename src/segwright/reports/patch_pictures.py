"""The plug-in that draws patches with the model's outputs while it trains."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from segwright.data.labels.scheme import LabelScheme
from segwright.engine.hardware import autocast
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.planning.observers import PicturesConfig
from segwright.reports.drawing import data_url, save_picture, sheet
from segwright.reports.notebook import Output, in_notebook
from segwright.reports.patch_sheets import Sample, Sheets
from segwright.sampling.batch import Batch
from segwright.sampling.patches import PatchStream

_TIMES_A_RUN = 4
_LEAST_GAP = 50  # steps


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
        self._config = config
        self._streams = streams
        self._scores = scores
        self._outputs = labels.structure_outputs()
        self._epoch = epoch
        self._folder = folder
        self._cell = Output()
        self._sheets = Sheets(config, labels)
        self._last_stretch = 0
        self._last_step = 0

    def after_step(self, loop: Loop, report: Report) -> None:
        config = self._config
        stretch = int(loop.progress * _TIMES_A_RUN)
        if config.every is not None:
            is_due = config.is_due(loop.step, self._epoch)
        else:
            is_due = loop.progress >= 1 or (stretch > self._last_stretch and loop.step >= self._last_step + _LEAST_GAP)
        if not is_due or not config.kinds:
            return
        self._last_stretch = stretch
        self._last_step = loop.step
        for split, stream in self._streams.items():
            samples = self._predict(loop, stream, loop.step if split == "train" else 0)
            report.pictures |= {(split, kind): self._sheets.draw(kind, samples) for kind in config.kinds}
        if config.enabled or config.every:
            for (split, kind), picture in report.pictures.items():
                save_picture(self._folder / f"{split}-{kind}-{loop.step:06d}.png", picture)
        if config.notebook and in_notebook():
            rows = [[report.pictures[split, kind] for split in self._streams] for kind in config.kinds]
            encoded = data_url(sheet(rows, list(self._streams)), "png").partition(",")[2]
            self._cell.show({"image/png": encoded, "text/plain": f"Step {loop.step}"})

    def _predict(self, loop: Loop, stream: PatchStream, step: int) -> list[Sample]:
        """Predict one patch at a time, so that they need no more memory than training does."""
        stream = replace(stream, samples=self._sheets.samples)
        examples = {example.name: example for example in stream.examples}
        samples = []
        for slot in range(stream.samples):
            batch = stream.batch(step, slot, stream.samples)
            with loop.observing(), autocast(loop.device, loop.precision):
                scores = self._scores(loop.model, batch)
            example = examples[batch.cases[0]]
            samples.append(Sample.from_batch(batch, scores, self._outputs, example.image.spacing, example.display))
        return samples
