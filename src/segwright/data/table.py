"""Tables as spreadsheets save them, and the `group` column of `cases.csv`."""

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


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    """In lower case, with `_` between words."""
    rows: dict[int, list[str]]
    """By their number in a spreadsheet. None is empty."""
    header_row: int = 1

    def column(self, *names: str) -> dict[int, str] | None:
        """The cells under the one column that has any of those names."""
        places = [index for index, name in enumerate(self.columns) if name in names]
        if len(places) > 1:
            first, second = (self.columns[index] for index in places[:2])
            raise InputError(f"{self.path}: has two columns named {' or '.join({first: 0, second: 0})}. Rename one.")
        return {number: row[places[0]] for number, row in self.rows.items()} if places else None


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def read_table(path: Path, is_key: Callable[[str], object], limit: int = MAX_BYTES) -> Table | None:
    """The rows under the header that has a key column, or None. A title may stand above it."""
    if not (text := read_text(path, limit)).strip():
        raise InputError(f"{path}: is empty. Save the table again, or remove it.")
    options = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [[unicodedata.normalize("NFC", cell.strip()) for cell in row] for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}: line {reader.line_num} is not CSV ({error}). Save the table again.") from error
        headers = (list(map(column_name, row)) for row in rows[:100])
        options += [(header, number, rows) for number, header in enumerate(headers, 1) if any(map(is_key, header))]
    if not options:
        return None
    # A title has fewer cells. The first is left out, since pandas and R give their index no name.
    header, number, rows = max(options, key=lambda option: sum(map(bool, option[0][1:])))
    body = {n: row + [""] * len(header) for n, row in enumerate(rows[number:], number + 1) if any(row)}
    if long := [n for n, row in body.items() if any(row[len(header) :])]:
        raise InputError(f"{path}: row {long[0]} has more cells than the header. Quote cells that hold the separator.")
    return Table(path, header, {n: row for n, row in body.items() if row[: len(header)] != rows[number - 1]}, number)


def read_groups(path: Path, cases: Collection[str]) -> dict[str, str]:
    """The `group` of each case. Empty if there is no such table or column."""
    table = read_table(path, lambda name: name == "group") if path.exists() else None
    if table is None:
        return {}
    if "case" not in table.columns:
        raise InputError(f"{path}: has a group column but no column named case. Add one with the cases' names.")
    names = {n: name if name in cases else stem(Path(name)) for n, name in (table.column("case") or {}).items() if name}
    return groups_in(table, names, cases)


def groups_in(table: Table, names: dict[int, str], cases: Collection[str]) -> dict[str, str]:
    """`names` gives the case of each row."""
    if (cells := table.column("group")) is None:
        return {}
    groups: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for number, name in names.items():
        group = spellings.setdefault(" ".join(cells[number].casefold().split()), cells[number])
        if name in cases and group and groups.setdefault(name, group) != group:
            raise InputError(f"{table.path}: the case {name} is in the groups {groups[name]} and {group}. Keep one.")
    if missing := [name for name in cases if name not in groups]:
        raise InputError(
            f"{table.path}: gives no group for {format_list(missing)}. Give each case a row, with its name and group."
        )
    return groups
