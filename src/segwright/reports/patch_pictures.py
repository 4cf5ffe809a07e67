"""Draw previews during training: patches with their targets and outputs, and patches before and after mixing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from segwright.data.labels.scheme import LabelScheme
from segwright.engine.hardware import autocast
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.planning.observers import Kind, PicturesConfig
from segwright.reports.drawing import (
    Legend,
    cut_out,
    data_url,
    display_size,
    resize_picture,
    save_picture,
    sheet,
    to_rgb,
)
from segwright.reports.progress import Output, in_notebook
from segwright.sampling.batch import Batch
from segwright.sampling.patches import Example, PatchStream
from segwright.volumes.box import Array

_SIDE = 112
_MAX_TARGET_CHANNELS = 4
_UNIT = np.array([[0, 1]])
_Predict = Callable[[nn.Module, Batch], Tensor]  # returns the probability of each output of the label scheme
_TIMES_PER_RUN = 4
_MIN_STEP_GAP = 50
_PREVIEW_SIDE = 128
_PREVIEW_ROWS = 4


class Sample(NamedTuple):
    """One slice of a patch, at display size. `truth` and `scores` are shaped (structures, height, width)."""

    picture: Array
    truth: Array
    scores: Array
    targets: Mapping[str, tuple[Array, Array]]  # each target's values and weight, channels first


def predicted_alpha(foreground: Array) -> Array:
    """Return the probability where it exceeds 0.5, and 0 elsewhere."""
    return foreground * (foreground > 0.5)


class Sheets:
    """Draws the kinds of preview grid (sheet) that the settings ask for. `samples` is how many patches one needs."""

    def __init__(self, config: PicturesConfig, labels: LabelScheme) -> None:
        self.samples = config.rows ** (2 if "grid" in config.kinds else 1)
        self.config = config
        self._labels = labels
        self._legend = Legend(labels.structures, config.palette)

    def slice_patch(self, batch: Batch, scores: Tensor, spacing: Sequence[float], display: Array | None) -> Sample:
        """Return the slice with most foreground of the batch's first patch, across the axis of largest spacing."""
        outputs = self._labels.structure_outputs()
        image = batch.inputs["image"]
        truth = batch.targets["classes"].values[:, outputs]
        axis = int(np.argmax(np.round(spacing, 6))) if len(spacing) == 3 else None
        size = display_size(np.delete(np.multiply(image.shape[2:], spacing), () if axis is None else axis), _SIDE)
        foreground = truth[0].sum(0).expand(image.shape[2:]).movedim(axis or 0, 0).flatten(1).sum(1)
        index = int(foreground.argmax()) if foreground.max() > foreground.min() else len(foreground) // 2

        def take_slice(values: Tensor) -> Array:
            whole = values[0].expand(-1, *image.shape[2:])
            planes = whole if axis is None else whole.select(axis + 1, index)
            return np.moveaxis(resize_picture(planes.float().movedim(0, -1).cpu().numpy(), size), -1, 0)

        targets = {name: (take_slice(t.values), take_slice(t.weight)) for name, t in batch.targets.items()}
        return Sample(to_rgb(take_slice(image), display), take_slice(truth), take_slice(scores[:, outputs]), targets)

    def draw(self, kind: Kind, samples: list[Sample]) -> Array:
        """Return the sheet of the given kind."""
        rows = self.config.rows
        if kind == "grid":
            outputs = [self._colour(sample.scores) for sample in samples]
            grid = [outputs[first : first + rows] for first in range(0, rows * rows, rows)]
            return sheet(grid, (), self._key(samples))
        columns = [self._columns(kind, sample) for sample in samples[:rows]]
        return sheet([list(row.values()) for row in columns], list(columns[0]), self._key(samples[:rows]))

    def _columns(self, kind: Kind, sample: Sample) -> dict[str, Array]:
        columns = {"input": sample.picture}
        if kind == "probability":
            foreground = sample.scores.max(0) if self._labels.regions else sample.scores.sum(0)
            return columns | {"label": self._colour(sample.truth), "probability": to_rgb(foreground[None], _UNIT)}
        if kind == "tile":
            for name, (values, weight) in sample.targets.items():
                if name == "classes":
                    columns["target"] = self._blend(sample.truth)
                else:
                    columns |= {f"{name} {i}": to_rgb(v[None]) for i, v in enumerate(values[:_MAX_TARGET_CHANNELS])}
                columns[f"weight of {name}" if len(sample.targets) > 1 else "weight"] = to_rgb(weight[:1], _UNIT)
            return columns | {"output": self._blend(sample.scores)}
        if kind == "matting":
            true = sample.truth.max(0)
            predicted = predicted_alpha(sample.scores.max(0))
            return columns | {
                "true alpha": to_rgb(true[None], _UNIT),
                "predicted alpha": to_rgb(predicted[None], _UNIT),
                "true cut-out": cut_out(sample.picture, true),
                "predicted cut-out": cut_out(sample.picture, predicted),
            }
        if len(sample.truth) == 1:
            columns["truth"] = cut_out(sample.picture, sample.truth[0])
            return columns | {"prediction": cut_out(sample.picture, sample.scores[0].round())}
        return columns | {"label": self._colour(sample.truth), "prediction": self._colour(sample.scores)}

    def _colour(self, maps: Array) -> Array:
        if self._labels.regions:
            return self._legend.table[((maps > 0.5) * np.arange(1, len(maps) + 1)[:, None, None]).max(0)]
        return self._legend.table[np.concatenate([1 - maps.sum(0, keepdims=True), maps]).argmax(0)]

    def _blend(self, maps: Array) -> Array:
        if self._labels.regions:  # a later region covers those before it
            maps = maps * np.cumprod(np.concatenate([np.ones_like(maps[:1]), 1 - maps[:0:-1]]), 0)[::-1]
        return np.einsum("chw,ck->hwk", maps, self._legend.table[1:]).clip(0, 255).astype(np.uint8)

    def _key(self, samples: list[Sample]) -> dict[str, str]:
        present = np.max([np.maximum(s.truth, s.scores).max((1, 2)) for s in samples], axis=0) > 0.3
        return dict(compress(self._legend.colours.items(), present))


