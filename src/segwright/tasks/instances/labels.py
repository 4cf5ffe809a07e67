"""Masks with an id for each object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.labels.objects import renumber_objects
from segwright.data.labels.scheme import LabelScheme
from segwright.data.task_labels import LabelFacts, Resample, TaskLabels
from segwright.tasks.instances.flows import measure_reach
from segwright.volumes.box import Array
from segwright.volumes.ids import count_voxels, find_touching_voxels
from segwright.volumes.orientation import count_dims
from segwright.volumes.volume import Volume


@dataclass(frozen=True)
class ObjectFacts:
    """The voxel count of each object in a case, and the fraction of non-ignored voxels that objects cover."""

    sizes: Array
    filled: float
    reach: float
    """In 2D, how far the objects' voxels lie from their centroids."""
    bent: float
    """The fraction of the objects with voxels from which no straight path leads to the centroid."""


class ObjectMasks(TaskLabels):
    """The label is a `Volume` of object ids, with 0 for the background and -1 for ignored voxels."""

    numbers_objects = True

    def describe(self, dataset: Dataset) -> Description:
        return dataset.description.merge_objects()

    def read(self, case: Case, mask: Volume, description: Description) -> Volume:
        return mask.holding(renumber_objects(mask.array[0], description.ignore, cut=bool(case.box))[None])

    def to_classes(self, mask: Volume) -> Volume:
        """Return one foreground class without the voxels where objects touch, to keep their outlines and thickness."""
        ids = mask.array[0]
        classes = np.sign(ids).astype(np.int8) * ~find_touching_voxels(ids)
        if ids.max() > 0 and not (classes > 0).any():  # objects of one voxel
            classes.flat[np.argmax(ids)] = 1
        return mask.holding(classes[None])

    def measure(self, label: Volume) -> ObjectFacts:
        ids = label.array[0]
        voxels = count_voxels(np.maximum(ids, 0))[1:]
        filled = voxels.sum() / max(np.count_nonzero(ids >= 0), 1)
        reach, bent = measure_reach(np.maximum(ids, 0)) if count_dims(label) == 2 else (0.0, 0.0)
        return ObjectFacts(voxels[voxels > 0], filled, reach, bent)

    def encode_mask(self, mask: Volume, scheme: LabelScheme, resample: Resample) -> tuple[Array, Array]:
        ids = resample(mask, "nearest")
        return ids, np.sign(ids).astype(np.uint8)  # -1 wraps round to the ignored index

    def summarise(self, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> dict[str, Any]:
        voxels = np.concatenate([facts.details.sizes for facts in cases])
        spread = np.percentile(voxels, [0, 50, 100], method="lower").tolist()
        return {"objects": {"count": len(voxels), "voxels": spread}}

    def format_summary(self, summary: dict[str, Any]) -> str:
        minimum, median, maximum = summary["objects"]["voxels"]
        sizes = f"of {minimum} to {maximum} voxels, and {median} in the median"
        return f"Objects: {summary['objects']['count']}, {sizes}. If the values are classes, give --task semantic."
