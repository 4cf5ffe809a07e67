"""One class per image, from a column of `cases.csv` or from the name of the image's folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.case import Dataset
from segwright.data.description import Description
from segwright.data.image_labels import LABEL_COLUMNS, ImageLabels, case_table_path, open_case_table, read_listed_images
from segwright.data.labels.scheme import LabelScheme
from segwright.data.labels.values import smallest_type
from segwright.data.layouts.annotation_files import Images, assign_class_values, build_dataset
from segwright.data.layouts.annotation_formats import parse_class
from segwright.data.layouts.class_folders import find_class_folders, has_class_folders, image_root, read_class_folders
from segwright.data.splits.folds import Split
from segwright.data.task_labels import LabelFacts, MapCorners, collect_values
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.reports.tables import format_table
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume


class ClassLabels(ImageLabels):
    """The label is a class name. A training example's `annotations` contain the class index, shaped (1, 1)."""

    def parse(self, cell: str) -> str:
        return parse_class(cell)

    def find(self, data: Path, target: str | None, faults: Faults) -> Dataset:
        if target or (case_table_path(data).exists() and not find_class_folders(data)):  # else: one folder per class
            dataset = super().find(data, target, faults)
        else:
            images, annotations = read_class_folders(data, faults)
            dataset = build_dataset(data, annotations, faults, images)
        cases = dict(dataset.cases)
        for name, case in cases.items():
            cases[name] = replace(case, stratum=self.read(case, None, dataset.description))
        dataset = assign_class_values(replace(dataset, cases=cases), data)
        classes = dataset.description.classes
        if len(classes) < 2:
            raise InputError(f"{data}: all cases are of the class {format_list(classes)}. Add cases of another.")
        if len(classes) > max(len(cases) / 2, 4):
            message = "%s: its %d cases have %d classes, too many to learn. If they are continuous values, bin them."
            log.warning(message, data, len(cases), len(classes))
        return dataset

    def find_truth(self, ground_truth: Path, target: str | None, faults: Faults) -> dict[str, Any]:
        if case_table_path(ground_truth).exists():
            table, _ = open_case_table(ground_truth)
            if target or ground_truth.is_file() or set(LABEL_COLUMNS) & set(table.columns):
                return super().find_truth(ground_truth, target, faults)
        _, annotations = read_class_folders(ground_truth, faults)
        return {name: label.value for name, label in annotations.labels.items()}

    def find_images(self, path: Path) -> Images:
        root = path if path.is_dir() else path.parent
        listed_images = read_listed_images(case_table_path(path), Faults())  # errors are dropped: these are for figures
        if not listed_images and has_class_folders(image_root(root), volumes=not find_class_folders(root)):
            return read_class_folders(root, Faults())[0]
        return super().find_images(path)

    def to_mask(self, label: str, image: Volume, description: Description) -> Volume:
        dtype = smallest_type(0, len(description.classes))
        return image.holding(np.full((1, *image.shape), description.class_values([label])[0], dtype))

    def check_split(self, split: Split, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> None:
        super().check_split(split, scheme, cases)
        validation_values = collect_values(cases, set(split.validation) - set(split.train))
        untested = [structure.name for structure in scheme.structures if validation_values.isdisjoint(structure.values)]
        if validation_values and untested:
            message = "No validation case is of the class %s, so it is not scored. Use --fold cv to score every case."
            log.warning(message, format_list(untested))

    def encode_annotations(self, label: str, scheme: LabelScheme, to_network: MapCorners) -> Array:
        return np.array([scheme.structure_indices([label])], float)

    def format_summary(self, summary: dict[str, Any]) -> str:
        rows = [[name, f"{row['cases']} of {summary['cases']}"] for name, row in summary["classes"].items()]
        return format_table([["Class", "Cases"], *rows], text_columns=1)