class Pictures(Plugin):
    """Adds pictures to a step's report, and saves or shows them if asked. Validation always shows the same patches."""

    name = "pictures"

    def __init__(
        self, sheets: Sheets, streams: Mapping[str, PatchStream], predict: _Predict, *, epoch: int, folder: Path
    ) -> None:
        super().__init__()
        self._sheets = sheets
        self._streams = streams
        self._predict = predict
        self._steps_per_epoch = epoch
        self._folder = folder
        self._notebook_output = Output()
        self._last_stage = 0
        self._last_step = 0

    def after_step(self, loop: Loop, report: Report) -> None:
        config = self._sheets.config
        stage = int(loop.progress * _TIMES_PER_RUN)
        if config.every is not None:
            is_due = config.is_due(loop.step, self._steps_per_epoch)
        else:
            is_due = loop.progress >= 1 or (stage > self._last_stage and loop.step >= self._last_step + _MIN_STEP_GAP)
        if not is_due or not config.kinds:
            return
        self._last_stage = stage
        self._last_step = loop.step
        for split, stream in self._streams.items():
            samples = self._sample(loop, stream, loop.step if split == "train" else 0)
            report.pictures |= {(split, kind): self._sheets.draw(kind, samples) for kind in config.kinds}
        if config.enabled or config.every:
            for (split, kind), picture in report.pictures.items():
                save_picture(self._folder / f"{split}-{kind}-{loop.step:06d}.png", picture)
        if config.notebook and in_notebook():
            rows = [[report.pictures[split, kind] for split in self._streams] for kind in config.kinds]
            encoded = data_url(sheet(rows, list(self._streams)), "png").partition(",")[2]
            self._notebook_output.show({"image/png": encoded, "text/plain": f"Step {loop.step}"})

    def _sample(self, loop: Loop, stream: PatchStream, step: int) -> list[Sample]:
        """Predict one patch at a time, so that previews need no more memory than training."""
        stream = replace(stream, samples=self._sheets.samples)
        examples = {example.name: example for example in stream.examples}
        samples = []
        for slot in range(stream.samples):
            batch = stream.batch(step, slot, stream.samples)
            with loop.observing(), autocast(loop.device, loop.precision):
                scores = self._predict(loop.model, batch)
            example = examples[batch.cases[0]]
            samples.append(self._sheets.slice_patch(batch, scores, example.image.spacing, example.display))
        return samples


class Previews(Plugin):
    """Saves an epoch's first batch before and after mixing. `epochs` is the number of epochs, by mixing method."""

    name = "previews"

    def __init__(self, epochs: Mapping[str, int], epoch: int, examples: Sequence[Example], folder: Path) -> None:
        super().__init__()
        self._epochs = epochs
        self._steps_per_epoch = epoch
        self._examples = examples
        self._folder = folder

    def before_step(self, loop: Loop) -> None:
        for name, count in self._epochs.items():
            if loop.step % self._steps_per_epoch or loop.step >= count * self._steps_per_epoch:
                continue
            phase = loop.active_phases()[-1]
            batch = phase.stream.batch(loop.step * phase.accumulate, 0, 1)
            mixed = batch.extras[name][0][1].inputs["image"]
            windows = {example.name: example.display for example in self._examples}
            rows = []
            for index, case in enumerate(batch.cases[:_PREVIEW_ROWS]):
                pair = np.stack([images[index].float().cpu().numpy() for images in (batch.inputs["image"], mixed)])
                if pair.ndim == 5:  # the slice that changed most
                    pair = pair[:, :, np.abs(pair[0] - pair[1]).sum((0, 2, 3)).argmax()]
                size = display_size(pair.shape[2:], _PREVIEW_SIDE)
                rows.append([resize_picture(to_rgb(image, windows[case]), size) for image in pair])
            save_picture(self._folder / f"{name}-{loop.step:06d}.png", sheet(rows, ["input", name]))
