"""What a model says of a case when that is no mask, and the tables that hold it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from segwright.data import mark_files
from segwright.data.marks import Marks
from segwright.data.table import Table, column_name, read_table
from segwright.errors import InputError, format_list

TABLES = {"count": "counts.csv", "detect": "boxes.csv", "classify": "classes.csv"}
PROBABILITY = "probability_"
_GUARD = re.compile(r"^'(?=\s*[=+@-])")


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Each task fills its own fields."""

    count: float = 0.0
    components: int | None = None
    """Of the mask that goes with a count."""
    boxes: Marks = field(default_factory=lambda: Marks((), mark_files.NO_ENDS))
    """With axes (z, y, x) and with scores."""
    name: str = ""
    probabilities: dict[str, float] = field(default_factory=dict)

    def rows(self, task: str) -> list[dict[str, object]]:
        """Its rows in the task's table, without the case."""
        if task == "count":
            return [{"count": round(self.count, 2)}]
        if task == "classify":
            return [
                {"class": self.name} | {PROBABILITY + name: float(f"{p:.6g}") for name, p in self.probabilities.items()}
            ]
        boxes, corners = self.boxes, corner_names(self.boxes.ends.shape[2])
        return [
            {"class": name, "score": round(score, 5)}
            | {c: round(float(ends[int(c[1]), -1 - "xyz".index(c[0])]), 2) for c in corners}
            for name, score, ends in zip(boxes.names, boxes.scores, boxes.ends, strict=True)
        ]


def corner_names(dims: int) -> list[str]:
    return ["x0", "y0", "x1", "y1", "z0", "z1"][: 2 * dims]


def read_findings(path: Path) -> tuple[str, dict[str, Prediction]]:
    """The task, as the columns show, and each case's finding."""
    if (table := read_table(path, lambda name: name in mark_files.CASE)) is None:
        raise InputError(f"{path}: has no column named case. Add one with the images' names.")
    rows = {number: [_GUARD.sub("", cell) for cell in row] for number, row in table.rows.items()}
    table = Table(path, table.columns, rows, table.header_row)
    if mark_files.holds_boxes(table):
        return "detect", {name: Prediction(boxes=boxes) for name, boxes in mark_files.in_table(table).items()}
    if "count" in table.columns:
        counts = _filled(table, "count")
        if negative := [number for number, count in counts.items() if count < 0]:
            raise InputError(f"{path}, row {negative[0]}: its count is below 0. Correct it.")
        return "count", {name: Prediction(count=counts[number]) for name, number in _row_of_each(table).items()}
    if (names := table.column("class")) is None:
        raise InputError(
            f"{path}: its header, row {table.header_row}, holds {format_list(table.columns, 12)}. "
            "It needs the column count, or class, or class, score, x0, y0, x1 and y1."
        )
    if blank := [number for number, name in names.items() if not name]:
        raise InputError(f"{path}, row {blank[0]}: has no class. Fill it in, or remove the row.")
    spelt = {column_name(PROBABILITY + name): name for name in names.values()}
    columns = {
        spelt.get(c, c.removeprefix(PROBABILITY)): _filled(table, c) for c in table.columns if c.startswith(PROBABILITY)
    }
    return "classify", {
        name: Prediction(
            name=mark_files.as_class(names[number]),
            probabilities={key: cells[number] for key, cells in columns.items()},
        )
        for name, number in _row_of_each(table).items()
    }


def _filled(table: Table, column: str) -> dict[int, float]:
    numbers = mark_files.numbers(table, column)
    if lacking := [number for number in table.rows if number not in numbers]:
        raise InputError(f"{table.path}, row {lacking[0]}: has no {column}. Fill it in, or remove the row.")
    return numbers


def _row_of_each(table: Table) -> dict[str, int]:
    rows: dict[str, int] = {}
    for number, name in (mark_files.first_column(table, mark_files.CASE) or {}).items():
        if not name:
            raise InputError(f"{table.path}, row {number}: has no case. Fill it in, or remove the row.")
        if rows.setdefault(name, number) != number:
            raise InputError(f"{table.path}: rows {rows[name]} and {number} are both for {name}. Keep one.")
    return rows
