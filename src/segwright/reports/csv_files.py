"""Write CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable
from pathlib import Path

from segwright.storage.atomic import atomic_write

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def escape_formula(cell: str) -> str:
    """Return the cell with a quote before it if it starts like a formula, which a spreadsheet would run."""
    return "'" + cell if cell.startswith(_FORMULA) or cell.lstrip().startswith(_FORMULA) else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write the rows, with a byte-order mark, without which Excel misreads accents."""
    with atomic_write(path) as aside, aside.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows(map(_format_cell, row) for row in rows)


def _format_cell(cell: object) -> object:
    if isinstance(cell, str):
        return escape_formula(cell)
    return f"{cell:.6g}" if isinstance(cell, float) else cell
