"""Predict a class for each voxel, and remove the pieces that the plan or the validation found to be mistakes."""

from collections.abc import Callable
from functools import partial

from segwright.data.label_record import LabelRecord
from segwright.inference.components import StrayRemoval, keep_largest
from segwright.inference.task import TaskPrediction
from segwright.volumes.box import Array

_MAX_UNAMBIGUOUS_CLASSES = 3  # `evaluate` never mistakes this few values for object ids


class SemanticPrediction(TaskPrediction):
    """Predicts masks with the training labels' values."""

    tuned_keys = ("largest_only",)

    def postprocessing(self) -> list[Callable[[Array], None]]:
        names = self.tuned.get("largest_only")
        steps: list[Callable[[Array], None]] = [partial(keep_largest, labels=self.labels, names=names)] if names else []
        if self.plan and any(self.plan.postprocessing.strays):
            steps.append(StrayRemoval(self.labels, self.plan.postprocessing.strays))
        return steps

    def label_record(self) -> LabelRecord:
        labels = self.labels
        update: dict[str, object] = {"task": self.name if len(labels.structures) > _MAX_UNAMBIGUOUS_CLASSES else None}
        if self.plan:
            # 0 can be a class, as for membranes annotated in black. With an ignore label, 0 is rarely annotated.
            is_class = labels.values[0] == 0 and not labels.regions and labels.ignore is None
            update["background"] = self.plan.loss.dice_background and is_class
            update["soft_labels"] = self.plan.soft_labels
        return super().label_record().model_copy(update=update)
