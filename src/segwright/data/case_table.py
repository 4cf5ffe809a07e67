"""A table of cases as the data: a row for each, with the paths of its image and its label."""

import re
from collections.abc import Callable
from pathlib import Path

from segwright.data.case import Case, require_plain
from segwright.data.naming import split_channel
from segwright.data.table import Table, groups_in, read_table
from segwright.errors import Faults, InputError
from segwright.volumes.formats.names import exists, stem

_PATH = "s?(?:_?(?:path|file|filename))?"
_IMAGE = re.compile(rf"(?:image|img){_PATH}(?:_?(\d+))?")
_LABEL = re.compile(f"(?:label|mask|seg|segmentation){_PATH}")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt", *_WORKBOOKS) and path.is_file()


def lists_files(path: Path) -> bool:
    return path.is_file() and read_table(path, _IMAGE.fullmatch) is not None


def lists_cases(path: Path) -> bool:
    """True if it gives the paths of images and labels. Beside `images/`, a column of that name may mean anything."""
    with Faults().noting():
        if lists_files(path):
            table = _opened(path)
            cells = (table.column(*filter(_LABEL.fullmatch, table.columns)) or {}).values()
            return any(cell and len(cell) < 1000 and exists(_path(table, cell)) for cell in cells)
    return False


def listed_cases(path: Path, faults: Faults) -> tuple[dict[str, Case], dict[str, str]]:
    """The cases, and the group of each."""
    table = _opened(path)
    if (labels := table.column(*filter(_LABEL.fullmatch, table.columns))) is None:
        raise InputError(f"{path}: has no column named label. Add one with the path of each case's mask.")
    cases, names = {}, _names(table, faults)
    for number, name in names.items():
        with faults.noting():
            cases[name] = Case(name, _images(table, number), _file(table, number, labels[number], "label"))
    groups: dict[str, str] = {}
    with faults.noting():
        groups = groups_in(table, names, cases)
    return cases, groups


def listed_images(path: Path, faults: Faults) -> dict[str, tuple[Path, ...]]:
    table, cases = _opened(path), {}
    for number, name in _names(table, faults).items():
        with faults.noting():
            cases[name] = _images(table, number)
    return cases


def names_by_row(path: Path) -> dict[int, str]:
    return _names(_opened(path), Faults())


def _opened(path: Path) -> Table:
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path}: is a workbook. Save its sheet as CSV (UTF-8), and give that file.")
    if (table := read_table(path, _IMAGE.fullmatch)) is None:
        raise InputError(f"{path}: has no column named image. A table of cases needs the columns image and label.")
    if not table.rows:
        raise InputError(f"{path}: has no rows under its header. Give each case a row.")
    return table


def _image_columns(table: Table) -> list[int]:
    """`image`, or for several channels `image_0`, `image_1`, ..."""
    found = sorted((int(m[1] or -1), i) for i, name in enumerate(table.columns) if (m := _IMAGE.fullmatch(name)))
    if len(dict(found)) < len(found):
        raise InputError(f"{table.path}: has two columns for one image. Name channels image_0, image_1, ...")
    return [index for _, index in found]


def _images(table: Table, number: int) -> tuple[Path, ...]:
    return tuple(_file(table, number, table.rows[number][i], table.columns[i]) for i in _image_columns(table))


def _path(table: Table, cell: str) -> Path:
    return table.path.parent / Path(cell.replace("\\", "/")).expanduser()


def _file(table: Table, number: int, cell: str, column: str) -> Path:
    if not cell:
        raise InputError(f"{table.path}: row {number} has no {column}. Fill it in, or remove the row.")
    if not cell.isprintable() or len(cell) > 1000 or not exists(path := _path(table, cell)):
        raise InputError(
            f"{table.path}: row {number} names {cell[:200]!r}, which does not exist. "
            "Give a whole path, or one from the table's folder."
        )
    return path


def _names(table: Table, faults: Faults) -> dict[int, str]:
    """By row: the column `case`, or else the first of the images' names and folders that tells all rows apart."""
    if (names := table.column("case")) is None:
        first = _image_columns(table)[0]
        paths = {number: _path(table, row[first] or f"row {number}") for number, row in table.rows.items()}
        ways: list[Callable[[Path], str]] = [
            lambda path: base if (parts := split_channel(stem(path)))[1] == 0 and (base := parts[0]) else stem(path),
            lambda path: path.parent.name,
            lambda path: f"{path.parent.name}_{stem(path)}",
            lambda path: f"{path.parent.parent.name}_{path.parent.name}",
            lambda path: f"{path.parent.parent.name}_{path.parent.name}_{stem(path)}",
        ]
        options = [{number: way(path) for number, path in paths.items()} for way in ways]
        names = max(options, key=lambda option: len(set(option.values())))
    rows: dict[str, int] = {}
    for number, name in names.items():
        with faults.noting():
            require_plain(name, f"{table.path}, row {number}")
            if rows.setdefault(name, number) != number:
                raise InputError(
                    f"{table.path}: rows {rows[name]} and {number} are both the case '{name}'. If they are two, give "
                    "each row a name of its own in a column called case. Otherwise keep one."
                )
    return {number: name for name, number in rows.items()}
