"""Read points and bounding boxes from CSV tables."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from segwright.data.annotations import BoundingBoxes, Points
from segwright.data.table import Table, read_table
from segwright.errors import InputError, format_list
from segwright.storage.text import read_text
from segwright.volumes.box import Array
from segwright.volumes.formats.names import stem

CASE_COLUMNS = ("case", "image", "filename", "file", "image_id")
MISSING_CELLS = ("", "na", "n/a", "nan", "null", "#n/a", "?")
_CLASS_COLUMNS = ("class", "label", "name", "category", "class_name", "type")
_SCORE_COLUMNS = ("score", "confidence", "conf")
_KEY_COLUMN = re.compile(r"[xy](_?min|_?max|[012])?(_?\(\w+\))?|axis_\d|case|image|filename")
log = logging.getLogger(__name__)


class Row(NamedTuple):
    """One point or box as its file gives it, with corners in the order (z, y, x)."""

    name: str
    low: Sequence[float]
    high: Sequence[float]
    source: str
    score: float = 1


def case_name(cell: str) -> str:
    """Return the case that a cell refers to by its name or by a path."""
    return stem(Path(PureWindowsPath(cell).name))


def parse_class(cell: str) -> str:
    """Return the class name in a cell, without the decimals that a spreadsheet may add to a number."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def open_annotation_table(path: Path) -> Table:
    """Return the table in a file of points or boxes."""
    table = read_table(path, _KEY_COLUMN.fullmatch)
    if table is None:
        raise InputError(
            f"{path}: its header, row 1, '{read_text(path).strip().splitlines()[0][:80]}', is not known. "
            "Name the columns case, x and y, or case, class, x0, y0, x1 and y1."
        )
    return table


def holds_boxes(table: Table) -> bool:
    """Return whether the table's columns are those of boxes, and not of points."""
    return any(re.fullmatch(r"x(_?min|_?max|[012])", name) for name in table.columns)


def read_annotations(table: Table, *, case: str | None = None) -> dict[str, Points | BoundingBoxes]:
    """Return the points or boxes of each case. A table that serves one `case` needs no column for it."""
    are_boxes = holds_boxes(table)
    sizes = {"width", "w", "vertex_index"}.intersection(table.columns)
    if not are_boxes and sizes and ("height" in table.columns or sizes != {"width"}):
        raise InputError(f"{table.where} holds {min(sizes)}. Remove it, or give boxes by their corners, x0 to y1.")
    low_columns, high_columns = _find_corner_columns(table)
    positions = {column: read_numbers(table, column) for column in low_columns + high_columns}
    cases = first_column(table, CASE_COLUMNS)
    if cases is None and case is None:
        raise InputError(f"{table.where} holds {format_list(table.columns, 12)}, but no column named case. Add one.")
    classes = first_column(table, _CLASS_COLUMNS) if are_boxes else None
    _check_other_columns(table, positions, lacks_classes=are_boxes and classes is None)
    scores = read_numbers(table, next((name for name in _SCORE_COLUMNS if name in table.columns), "score"))

    rows: dict[str, list[Row]] = {case: []} if case else {}
    for number in table.rows:
        where = f"{table.path}, row {number}"
        listed = cases[number] if cases else ""
        if case and listed and case not in (listed, case_name(listed)):
            raise InputError(f"{where}: is for the case {listed}, but the file is that of {case}. Move the row.")
        case_rows = rows.setdefault(case or listed, [])
        missing = [column for column, cells in positions.items() if number not in cells]
        if not (case or listed):
            missing = ["case"]
        elif len(missing) == len(positions):
            continue  # a case with no objects
        if classes and classes[number].lower() in MISSING_CELLS:
            missing.append("class")
        if scores and number not in scores:
            missing.append("score")
        if missing:
            raise InputError(f"{where}: has no {missing[0]}. Fill it in, or remove the row.")
        name = parse_class(classes[number]) if classes else "object"
        low = [positions[column][number] for column in low_columns]
        high = [positions[column][number] for column in high_columns]
        case_rows.append(Row(name, low, high, where, scores.get(number, 1)))
    return {name: make_boxes(found) if are_boxes else _make_points(found) for name, found in rows.items()}


