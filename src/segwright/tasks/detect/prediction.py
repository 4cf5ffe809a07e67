"""Predict a bounding box at each peak of a class's heat map."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, max_pool3d

from segwright.data.annotations import BoundingBoxes, to_file_axes
from segwright.inference.prediction import BlendedScores, OutputSpec, Prediction, Transform
from segwright.inference.task import TablePrediction
from segwright.metrics.boxes import non_maximum_suppression
from segwright.planning.plan import DataProfile
from segwright.tasks.detect.training import OFFSET_GAIN
from segwright.volumes.box import Array

_MIN_SCORE = 0.01
_MAX_IOU = 0.5
_CORNERS = ("x0", "y0", "x1", "y1", "z0", "z1")


class BoxPrediction(TablePrediction):
    """Predicts an image's `boxes`. The outputs are a heat map for each class, then the sizes and the offsets."""

    data: DataProfile
    table = "boxes.csv"
    meaning = (
        "A box lies at each peak of a class's channel. There, a size is the natural logarithm of its side in voxels, "
        f"and its centre is offset * side / {OFFSET_GAIN} from the voxel's."
    )

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        return ["class", "score", *_CORNERS[: 2 * self.data.dims]]

    def describe_outputs(self) -> OutputSpec:
        return replace(super().describe_outputs(), reorient=reorient_boxes)

    def activate(self, logits: Tensor) -> Tensor:
        classes = len(self.class_names)
        return torch.cat([logits[:classes].sigmoid(), logits[classes:]])

    def decode(self, scores: BlendedScores) -> Prediction:
        classes, confidences, corners = find_boxes(scores.join(), len(self.class_names))
        corners = to_file_axes(scores.inverse.to_input(corners), scores.image).round(2)
        names = tuple(self.class_names[index] for index in classes)
        boxes = BoundingBoxes(names, corners, scores=tuple(confidences.round(5).tolist()))
        return Prediction(values={"boxes": boxes.select((np.ptp(corners, axis=1) > 0).all(1))})

    def result(self, prediction: Prediction) -> dict[str, Any]:
        return {"boxes": [dict(zip(self.columns, row, strict=False)) for row in self.rows(prediction)]}

    def rows(self, prediction: Prediction) -> list[list[Any]]:
        boxes = prediction.values["boxes"]
        rows = []
        for name, score, (low, high) in zip(boxes.names, boxes.scores, boxes.corners[..., ::-1].tolist(), strict=True):
            rows.append([name, score, *low[:2], *high[:2], *low[2:], *high[2:]])
        return rows


def find_boxes(scores: Tensor, classes: int) -> tuple[Array, Array, Array]:
    """Return the class indices, scores and corners (boxes, 2, axes) of the boxes in the outputs, the best first."""
    heat = scores[:classes]
    pool = max_pool2d if scores.ndim == 3 else max_pool3d
    is_peak = (heat == pool(heat, 3, 1, 1)) & (heat >= _MIN_SCORE)
    order = heat[is_peak].argsort(descending=True, stable=True)
    peaks = is_peak.nonzero()[order].numpy()
    confidences = heat[is_peak][order].double().numpy()
    log_sizes, offsets = np.split(scores[classes:].numpy()[:, *peaks[:, 1:].T].T.astype(float), 2, 1)
    sizes = np.exp(np.minimum(log_sizes, np.log(2 * max(heat.shape[1:]))))
    centres = peaks[:, 1:] + 0.5 + offsets * sizes / OFFSET_GAIN
    corners = np.stack([centres - sizes / 2, centres + sizes / 2], 1).clip(0, heat.shape[1:])
    kept = np.ones(len(peaks), bool)
    for index in range(classes):
        in_class = peaks[:, 0] == index
        kept[in_class] = non_maximum_suppression(corners[in_class], _MAX_IOU)
    return peaks[kept, 0], confidences[kept], corners[kept]


def reorient_boxes(batch: Tensor, transform: Transform) -> Tensor:
    """Swap the sizes and the offsets of swapped axes, and negate the offsets of flipped ones, in place."""
    dims = batch.ndim - 2
    if transform.swaps:
        for y, x in ((-dims - 2, -dims - 1), (-2, -1)):
            batch[:, [y, x]] = batch[:, [x, y]]
    batch[:, [axis - dims for axis in transform.flips]] *= -1
    return batch
