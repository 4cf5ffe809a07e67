"""Reading points and boxes from tables."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from segwright.data.marks import Marks
from segwright.data.table import Table, read_table
from segwright.errors import InputError, format_list
from segwright.storage.text import read_text
from segwright.volumes.formats.names import stem

CASE = ("case", "image", "filename", "file", "image_id")
CLASS = ("class", "label", "name", "category", "class_name", "type")
_SCORE = ("score", "confidence", "conf")
_SIZES = {"width", "w", "vertex_index"}
_LOW, _HIGH = ("{}0", "{}min", "{}_min"), ("{}1", "{}max", "{}_max")
NO_ENDS = np.zeros((0, 2, 2))
UNKNOWN = ("", "na", "n/a", "nan", "null", "#n/a", "?")
_UNNAMED = "object"
Row = tuple[str, Sequence[float], Sequence[float], str, float]
"""The class, the low and the high corner in the order (z, y, x), where it stands, and its score."""

log = logging.getLogger(__name__)


def case_name(cell: str) -> str:
    """From a name or a path."""
    return stem(Path(PureWindowsPath(cell).name))


def opened_table(path: Path) -> Table:
    is_key = re.compile(r"[xy](_?min|_?max|[012])?(_?\(\w+\))?|axis_\d|case|image|filename").fullmatch
    if (table := read_table(path, is_key)) is None:
        first = f"row 1, '{read_text(path).strip().splitlines()[0][:80]}'"
        raise InputError(
            f"{path}: its header, {first}, is not known. "
            "Name the columns case, x and y, or case, class, x0, y0, x1 and y1."
        )
    return table


def holds_boxes(table: Table) -> bool:
    return any(re.fullmatch(r"x(_?min|_?max|[012])", name) for name in table.columns)


def in_table(table: Table, *, case: str | None = None) -> dict[str, Marks]:
    """Points or boxes, by case. A table that serves one `case` needs no column for it."""
    if (
        not holds_boxes(table)
        and (odd := _SIZES.intersection(table.columns))
        and ("height" in table.columns or odd != {"width"})
    ):
        raise InputError(
            f"{table.path}: its header, row {table.header_row}, holds {min(odd)}, so its rows seem to be no points. "
            "Give boxes by their corners, x0, y0, x1 and y1, or remove that column."
        )
    ends, used = _corners(table)
    cases, classes = first_column(table, CASE), first_column(table, CLASS if holds_boxes(table) else ())
    if cases is None and case is None:
        raise InputError(
            f"{table.path}: has no column named case. "
            f"Its header, row {table.header_row}, holds {format_list(table.columns, 12)}."
        )
    if others := [name for name in table.columns if name and name not in (*used, *CASE, *CLASS, *_SCORE, "index")]:
        if (
            holds_boxes(table)
            and classes is None
            and (words := [n for n in others if any(map(_is_word, (table.column(n) or {}).values()))])
        ):
            raise InputError(
                f"{table.path}, row {table.header_row}: the column {words[0]} is not known. "
                "If it holds the classes, name it class; otherwise remove it."
            )
        log.warning(
            "%s, row %d: these columns are not known, and are passed over: %s.",
            table.path,
            table.header_row,
            format_list(others),
        )
    rows: dict[str, list[Row]] = defaultdict(list)
    scores = numbers(table, next((name for name in _SCORE if name in table.columns), "score"))
    for number in table.rows:
        where, name = f"{table.path}, row {number}", case or (cases or {})[number]
        if case and cases and case not in (cases[number] or case, case_name(cases[number] or case)):
            raise InputError(f"{where}: is for the case {cases[number]}, but the file is that of {case}. Move the row.")
        if not name or (classes and classes[number].lower() in UNKNOWN and number in ends):
            raise InputError(f"{where}: has no {'class' if name else 'case'}. Fill it in, or remove the row.")
        if scores and number in ends and number not in scores:
            raise InputError(f"{where}: has no score. Fill it in, or remove the row.")
        rows[name] += (
            [(as_class(classes[number]) if classes else _UNNAMED, *ends[number], where, scores.get(number, 1))]
            if number in ends
            else []
        )
    return {name: gathered(own, boxes=holds_boxes(table)) for name, own in rows.items()} or (
        {case: gathered([])} if case else {}
    )


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha()


def as_class(cell: str) -> str:
    """A table of numbers may be saved with decimals."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def first_column(table: Table, names: Iterable[str]) -> dict[int, str] | None:
    return next((table.column(name) for name in names if name in table.columns), None)


