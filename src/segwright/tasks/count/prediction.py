"""Predict a density map, whose sum is the number of objects."""

from typing import Any

import torch
from torch import Tensor

from segwright.inference.prediction import BlendedScores, OutputSpec, Prediction
from segwright.inference.task import TablePrediction
from segwright.planning.plan import Plan
from segwright.volumes.ids import label_components
from segwright.volumes.resampling import Resize


class CountPrediction(TablePrediction):
    """Predicts an image's `count`, its `density` map, and a mask of the objects."""

    plan: Plan
    writes_masks = True
    table = "counts.csv"
    columns = ("count",)
    maps = ("density",)
    output_settings = ("count",)

    def describe_outputs(self) -> OutputSpec:
        names = ["background", *self.class_names, "density"]
        return OutputSpec(names=names, activate=self.activate, meaning="The count is the sum of the density.")

    def activate(self, logits: Tensor) -> Tensor:
        return torch.cat([logits[:2].softmax(0), logits[2:] / self.plan.count.gain(self.plan.target_spacing)])

    def decode(self, scores: BlendedScores) -> Prediction:
        inverse = scores.inverse
        _, foreground, density = scores.join().split(1)
        count = density.double().sum().item()
        density = _resize_keeping_sum(density, Resize(inverse.resize.new, inverse.resize.old), count)
        has_mask = any(goal.name == "segmentation" and goal.weight for goal in self.plan.count.objectives)
        mask = inverse.restore([foreground], lambda tile: ((tile[0] > 0.5) & has_mask).byte())
        return Prediction(
            mask=scores.image.holding(self.labels.to_values(mask)[None]),
            maps={"density": scores.image.holding(inverse.uncrop(density.numpy()))},
            values={"count": max(count, 0), "components": int(label_components(mask != 0).max()) if has_mask else None},
        )

    def result(self, prediction: Prediction) -> dict[str, Any]:
        assert prediction.mask
        return {"count": prediction.values["count"], **prediction.maps, "mask": self.encode_mask(prediction.mask)}

    def rows(self, prediction: Prediction) -> list[list[Any]]:
        return [[round(prediction.values["count"], 2)]]


def _resize_keeping_sum(density: Tensor, resize: Resize, total: float) -> Tensor:
    resized = resize.values(density)
    resized = resized * (density.numel() / resized.numel())
    return resized + (total - resized.double().sum().item()) * resized.abs() / resized.abs().sum().clamp_min(1e-12)
