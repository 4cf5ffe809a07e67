"""Read CSV tables as spreadsheets save them, and the `group` column of `cases.csv`."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from segwright.errors import InputError, format_list
from segwright.storage.text import MAX_BYTES, read_text
from segwright.volumes.formats.names import stem

_MAX_HEADER_ROW = 100


@dataclass(frozen=True)
class Table:
    """The header and the rows of a CSV file."""

    path: Path
    columns: list[str]  # the names of the columns, in lower case, with `_` between words
    rows: dict[int, list[str]]  # the rows that are not empty, by their number in a spreadsheet
    header_row: int = 1

    @property
    def where(self) -> str:
        """The file and the row of its header, as the subject of a message."""
        return f"{self.path}: its header, row {self.header_row},"

    def column(self, *names: str) -> dict[int, str] | None:
        """Return the cells, by row number, of the single column with any of these names, or None if it is missing."""
        found = [name for name in self.columns if name in names]
        if not found:
            return None
        if len(found) > 1:
            raise InputError(f"{self.path}: has two columns named {' or '.join(dict.fromkeys(found[:2]))}. Rename one.")
        index = self.columns.index(found[0])
        return {number: row[index] for number, row in self.rows.items()}


def column_name(cell: str) -> str:
    """Return a header cell in lower case, with `_` between its words."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def read_table(path: Path, is_key: Callable[[str], object], limit: int = MAX_BYTES) -> Table | None:
    """Return the table whose header has a column name that satisfies `is_key`, or None. `limit` is in bytes."""
    text = read_text(path, limit)
    if not text.strip():
        raise InputError(f"{path}: is empty. Save the table again, or remove it.")
    candidates = []
    for delimiter in ",;\t|":  # the separator is found by trial, and a title may stand above the header
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [[unicodedata.normalize("NFC", cell.strip()) for cell in row] for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}: line {reader.line_num} is not CSV ({error}). Save the table again.") from error
        for number, row in enumerate(rows[:_MAX_HEADER_ROW], 1):
            header = list(map(column_name, row))
            if any(map(is_key, header)):
                candidates.append((header, number, rows))
    if not candidates:
        return None
    # The header has the most filled cells, unlike a title. The first is not counted: pandas and R leave it empty.
    header, header_row, rows = max(candidates, key=lambda candidate: sum(map(bool, candidate[0][1:])))
    body = {}
    for number, row in enumerate(rows[header_row:], header_row + 1):
        if any(row[len(header) :]):
            raise InputError(f"{path}: row {number} has more cells than the header. Quote any that hold a separator.")
        padded = row + [""] * len(header)
        if any(row) and padded[: len(header)] != rows[header_row - 1]:  # joined tables repeat their header
            body[number] = padded
    return Table(path, header, body, header_row)


def read_groups(path: Path, cases: Collection[str]) -> dict[str, str]:
    """Return the `group` of each case in a `cases.csv`, or {} if there is no such file or column."""
    table = read_table(path, lambda name: name == "group") if path.exists() else None
    if table is None:
        return {}
    cells = table.column("case")
    if cells is None:
        raise InputError(f"{path}: has a group column but no column named case. Add one with the cases' names.")
    names = {number: cell if cell in cases else stem(Path(cell)) for number, cell in cells.items() if cell}
    return read_group_column(table, names, cases)


def read_group_column(table: Table, names: dict[int, str], cases: Collection[str]) -> dict[str, str]:
    """Return the `group` of each case, or {} without that column. `names` maps row numbers to case names."""
    cells = table.column("group")
    if cells is None:
        return {}
    groups: dict[str, str] = {}
    first_spellings: dict[str, str] = {}  # groups that differ only in capitals or spaces are the same group
    for number, name in names.items():
        group = first_spellings.setdefault(" ".join(cells[number].casefold().split()), cells[number])
        if name in cases and group and groups.setdefault(name, group) != group:
            raise InputError(f"{table.path}: the case {name} is in the groups {groups[name]} and {group}. Keep one.")
    missing = [name for name in cases if name not in groups]
    if missing:
        raise InputError(f"{table.path}: gives no group for {format_list(missing)}. Give each case its group in a row.")
    return groups
