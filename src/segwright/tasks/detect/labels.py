"""A bounding box and a class for each object, from Pascal VOC, COCO or a table."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.annotations import Annotations
from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.labels.scheme import LabelScheme
from segwright.data.labels.values import smallest_type
from segwright.data.layouts.annotation_files import assign_class_values, build_dataset, find_annotations
from segwright.data.task_labels import LabelFacts, MapCorners, TaskLabels
from segwright.errors import Faults, InputError
from segwright.reports.tables import format_table
from segwright.volumes.box import Array
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume


class BoxLabels(TaskLabels):
    """The label is `BoundingBoxes`, on the axes of the image's array."""

    is_dense = False
    heading = "Boxes"

    def find(self, data: Path, target: str | None, faults: Faults) -> Dataset | None:
        annotations = find_annotations(data, faults)
        if annotations is None:
            raise InputError(f"{data}: holds no boxes. Give Pascal VOC files in labels/, a COCO file, or boxes.csv.")
        if not annotations.are_boxes:
            file = next(iter(annotations.files.values()), data)
            raise InputError(f"{file}: holds points, and detect needs boxes. Give --task count.")
        return assign_class_values(build_dataset(data, annotations, faults), data)

    def read(self, case: Case, mask: Volume | None, description: Description) -> Annotations:
        assert isinstance(case.annotation, Annotations)
        objects = case.annotation.align_to(read(case.images[0]))
        return objects.crop(case.box) if case.box else objects

    def to_mask(self, label: Annotations, image: Volume, description: Description) -> Volume:
        """Return a mask of the boxes filled with their class values, with smaller boxes on top."""
        values = description.class_values(label.names)
        mask = np.zeros((1, *image.shape), smallest_type(0, len(description.classes)))
        for index in np.argsort(-np.ptp(label.corners, axis=1).prod(1)):
            low, high = label.corners[index]
            mask[0][tuple(map(slice, np.floor(low).astype(int), np.ceil(high).astype(int)))] = values[index]
        return image.holding(mask)

    def measure(self, label: Annotations) -> Any:
        return label

    def encode_annotations(self, label: Annotations, scheme: LabelScheme, to_network: MapCorners) -> Array:
        """Return a row for each object: its class's index, its low corner and its high corner."""
        corners = to_network(label.corners)
        return np.column_stack([scheme.structure_indices(label.names), corners[:, 0], corners[:, 1]])

    def summarise(self, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> dict[str, Any]:
        names = [facts.details.names for facts in cases]
        counts = Counter(index for in_case in names for index in scheme.structure_indices(in_case))
        spread = np.percentile(list(map(len, names)), [0, 50, 100], method="lower").tolist()
        classes = {structure.name: counts[index] for index, structure in enumerate(scheme.structures)}
        return {"marks": {"a_case": spread, "classes": classes}}

    def format_summary(self, summary: dict[str, Any]) -> str:
        rows = [
            [name, f"{row['cases']} of {summary['cases']}", str(summary["marks"]["classes"][name])]
            for name, row in summary["classes"].items()
        ]
        minimum, median, maximum = summary["marks"]["a_case"]
        table = format_table([["Class", "Cases", self.heading], *rows], text_columns=1)
        return f"{table}\nA case has {minimum} to {maximum}, and {median} in the median."
