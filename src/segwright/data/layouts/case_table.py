"""The layout that is a CSV table: a row for each case, with the paths of its images and its label."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segwright.data.case import Case, FoundCases, require_plain_name
from segwright.data.description import Description, name_key
from segwright.data.layouts.mask_detection import is_named_like_image, is_named_like_mask, looks_like_mask
from segwright.data.naming import split_channel
from segwright.data.table import Table, read_group_column, read_table
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import exists, file_extension, stem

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
    return path.is_file() and _read(path) is not None


def has_label_paths(path: Path) -> bool:
    """Return whether a table lists images and label files. Beside `images/`, a column `label` may mean anything."""
    with suppress(InputError):
        table = _open(path)
        cells = (_find_label_column(table) or {}).values()
        return any(0 < len(cell) < _MAX_PATH_LENGTH and exists(_resolve(table, cell)) for cell in cells)
    return False


def read_table_cases(path: Path, description: Description, faults: Faults) -> tuple[FoundCases, Description]:
    """Return a table's cases with any groups, and the description with the channels that its columns name."""
    table = _open(path)
    columns = _find_image_columns(table, [description.channel_names])
    if not any(map(_IMAGE_COLUMN.fullmatch, table.columns)):
        _require_no_mask(table, columns)
        channels = tuple(table.columns[index] for index in columns)
        log.info("%s: the channels are its columns %s, in this order.", path, format_list(channels, 12))
        description = replace(description, channel_names=description.channel_names or channels)
    labels = _find_label_column(table)
    if labels is None:
        raise InputError(f"{path}: has no column named label. Add one with the path of each case's mask.")
    names = _name_rows(table, faults)
    cases = {}
    unlabelled = {}
    for number, name in names.items():
        with faults.collect():
            images = _find_images(table, number, columns)
            if labels[number] or not any(labels.values()):
                cases[name] = Case(name, images, _find_file(table, number, labels[number], "label"))
            else:
                unlabelled[name] = images
    groups = {}
    with faults.collect():
        groups = read_group_column(table, names, cases)
    return FoundCases(cases, groups, unlabelled_images=unlabelled), description


def read_table_images(path: Path, faults: Faults, namings: Sequence[Sequence[str]] = ()) -> dict[str, tuple[Path, ...]]:
    """Return the image files of each case in a table. `namings` are lists of names for a model's channels."""
    table = _open(path)
    columns = _find_image_columns(table, namings)
    cases = {}
    for number, name in _name_rows(table, faults).items():
        with faults.collect():
            cases[name] = _find_images(table, number, columns)
    return cases


def read_case_names(path: Path) -> dict[int, str]:
    """Return the name of the case in each row of a table, by row number."""
    return _name_rows(_open(path), Faults())


def _open(path: Path) -> Table:
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path}: is a workbook. Save its sheet as CSV (UTF-8), and give that file.")
    table = _read(path)
    if table is None:
        remedy = "A table of cases needs the columns image and label, or for image a column of paths for each channel."
        raise InputError(f"{path}: has no column named image. {remedy}")
    if not table.rows:
        raise InputError(f"{path}: has no rows under its header. Give each case a row.")
    return table


def _read(path: Path) -> Table | None:
    """Return the table if it has a column called image, or else columns whose cells are the paths of images."""
    table = read_table(path, _IMAGE_COLUMN.fullmatch)
    if table:
        return table
    table = read_table(path, lambda name: name == "case" or _LABEL_COLUMN.fullmatch(name) or is_named_like_image(name))
    return table if table and _find_channel_columns(table) else None


def _find_channel_columns(table: Table) -> list[int]:
    """Return the columns that name images, or folders if they are called like a modality. Masks are left out."""
    found = []
    for index, name in enumerate(table.columns):
        cells = [row[index] for row in table.rows.values()]
        paths = [_resolve(table, cell) for cell in cells if cell.isprintable() and 0 < len(cell) < _MAX_PATH_LENGTH]
        is_image = any(exists(path) and (file_extension(path) or is_named_like_image(name)) for path in paths)
        is_image = is_image or (is_named_like_image(name) and any(map(file_extension, paths)))  # wrong paths
        if is_image and name not in ("", "case") and not is_named_like_mask(name):
            found.append(index)
    return found


def _find_label_column(table: Table) -> dict[int, str] | None:
    return table.column(*filter(_LABEL_COLUMN.fullmatch, table.columns))


def _find_image_columns(table: Table, namings: Sequence[Sequence[str]] = ()) -> list[int]:
    """Return the indices of `image`, of `image_0`, `image_1`, ..., or of the columns that are named after channels."""
    if not any(map(_IMAGE_COLUMN.fullmatch, table.columns)):
        return _order_named_columns(table, [names for names in namings if not all(map(str.isdecimal, names))])
    by_channel: dict[int, int] = {}
    for index, match in enumerate(map(_IMAGE_COLUMN.fullmatch, table.columns)):
        if match and by_channel.setdefault(int(match[1] or -1), index) != index:
            raise InputError(f"{table.path}: has two columns for one image. Name channels image_0, image_1, ...")
    return [by_channel[channel] for channel in sorted(by_channel)]


def _order_named_columns(table: Table, namings: Sequence[Sequence[str]]) -> list[int]:
    columns = {name_key(table.columns[index]): index for index in _find_channel_columns(table)}
    for names in namings:
        if all(name_key(name) in columns for name in names):
            return [columns[name_key(name)] for name in names]
    if namings and max(len(columns), len(namings[0])) > 1:
        raise InputError(
            f"{table.path}: has the images {format_list(columns, 12)}, but the channels are "
            f"{format_list(namings[0], 12)}. Name the columns after those, or image_0, image_1, ... in their order."
        )
    return list(columns.values())


def _require_no_mask(table: Table, columns: Sequence[int]) -> None:
    """Refuse a channel that is another rater's mask, which would give the truth away."""
    row = next(iter(table.rows.values()))
    for index in columns:
        name = table.columns[index]
        if not is_named_like_image(name) and row[index] and looks_like_mask(_resolve(table, row[index])):
            raise InputError(
                f"{table.path}: its column {name} holds masks, so it is not taken for a channel. Put mask in its name, "
                "or if the model should see it, call the channels image_0, image_1, ..."
            )


def _find_images(table: Table, number: int, columns: Sequence[int]) -> tuple[Path, ...]:
    return tuple(_find_file(table, number, table.rows[number][index], table.columns[index]) for index in columns)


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
