"""Predict one class for a whole image."""

from typing import Any

from torch import Tensor

from segwright.inference.prediction import BlendedScores, Prediction
from segwright.inference.task import TablePrediction

PROBABILITY_PREFIX = "probability_"


class ClassPrediction(TablePrediction):
    """Predicts the `class` of an image or a text, and the `probabilities` of all classes."""

    table = "classes.csv"
    meaning = "The highest channel is the class."
    reads_class_folders = True

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        return ["class", *(PROBABILITY_PREFIX + name for name in self.class_names)]

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(0)

    def decode(self, scores: BlendedScores) -> Prediction:
        means = scores.join().flatten(1).mean(1)[self.labels.structure_outputs()]
        probabilities = dict(zip(self.class_names, means.tolist(), strict=True))
        likeliest = max(probabilities, key=probabilities.__getitem__)
        return Prediction(values={"class": likeliest, "probabilities": probabilities})

    def rows(self, prediction: Prediction) -> list[list[Any]]:
        probabilities = prediction.values["probabilities"].values()
        return [[prediction.values["class"], *(float(f"{probability:.6g}") for probability in probabilities)]]
