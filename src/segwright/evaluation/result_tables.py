"""Read the tables that hold predictions, such as `counts.csv`."""

import re
from dataclasses import replace
from pathlib import Path

from segwright.data import annotation_tables
from segwright.data.table import Table, read_table
from segwright.errors import InputError

_FORMULA_GUARD = re.compile(r"^'(?=\s*[=+@-])")


def open_table(path: Path) -> Table:
    """Return a table of predictions, without the quotes that keep a spreadsheet from running its cells."""
    table = read_table(path, lambda name: name in annotation_tables.CASE_COLUMNS)
    if table is None:
        raise InputError(f"{path}: has no column named case. Add one with the images' names.")
    rows = {number: [_FORMULA_GUARD.sub("", cell) for cell in row] for number, row in table.rows.items()}
    return replace(table, rows=rows)


def read_column(table: Table, column: str) -> dict[int, float]:
    """Return a column's numbers by their rows. Refuses an empty cell."""
    numbers = annotation_tables.read_numbers(table, column)
    for number in table.rows:
        if number not in numbers:
            raise InputError(f"{table.path}, row {number}: has no {column}. Fill it in, or remove the row.")
    return numbers


def rows_by_case(table: Table) -> dict[str, int]:
    """Return the number of each case's row. Refuses a case with two."""
    rows: dict[str, int] = {}
    for number, name in (annotation_tables.first_column(table, annotation_tables.CASE_COLUMNS) or {}).items():
        if not name:
            raise InputError(f"{table.path}, row {number}: has no case. Fill it in, or remove the row.")
        if rows.setdefault(name, number) != number:
            raise InputError(f"{table.path}: rows {rows[name]} and {number} are both for {name}. Keep one.")
    return rows