def numbers(table: Table, column: str) -> dict[int, float]:
    """Those of the cells that are filled. A decimal comma is taken where it cannot group thousands."""
    cells = {number: cell.replace("\u2212", "-") for number, cell in (table.column(column) or {}).items() if cell}
    commas = [cell for row in table.rows.values() for cell in row if re.fullmatch(r"-?\d+,\d+", cell)]
    is_decimal = any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    found = {}
    for number, cell in cells.items():
        try:
            found[number] = float(cell.replace(",", ".") if is_decimal else cell)
        except ValueError:
            found[number] = math.nan
        if not math.isfinite(found[number]):
            raise InputError(
                f"{table.path}, row {number}: {column} is {cell[:40]!r}. Write a plain number, such as 1250.5."
            )
    return found


def _corners(table: Table) -> tuple[dict[int, tuple[list[float], list[float]]], list[str]]:
    """For each row that has any, and the columns that were read."""

    def named(forms: Iterable[str]) -> list[str]:
        found = (
            [c for form in forms for c in table.columns if re.sub(r"_?\(px\)|_px", "", c) == form.format(a)]
            for a in "zyx"
        )
        return [columns[0] for columns in found if columns]

    if not holds_boxes(table):
        sides = [named(["{}"]) or sorted(name for name in table.columns if re.fullmatch(r"axis_\d", name))] * 2
    elif "x2" in table.columns and "x0" not in table.columns:
        sides = [named(["{}1"]), named(["{}2"])]
    else:
        sides = [named(_LOW), named(_HIGH)]
    if len(sides[0]) != len(sides[1]) or [name[0] for name in sides[0][-2:]] not in (["y", "x"], ["a", "a"]):
        wanted = "x0, y0, x1 and y1" if holds_boxes(table) else "x and y, in pixels"
        raise InputError(
            f"{table.path}: its header, row {table.header_row}, holds {format_list(table.columns, 12)}. "
            f"It needs the columns {wanted}."
        )
    values, ends = {name: numbers(table, name) for side in sides for name in side}, {}
    for number in table.rows:
        if len(lacking := [name for name, cells in values.items() if number not in cells]) == len(values):
            continue  # a case with nothing in it
        if lacking:
            raise InputError(f"{table.path}, row {number}: has no {lacking[0]}. Fill it in, or remove the row.")
        ends[number] = [values[name][number] for name in sides[0]], [values[name][number] for name in sides[1]]
    return ends, list(values)


def gathered(rows: Sequence[Row], *, boxes: bool = True) -> Marks:
    """Return the rows as marks, without boxes that have no area."""
    if not rows:
        return Marks((), NO_ENDS)
    names, lows, highs, sources, scores = zip(*rows, strict=True)
    marks = Marks(
        names if boxes else ("",) * len(rows), np.stack([lows, highs], 1).astype(float), sources, scores=scores
    )
    first: dict[object, str] = {}
    if twice := [row[3] for row in rows if first.setdefault((row[0], *row[1], *row[2]), row[3]) != row[3]]:
        log.warning("%s: repeats an earlier mark, and counts again. If that is a mistake, remove it.", twice[0])
    sides = np.diff(marks.ends, axis=1)[:, 0].min(1)
    if (sides < 0).any():
        raise InputError(
            f"{sources[sides.argmin()]}: the box ends before it begins. Give its low corner, then its high one."
        )
    if boxes and not sides.all():
        log.warning("%s: the box has no area, and is left out.", sources[sides.argmin()])
    return marks.only(sides > 0) if boxes else marks
