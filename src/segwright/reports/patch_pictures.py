"""The plug-in that draws patches with the model's outputs while it trains."""

import base64
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn

from segwright.datasets.labels import LabelScheme
from segwright.engine.hardware import autocast
from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.planning.observers import Kind, PicturesConfig
from segwright.reports.drawing import cut_out, fitted, save_picture, sheet, size_for, to_bytes
from segwright.reports.notebook import Output, in_notebook
from segwright.reports.palette import Legend
from segwright.sampling.batch import Batch
from segwright.sampling.patches import PatchStream
from segwright.volumes.box import Array

_SIDE = 112
_LOOKS, _LEAST_STEPS_BETWEEN = 4, 50
_MOST_TARGET_CHANNELS = 4
_UNIT = np.array([[0, 1]])


@dataclass(frozen=True)
class _Sample:
    """One slice of a patch, at the size that it is shown at. Truth and scores are (structures, height, width)."""

    picture: Array
    truth: Array
    scores: Array
    targets: Mapping[str, tuple[Array, Array]]
    """The values, channels first, and the weight."""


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
        self._legend = Legend.of(labels.structures, config.palette)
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
            count = config.rows ** (2 if "grid" in config.kinds else 1)
            samples = self._samples(loop, replace(stream, samples=count), loop.step if split == "train" else 0)
            report.pictures |= {(split, kind): self._drawn(kind, samples) for kind in config.kinds}
        for (split, kind), picture in report.pictures.items() if config.enabled or config.every else ():
            save_picture(self._folder / f"{split}-{kind}-{loop.step:06d}.png", picture)
        if config.notebook and in_notebook():
            rows = [[report.pictures[split, kind] for split in self._streams] for kind in config.kinds]
            Image.fromarray(sheet(rows, list(self._streams))).save(file := io.BytesIO(), "png")
            self._cell.show(
                {"image/png": base64.b64encode(file.getvalue()).decode(), "text/plain": f"Step {loop.step}"}
            )

    def _samples(self, loop: Loop, stream: PatchStream, step: int) -> list[_Sample]:
        """One at a time, so that they need no more memory than training does."""
        examples, outputs, samples = {e.name: e for e in stream.examples}, self._labels.structure_outputs(), []
        for slot in range(stream.samples):
            batch = stream.batch(step, slot, stream.samples)
            with loop.observing(), autocast(loop.device, loop.precision):
                scores = self._scores(loop.model, batch)
            example, truth = examples[batch.cases[0]], batch.targets["classes"].values[:, outputs]
            spacing = example.image.spacing
            axis = int(np.argmax(np.round(spacing, 6))) if len(spacing) == 3 else None
            size = size_for(np.delete(np.multiply(stream.patch, spacing), () if axis is None else axis), _SIDE)
            amounts = None if axis is None else truth[0].sum(0).movedim(axis, 0).flatten(1).sum(1)
            index = 0 if amounts is None else int(amounts.argmax()) if amounts.any() else len(amounts) // 2

            def shown(
                values: Tensor, axis: int | None = axis, index: int = index, size: tuple[int, ...] = size
            ) -> Array:
                planes = values[0] if axis is None else values[0].select(axis + 1, index)
                return np.moveaxis(fitted(planes.float().movedim(0, -1).cpu().numpy(), size), -1, 0)

            targets = {name: (shown(t.values), shown(t.weight)) for name, t in batch.targets.items()}
            picture = to_bytes(shown(batch.inputs["image"]), example.display)
            samples.append(_Sample(picture, shown(truth), shown(scores[:, outputs]), targets))
        return samples

    def _drawn(self, kind: Kind, samples: list[_Sample]) -> Array:
        rows = self._config.rows
        if kind == "grid":
            outputs = [self._coloured(sample.scores) for sample in samples]
            return sheet(
                [outputs[first : first + rows] for first in range(0, rows * rows, rows)], (), self._key(samples)
            )
        columns = [self._columns(kind, sample) for sample in samples[:rows]]
        return sheet([list(row.values()) for row in columns], list(columns[0]), self._key(samples[:rows]))

    def _columns(self, kind: Kind, sample: _Sample) -> dict[str, Array]:
        columns = {"input": sample.picture}
        if kind == "probability":
            foreground = sample.scores.max(0) if self._labels.regions else sample.scores.sum(0)
            return columns | {"label": self._coloured(sample.truth), "probability": to_bytes(foreground[None], _UNIT)}
        if kind == "tile":
            for name, (values, weight) in sample.targets.items():
                if name == "classes":
                    columns["target"] = self._coloured(sample.truth, soft=True)
                else:
                    columns |= {f"{name} {i}": to_bytes(v[None]) for i, v in enumerate(values[:_MOST_TARGET_CHANNELS])}
                columns["weight" + f" of {name}" * (len(sample.targets) > 1)] = to_bytes(weight[:1], _UNIT)
            return columns | {"output": self._coloured(sample.scores, soft=True)}
        if len(sample.truth) == 1:
            return columns | {
                "truth": cut_out(sample.picture, sample.truth[0]),
                "prediction": cut_out(sample.picture, sample.scores[0].round()),
            }
        return columns | {"label": self._coloured(sample.truth), "prediction": self._coloured(sample.scores)}

    def _numbers(self, shares: Array) -> Array:
        """Rows of the legend's table."""
        if self._labels.regions:
            return ((shares > 0.5) * np.arange(1, len(shares) + 1)[:, None, None]).max(0)
        return np.concatenate([1 - shares.sum(0, keepdims=True), shares]).argmax(0)

    def _coloured(self, shares: Array, *, soft: bool = False) -> Array:
        if not soft:
            return self._legend.table[self._numbers(shares)]
        if self._labels.regions:  # a later region covers those before it
            shares = shares * np.cumprod(np.concatenate([np.ones_like(shares[:1]), 1 - shares[:0:-1]]), 0)[::-1]
        return np.einsum("chw,ck->hwk", shares, self._legend.table[1:]).clip(0, 255).astype(np.uint8)

    def _key(self, samples: list[_Sample]) -> dict[str, str]:
        present = np.max([np.maximum(s.truth, s.scores).max((1, 2)) for s in samples], axis=0) > 0.3
        return {
            name: colour for (name, colour), held in zip(self._legend.colours.items(), present, strict=True) if held
        }
