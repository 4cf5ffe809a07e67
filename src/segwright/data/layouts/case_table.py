"""The layout that is a CSV table: a row for each case, with the paths of its images and its label."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from segwright.data.case import Case, require_plain_name
from segwright.data.naming import split_channel
from segwright.data.table import Table, read_group_column, read_table
from segwright.errors import Faults, InputError
from segwright.volumes.formats.names import exists, stem

_PATH_SUFFIX = "s?(?:_?(?:path|file|filename))?"
_IMAGE_COLUMN = re.compile(rf"(?:image|img){_PATH_SUFFIX}(?:_?(\d+))?")
_LABEL_COLUMN = re.compile(f"(?:label|mask|seg|segmentation){_PATH_SUFFIX}")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_MAX_PATH_LENGTH = 1000


def is_table(path: Path) -> bool:
    """Return whether the path is a file with the extension of a table or a workbook."""
    return path.suffix.lower() in (".csv", ".tsv", ".txt", *_WORKBOOKS) and path.is_file()


def has_image_column(path: Path) -> bool:
    """Return whether the path is a table with a column of images."""
    return path.is_file() and read_table(path, _IMAGE_COLUMN.fullmatch) is not None


def has_label_paths(path: Path) -> bool:
    """Return whether a table lists images and label files. Beside `images/`, a column `label` may mean anything."""
    with suppress(InputError):
        table = _open(path)
        cells = (_find_label_column(table) or {}).values()
        return any(0 < len(cell) < _MAX_PATH_LENGTH and exists(_resolve(table, cell)) for cell in cells)
    return False


def read_table_cases(path: Path, faults: Faults) -> tuple[dict[str, Case], dict[str, str]]:
    """Return a table's cases, and each case's group if the table has a `group` column."""
    table = _open(path)
    labels = _find_label_column(table)
    if labels is None:
        raise InputError(f"{path}: has no column named label. Add one with the path of each case's mask.")
    names = _name_rows(table, faults)
    cases = {}
    for number, name in names.items():
        with faults.collect():
            cases[name] = Case(name, _find_images(table, number), _find_file(table, number, labels[number], "label"))
    groups = {}
    with faults.collect():
        groups = read_group_column(table, names, cases)
    return cases, groups


def read_table_images(path: Path, faults: Faults) -> dict[str, tuple[Path, ...]]:
    """Return the image files of each case in a table."""
    table = _open(path)
    cases = {}
    for number, name in _name_rows(table, faults).items():
        with faults.collect():
            cases[name] = _find_images(table, number)
    return cases


def read_case_names(path: Path) -> dict[int, str]:
    """Return the name of the case in each row of a table, by row number."""
    return _name_rows(_open(path), Faults())


def _open(path: Path) -> Table:
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path}: is a workbook. Save its sheet as CSV (UTF-8), and give that file.")
    table = read_table(path, _IMAGE_COLUMN.fullmatch)
    if table is None:
        raise InputError(f"{path}: has no column named image. A table of cases needs the columns image and label.")
    if not table.rows:
        raise InputError(f"{path}: has no rows under its header. Give each case a row.")
    return table


def _find_label_column(table: Table) -> dict[int, str] | None:
    return table.column(*filter(_LABEL_COLUMN.fullmatch, table.columns))


def _find_image_columns(table: Table) -> list[int]:
    """Return the index of the column `image`, or the indices of `image_0`, `image_1`, ... for several channels."""
    by_channel: dict[int, int] = {}
    for index, match in enumerate(map(_IMAGE_COLUMN.fullmatch, table.columns)):
        if match and by_channel.setdefault(int(match[1] or -1), index) != index:
            raise InputError(f"{table.path}: has two columns for one image. Name channels image_0, image_1, ...")
    return [by_channel[channel] for channel in sorted(by_channel)]


def _find_images(table: Table, number: int) -> tuple[Path, ...]:
    row = table.rows[number]
    return tuple(_find_file(table, number, row[index], table.columns[index]) for index in _find_image_columns(table))


def _resolve(table: Table, cell: str) -> Path:
    return table.path.parent / Path(cell.replace("\\", "/")).expanduser()


def _find_file(table: Table, number: int, cell: str, column: str) -> Path:
    if not cell:
        raise InputError(f"{table.path}: row {number} has no {column}. Fill it in, or remove the row.")
    if not cell.isprintable() or len(cell) > _MAX_PATH_LENGTH or not exists(_resolve(table, cell)):
        remedy = "Give a whole path, or one from the table's folder."
        raise InputError(f"{table.path}: row {number} names {cell[:200]!r}, which does not exist. {remedy}")
    return _resolve(table, cell)


def _name_rows(table: Table, faults: Faults) -> dict[int, str]:
    """Return each row's case name: from the column `case`, or else the path part that distinguishes most images."""
    names = table.column("case")
    if names is None:
        column = _find_image_columns(table)[0]
        paths = [_resolve(table, row[column] or f"row {number}") for number, row in table.rows.items()]
        best = max(zip(*map(_suggest_names, paths), strict=True), key=lambda candidates: len(set(candidates)))
        names = dict(zip(table.rows, best, strict=True))
    rows: dict[str, int] = {}
    for number, name in names.items():
        with faults.collect():
            require_plain_name(name, f"{table.path}, row {number}")
            if rows.setdefault(name, number) != number:
                clash = f"rows {rows[name]} and {number} are both the case '{name}'"
                raise InputError(f"{table.path}: {clash}. Keep one, or give each its own name in a column called case.")
    return {number: name for name, number in rows.items()}


def _suggest_names(image: Path) -> Iterator[str]:
    name = stem(image)
    case, channel = split_channel(name)
    yield case if channel == 0 else name
    for folders in (image.parent.name, f"{image.parent.parent.name}_{image.parent.name}"):
        yield folders
        yield f"{folders}_{name}"
