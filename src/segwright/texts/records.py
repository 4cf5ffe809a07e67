"""Read texts from a text file, a table or JSON lines."""

import json
from pathlib import Path

from segwright.data.table import Table, column_name, read_table
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.storage.text import read_text

_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_MAX_BYTES = 2**31


def is_text_file(path: Path) -> bool:
    """Return whether the file has the extension of plain text, a table or JSON lines."""
    return path.suffix.lower() in (".txt", *_JSON_LINES, *_TABLES)


def is_json_lines(path: Path) -> bool:
    """Return whether the file has a JSON lines extension."""
    return path.suffix.lower() in _JSON_LINES


def read_records(path: Path, field: str | None) -> tuple[Table, dict[int, str]]:
    """Return the file as a table, and the text of each row that has one. In a text file, each line is a row."""
    wanted = column_name(field or "text")
    if path.suffix.lower() in _TABLES:
        table = read_table(path, wanted.__eq__, _MAX_BYTES) or read_table(path, bool, _MAX_BYTES)
    elif is_json_lines(path):
        table = _read_json_lines(path)
    else:
        lines = enumerate(read_text(path, _MAX_BYTES).split("\n"), 1)
        table = Table(path, [wanted], {number: [line.strip()] for number, line in lines if line.strip()})
    if table is None or not table.rows:
        raise InputError(f"{path}: holds no text. Check that it is the right file.")
    cells = table.column(wanted)
    if cells is None:
        problem = f"has no field {field}" if field else "does not say which field holds the text"
        raise InputError(f"{path}: {problem}. Give as the field one of {format_list(filter(None, table.columns), 20)}.")
    texts = {number: text for number, text in cells.items() if text}
    if not texts:
        raise InputError(f"{path}: its field {wanted} is empty in every row. Give another.")
    blank = format_list(number for number in cells if number not in texts)
    if blank:
        log.warning("%s: the field %s is missing or empty in row(s) %s, which are left out.", path, wanted, blank)
    return table, texts


def _read_json_lines(path: Path) -> Table:
    rows = {}
    for number, line in enumerate(read_text(path, _MAX_BYTES).split("\n"), 1):
        try:
            if line.strip():
                rows[number] = {column_name(key): _format_cell(value) for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}, row {number}: is not one JSON object. Write one on each line.") from error
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    return Table(path, columns, {number: [row.get(key, "") for key in columns] for number, row in rows.items()})


def name_rows(table: Table) -> dict[int, str]:
    """Return each row's case name: from the column `case` or `id`, or else the row's number."""
    names = table.column("case") or table.column("id") or {number: str(number) for number in table.rows}
    rows: dict[str, int] = {}
    for number, name in names.items():
        if not name or rows.setdefault(name, number) != number:
            raise InputError(f"{table.path}, row {number}: needs a case or id of its own. Give it one.")
    return names


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_cell, value))
    return "" if value is None else str(value).encode(errors="replace").decode().strip()