def first_column(table: Table, names: Iterable[str]) -> dict[int, str] | None:
    """Return the cells, by row, of the first of these columns that the table has."""
    return next((table.column(name) for name in names if name in table.columns), None)


def read_numbers(table: Table, column: str) -> dict[int, float]:
    """Return the number in each filled cell, by row. A comma is a decimal point where it cannot group thousands."""
    cells = {number: cell.replace("\u2212", "-") for number, cell in (table.column(column) or {}).items() if cell}
    commas = [cell for row in table.rows.values() for cell in row if re.fullmatch(r"-?\d+,\d+", cell)]
    is_decimal = any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    numbers = {}
    for number, cell in cells.items():
        numbers[number] = parse_number(cell.replace(",", ".") if is_decimal else cell)
        if not math.isfinite(numbers[number]):
            raise InputError(f"{table.path}, row {number}: {column} is {cell[:40]!r}. Write a plain number: 1250.5.")
    return numbers


def parse_number(text: str) -> float:
    """Return the number that the text gives, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def make_boxes(rows: Sequence[Row]) -> BoundingBoxes:
    """Return the rows as boxes, leaving out any that have no area."""
    if not rows:
        return BoundingBoxes()
    names, _, _, sources, scores = zip(*rows, strict=True)
    corners = _stack_corners(rows)
    sides = np.diff(corners, axis=1)[:, 0].min(1)
    thinnest = sources[sides.argmin()]
    if sides.min() < 0:
        raise InputError(f"{thinnest}: the box ends before it begins. Give its low corner, then its high one.")
    if sides.min() == 0:
        log.warning("%s: the box has no area, and is left out.", thinnest)
    return BoundingBoxes(names, corners, sources, scores).select(sides > 0)


def _make_points(rows: Sequence[Row]) -> Points:
    return Points(("",) * len(rows), _stack_corners(rows), tuple(row.source for row in rows)) if rows else Points()


def _stack_corners(rows: Sequence[Row]) -> Array:
    first_sources: dict[object, str] = {}
    for row in rows:
        if first_sources.setdefault((row.name, *row.low, *row.high), row.source) != row.source:
            log.warning("%s: repeats an earlier one, and counts again. If that is a mistake, remove it.", row.source)
            break
    return np.array([(row.low, row.high) for row in rows], float)


def _check_other_columns(table: Table, positions: Collection[str], *, lacks_classes: bool) -> None:
    known = {"", "index", *positions, *CASE_COLUMNS, *_CLASS_COLUMNS, *_SCORE_COLUMNS}
    others = [name for name in table.columns if name not in known]
    where = f"{table.path}, row {table.header_row}"
    for name in others:
        if lacks_classes and any(cell[:1].isalpha() for cell in (table.column(name) or {}).values()):
            raise InputError(f"{where}: the column {name} is not known. Name it class if it holds those, or remove it.")
    if others:
        log.warning("%s: these columns are not known, and are passed over: %s.", where, format_list(others))


def _find_corner_columns(table: Table) -> tuple[list[str], list[str]]:
    """Return the columns of the low corner and of the high one, each in the order (z, y, x)."""
    by_plain_name = {re.sub(r"_?\(px\)|_px", "", name): name for name in reversed(table.columns)}

    def find(*endings: str) -> list[str]:
        by_axis = ([axis + ending for ending in endings if axis + ending in by_plain_name] for axis in "zyx")
        return [by_plain_name[names[0]] for names in by_axis if names]

    if not holds_boxes(table):
        low = high = find("") or sorted(name for name in table.columns if re.fullmatch(r"axis_\d", name))
    elif "x2" in table.columns and "x0" not in table.columns:
        low = find("1")
        high = find("2")
    else:
        low = find("0", "min", "_min")
        high = find("1", "max", "_max")
    if len(low) != len(high) or [name[0] for name in low[-2:]] not in (["y", "x"], ["a", "a"]):
        wanted = "x0, y0, x1 and y1" if holds_boxes(table) else "x and y, in pixels"
        raise InputError(f"{table.where} holds {format_list(table.columns, 12)}. It needs the columns {wanted}.")
    return low, high
