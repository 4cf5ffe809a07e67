"""Draw sheets of patches beside their targets and a model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.planning.observers import Kind, PicturesConfig
from segwright.reports.drawing import cut_out, display_size, resize_picture, sheet, to_bytes
from segwright.reports.palette import Legend
from segwright.sampling.batch import Batch
from segwright.volumes.box import Array

_SIDE = 112
_MOST_TARGET_CHANNELS = 4
_UNIT = np.array([[0, 1]])


@dataclass(frozen=True)
class Sample:
    """One slice of a patch, at the size that it is shown at. Truth and scores are (structures, height, width)."""

    picture: Array
    truth: Array
    scores: Array
    targets: Mapping[str, tuple[Array, Array]]
    """The values, channels first, and the weight."""

    @staticmethod
    def from_batch(
        batch: Batch, scores: Tensor, outputs: Sequence[int], spacing: Sequence[float], display: Array | None
    ) -> "Sample":
        """Return a slice of the batch's first patch: across its thickest axis, where it has most foreground."""
        image = batch.inputs["image"]
        truth = batch.targets["classes"].values[:, outputs]
        axis = int(np.argmax(np.round(spacing, 6))) if len(spacing) == 3 else None
        size = display_size(np.delete(np.multiply(image.shape[2:], spacing), () if axis is None else axis), _SIDE)
        amounts = truth[0].sum(0).expand(image.shape[2:]).movedim(axis or 0, 0).flatten(1).sum(1)
        index = int(amounts.argmax()) if amounts.max() > amounts.min() else len(amounts) // 2

        def shown(values: Tensor) -> Array:
            whole = values[0].expand(-1, *image.shape[2:])
            planes = whole if axis is None else whole.select(axis + 1, index)
            return np.moveaxis(resize_picture(planes.float().movedim(0, -1).cpu().numpy(), size), -1, 0)

        targets = {name: (shown(t.values), shown(t.weight)) for name, t in batch.targets.items()}
        return Sample(to_bytes(shown(image), display), shown(truth), shown(scores[:, outputs]), targets)


def predicted_alpha(foreground: Array) -> Array:
    """Return the probability where the foreground wins, and 0 elsewhere."""
    return foreground * (foreground > 0.5)


class Sheets:
    """Draws the kinds of sheet that the settings ask for, each from `samples` samples."""

    def __init__(self, config: PicturesConfig, labels: LabelScheme) -> None:
        self.samples = config.rows ** (2 if "grid" in config.kinds else 1)
        self._rows = config.rows
        self._labels = labels
        self._legend = Legend.for_classes(labels.structures, config.palette)

    def draw(self, kind: Kind, samples: list[Sample]) -> Array:
        """Return one sheet of that kind."""
        rows = self._rows
        if kind == "grid":
            outputs = [self._colour(sample.scores) for sample in samples]
            return sheet(
                [outputs[first : first + rows] for first in range(0, rows * rows, rows)], (), self._key(samples)
            )
        columns = [self._columns(kind, sample) for sample in samples[:rows]]
        return sheet([list(row.values()) for row in columns], list(columns[0]), self._key(samples[:rows]))

    def _columns(self, kind: Kind, sample: Sample) -> dict[str, Array]:
        columns = {"input": sample.picture}
        if kind == "probability":
            foreground = sample.scores.max(0) if self._labels.regions else sample.scores.sum(0)
            return columns | {"label": self._colour(sample.truth), "probability": to_bytes(foreground[None], _UNIT)}
        if kind == "tile":
            for name, (values, weight) in sample.targets.items():
                if name == "classes":
                    columns["target"] = self._colour(sample.truth, soft=True)
                else:
                    columns |= {f"{name} {i}": to_bytes(v[None]) for i, v in enumerate(values[:_MOST_TARGET_CHANNELS])}
                columns[f"weight of {name}" if len(sample.targets) > 1 else "weight"] = to_bytes(weight[:1], _UNIT)
            return columns | {"output": self._colour(sample.scores, soft=True)}
        if kind == "matting":
            true = sample.truth.max(0)
            predicted = predicted_alpha(sample.scores.max(0))
            return columns | {
                "true alpha": to_bytes(true[None], _UNIT),
                "predicted alpha": to_bytes(predicted[None], _UNIT),
                "true cut-out": cut_out(sample.picture, true),
                "predicted cut-out": cut_out(sample.picture, predicted),
            }
        if len(sample.truth) == 1:
            return columns | {
                "truth": cut_out(sample.picture, sample.truth[0]),
                "prediction": cut_out(sample.picture, sample.scores[0].round()),
            }
        return columns | {"label": self._colour(sample.truth), "prediction": self._colour(sample.scores)}

    def _table_rows(self, shares: Array) -> Array:
        if self._labels.regions:
            return ((shares > 0.5) * np.arange(1, len(shares) + 1)[:, None, None]).max(0)
        return np.concatenate([1 - shares.sum(0, keepdims=True), shares]).argmax(0)

    def _colour(self, shares: Array, *, soft: bool = False) -> Array:
        if not soft:
            return self._legend.table[self._table_rows(shares)]
        if self._labels.regions:  # a later region covers those before it
            shares = shares * np.cumprod(np.concatenate([np.ones_like(shares[:1]), 1 - shares[:0:-1]]), 0)[::-1]
        return np.einsum("chw,ck->hwk", shares, self._legend.table[1:]).clip(0, 255).astype(np.uint8)

    def _key(self, samples: list[Sample]) -> dict[str, str]:
        present = np.max([np.maximum(s.truth, s.scores).max((1, 2)) for s in samples], axis=0) > 0.3
        return dict(compress(self._legend.colours.items(), present))
