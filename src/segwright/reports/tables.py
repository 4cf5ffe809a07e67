"""Format numbers and tables as plain text, and write tables as CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from markupsafe import Markup

from segwright.storage.atomic import atomic_write

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def format_number(value: float | None, form: str = ".3f") -> str:
    """Return the number in the format `form`, or a dash for None."""
    return "-" if value is None else format(value, form)


def format_interval(ends: Sequence[float] | None, form: str = ".3f") -> str:
    """Return an interval as `LOW to HIGH`, or a dash for None."""
    return f"{ends[0]:{form}} to {ends[1]:{form}}" if ends else "-"


def format_table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Return the rows as lines of text, with the first `text_columns` aligned left and the others right."""
    rows = [[cell.striptags() if isinstance(cell, Markup) else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )


def escape_formula(cell: str) -> str:
    """Return the cell with a quote before it if it starts like a formula, which a spreadsheet would run."""
    return "'" + cell if cell.startswith(_FORMULA_PREFIXES) or cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write the rows as CSV, headed by their keys, with a byte-order mark, without which Excel misreads accents."""
    with atomic_write(path) as aside, aside.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows(map(_format_cell, row) for row in (rows[0], *(row.values() for row in rows)))


def _format_cell(cell: object) -> object:
    if isinstance(cell, str):
        return escape_formula(cell)
    return f"{cell:.6g}" if isinstance(cell, float) else cell
