"""Image-level labels, read from a column of `cases.csv`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.annotations import ImageLabel
from segwright.data.case import Case, Dataset
from segwright.data.description import Description, name_key
from segwright.data.labels.scheme import LabelScheme
from segwright.data.layouts.annotation_files import CaseLabels, Images, build_dataset, find_images
from segwright.data.layouts.annotation_formats import CASE_COLUMNS, MISSING_CELLS, case_name, first_column, parse_class
from segwright.data.layouts.case_table import has_image_column, read_case_names, read_table_images
from segwright.data.splits.folds import Split
from segwright.data.table import Table, column_name, read_table
from segwright.data.task_labels import LabelFacts, MapCorners, TaskLabels
from segwright.errors import Faults, InputError, format_list
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

LABEL_COLUMNS = ("class", "label")  # tried if `target` is not set


class ImageLabels(TaskLabels):
    """One label per case, from the column of `cases.csv` named by the setting `target`. It defines no classes.

    By default the label is a float. Evaluation receives it unchanged, and a training example has it as its
    `annotations`, of shape (1, 1). For another type, override `parse`, and `encode_annotations` unless it is a list of
    numbers.
    """

    is_dense = False
    can_be_chunked = False

    def parse(self, cell: str) -> Any:
        """Return the label in a table cell. A `ValueError` is reported with the cell's file and row."""
        number = float(cell)
        if not np.isfinite(number):
            raise ValueError("it is not a finite number")
        return number

    def find(self, data: Path, target: str | None, faults: Faults) -> Dataset:
        table, names = open_case_table(data)
        images = read_listed_images(table.path, faults) or find_images(data, faults)
        faults_before = len(faults)
        labels = read_label_column(table, target, names, faults, self.parse)
        if len(faults) > faults_before:  # do not also report an invalid row's image as unlabelled
            invalid_cases = set(map(case_name, names.values())) - set(map(case_name, labels))
            images = {name: paths for name, paths in images.items() if name not in invalid_cases}
        return build_dataset(data, CaseLabels(ImageLabel, labels, dict.fromkeys(labels, table.path)), faults, images)

    def find_truth(self, ground_truth: Path, target: str | None, faults: Faults) -> dict[str, Any]:
        """Return the label of each case in a table or a data folder, for evaluation. It needs no images."""
        table, names = open_case_table(ground_truth)
        labels = read_label_column(table, target, names, faults, self.parse)
        return {name: label.value for name, label in labels.items()}

    def find_images(self, path: Path) -> Images:
        return read_listed_images(case_table_path(path), Faults()) or super().find_images(path)

    def read(self, case: Case, mask: None, description: Description) -> Any:
        assert isinstance(case.annotation, ImageLabel)
        return case.annotation.value

    def to_mask(self, label: Any, image: Volume, description: Description) -> Volume:
        return image.holding(np.ones((1, *image.shape), np.uint8))

    def measure(self, label: Any) -> Any:
        return label

    def make_scheme(self, dataset: Dataset, cases: Sequence[LabelFacts]) -> LabelScheme:
        if dataset.description.classes:
            return super().make_scheme(dataset, cases)
        return LabelScheme(values=(1,), structures=())

    def check_split(self, split: Split, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> None:
        if scheme.structures:
            super().check_split(split, scheme, cases)

    def encode_annotations(self, label: Any, scheme: LabelScheme, to_network: MapCorners) -> Array:
        return np.array(label, float).reshape(1, -1)


def case_table_path(data: Path) -> Path:
    """Return the path of a data folder's table of cases, or `data` itself if that is a file."""
    return data if data.is_file() else data / "cases.csv"


def open_case_table(data: Path) -> tuple[Table, dict[int, str]]:
    """Return the table of cases, and the name of the case in each of its rows."""
    path = case_table_path(data)
    if not path.exists():
        raise InputError(f"{path}: does not exist, and target names one of its columns. Add it.")
    table = read_table(path, lambda name: name in CASE_COLUMNS)
    if table is None:
        raise InputError(f"{path}: has no column named case. Add one with the images' names.")
    if read_listed_images(path, Faults()):
        return table, read_case_names(path)
    return table, first_column(table, CASE_COLUMNS) or {}


def read_label_column(
    table: Table, target: str | None, names: dict[int, str], faults: Faults, parse: Callable[[str], Any] = parse_class
) -> dict[str, ImageLabel]:
    """Return each case's label from the column `target`, or else `class` or `label`. `names` has each row's case."""
    column = column_name(target) if target else next((name for name in LABEL_COLUMNS if name in table.columns), "")
    cells = table.column(column) if column else None
    if cells is None:
        problem = f"has no column {target}" if target else "does not say which column holds the label"
        columns = format_list(filter(None, table.columns), 20)
        raise InputError(f"{table.where} {problem}. Give --set target= one of {columns}.")
    labels = {}
    first_rows: dict[str, int] = {}
    for number, name in names.items():
        where = f"{table.path}, row {number}"
        with faults.collect():
            if not name or cells[number].lower() in MISSING_CELLS:
                problem = f"the case {name} has no {column}" if name else "has no case"
                raise InputError(f"{where}: {problem}. Fill it in, or remove the row.")
            try:
                value = parse(cells[number])
            except ValueError as error:
                raise InputError(f"{where}: {column} is {cells[number][:40]!r} ({error}). Correct it.") from error
            first = first_rows.setdefault(name, number)
            if name_key(str(parse(cells[first]))) != name_key(str(value)):
                raise InputError(f"{table.path}: rows {first} and {number} give {name} two labels. Keep one.")
            labels[name] = ImageLabel(value, where)
    return labels


def read_listed_images(path: Path, faults: Faults) -> Images:
    """Return the images that the table lists by path. A column of bare names yields no images and no error."""
    return read_table_images(path, faults) if has_image_column(path) and read_table_images(path, Faults()) else {}
