"""Masks with an id for each object."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segwright.data.case import Case, Dataset
from segwright.data.description import Description, class_spellings, name_key
from segwright.data.labels.objects import renumber_objects
from segwright.data.labels.scheme import LabelScheme
from segwright.data.naming import natural_sort_key
from segwright.data.object_classes import MAX_OBJECT_CLASSES, read_object_classes
from segwright.data.task_labels import LabelFacts, Resample, TaskLabels
from segwright.errors import format_list
from segwright.logs import log
from segwright.tasks.instances.classes import embed_classes
from segwright.tasks.instances.flows import measure_reach
from segwright.volumes.box import Array
from segwright.volumes.ids import count_voxels, find_touching_voxels
from segwright.volumes.orientation import count_dims
from segwright.volumes.volume import ObjectMask, Volume, get_classes


@dataclass(frozen=True)
class ObjectFacts:
    """The voxel count of each object in a case, and the fraction of non-ignored voxels that objects cover."""

    sizes: Array
    filled: float
    reach: float
    """In 2D, how far the objects' voxels lie from their centroids."""
    bent: float
    """The fraction of the objects with voxels from which no straight path leads to the centroid."""
    classes: Counter[str]
    """The number of objects of each class."""


class ObjectMasks(TaskLabels):
    """The label is a `Volume` of object ids, with 0 for the background and -1 for ignored voxels."""

    numbers_objects = True

    def describe(self, dataset: Dataset) -> Description:
        return dataset.description.merge_objects()

    def read(self, case: Case, mask: Volume, description: Description) -> Volume:
        ids = mask.holding(renumber_objects(mask.array[0], description.ignore, cut=bool(case.box))[None])
        return ObjectMask.of(ids, read_object_classes(case.label, mask, ids, description, case.box))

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
        return ObjectFacts(voxels[voxels > 0], filled, reach, bent, Counter(get_classes(label).values()))

    def make_scheme(self, dataset: Dataset, cases: Sequence[LabelFacts]) -> LabelScheme:
        scheme = super().make_scheme(dataset, cases)
        found = [name for facts in cases for name in facts.details.classes.elements()]
        names = sorted(class_spellings(found, dataset.root).values(), key=natural_sort_key)
        if len(names) > MAX_OBJECT_CLASSES:
            log.warning("The objects have %d names, which are too many for classes, so none is learnt.", len(names))
        if not 1 < len(names) <= MAX_OBJECT_CLASSES:
            return scheme
        unnamed = sum(len(facts.details.sizes) for facts in cases) - len(found)
        if unnamed:
            log.info("%d object(s) have no class. Their outlines are learnt all the same.", unnamed)
        return scheme.model_copy(update={"object_classes": tuple(names)})

    def encode_mask(self, mask: Volume, scheme: LabelScheme, resample: Resample) -> tuple[Array, Array]:
        ids = resample(mask, "nearest")
        foreground = np.sign(ids).astype(np.uint8)  # -1 wraps round to the ignored index
        if not scheme.object_classes:
            return ids, foreground
        ids = embed_classes(ids, get_classes(mask), scheme.object_classes)
        numbers = (ids + 1) // 2 % (len(scheme.object_classes) + 1)
        return ids, np.where(ids > 0, np.maximum(numbers, 1), foreground).astype(np.uint8)  # rare classes are sampled

    def summarise(self, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> dict[str, Any]:
        voxels = np.concatenate([facts.details.sizes for facts in cases])
        spread = np.percentile(voxels, [0, 50, 100], method="lower").tolist()
        counts = Counter(name_key(name) for facts in cases for name in facts.details.classes.elements())
        classes = {name: counts[name_key(name)] for name in scheme.object_classes}
        return {"objects": {"count": len(voxels), "voxels": spread} | ({"classes": classes} if classes else {})}

    def format_summary(self, summary: dict[str, Any]) -> str:
        minimum, median, maximum = summary["objects"]["voxels"]
        sizes = f"of {minimum} to {maximum} voxels, and {median} in the median"
        classes = [f"{name} ({count})" for name, count in summary["objects"].get("classes", {}).items()]
        if classes:
            return f"Objects: {summary['objects']['count']}, {sizes}. Their classes: {format_list(classes, 20)}."
        return f"Objects: {summary['objects']['count']}, {sizes}. If the values are classes, give --task semantic."
