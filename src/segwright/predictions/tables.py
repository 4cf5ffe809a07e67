"""The CSV files of a prediction. Each row begins with a case's name. Predicting into the same folder adds rows.

Beside a task's table, `predicted.json` lists the cases that it covers, since a case may have no row.
"""

import codecs
import csv
import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from segwright.errors import InputError
from segwright.inference.model import Model
from segwright.inference.prediction import Prediction
from segwright.inference.task import TaskPrediction
from segwright.reports.tables import escape_formula
from segwright.storage.atomic import write_text
from segwright.storage.formats import require_format
from segwright.storage.origins import UNKNOWN, Origin, lock_folder, unedited_origin, write_with_origin
from segwright.storage.text import read_json, read_text
from segwright.volumes import release_0_1
from segwright.volumes.saving import require_replaceable

Row = list[str]
INDEX_NAME = "predicted.json"
CONFIDENCE_TABLE = "confidence.csv"
CONFIDENCE_HEADER = ["case", "confidence"]
VOLUME_TABLE = "volumes.csv"
OBJECT_TABLE = "objects.csv"
_INDEX_FORMAT = 1


class TableEntry(BaseModel, defer_build=True):
    """One table's entry in `predicted.json`."""

    cases: list[str] = []
    target: str | None = None
    field: str | None = None
    """For a text classifier, the field that contained the text."""
    checksums: list[str] | None = None
    """The checksums by which release 0.1 recognised the table. They are kept until the table is rewritten."""


def write_result_table(
    out: Path, model: Model, predictions: Mapping[str, Prediction], origin: Origin | None = None
) -> None:
    """Add the cases' rows to the task's table, if the task has one, replacing their earlier rows."""
    task = model.task
    if not (task.table and predictions):
        return
    path = out / task.table
    rows = [row for case, prediction in predictions.items() for row in format_rows(task, case, prediction)]
    with lock_folder(out):
        index = _read_index(out)
        earlier = index[task.table].cases if task.table in index and path.exists() else []
        origin = origin or Origin(inputs=dict.fromkeys(predictions, UNKNOWN))
        _add_rows(path, ["case", *task.columns], rows, origin, key=lambda row: row[0])
        preprocessor = model.preprocessor
        cases = sorted({*earlier, *predictions})
        index[task.table] = TableEntry(cases=cases, target=preprocessor.target, field=preprocessor.text_field)
        _write_index(out, index)


def write_confidence_table(out: Path, predictions: Mapping[str, Prediction], origin: Origin) -> None:
    """Add the cases' confidences to their table, which lists the least confident first."""
    values = {case: each.confidence for case, each in predictions.items() if each.confidence is not None}
    rows = [[escape_formula(case), f"{value:.4f}"] for case, value in values.items()]
    if rows:
        path = out / CONFIDENCE_TABLE
        _add_rows(path, CONFIDENCE_HEADER, rows, origin, lambda row: (float(row[1]), row[0]), "utf-8-sig")


def write_volume_table(out: Path, header: Row, rows: Sequence[Row], origin: Origin) -> None:
    """Add the cases' rows to the table of their classes' volumes."""
    if rows:
        _add_rows(out / VOLUME_TABLE, header, rows, origin, lambda row: row[0], "utf-8-sig")


def format_rows(task: TaskPrediction, case: str, prediction: Prediction) -> list[Row]:
    """Return one case's rows as they are written to the task's table."""
    rows = task.rows(prediction)
    return [[escape_formula(cell) if isinstance(cell, str) else str(cell) for cell in (case, *row)] for row in rows]


def add_class_column(table: Iterable[list[Any]], classes: Mapping[int, str]) -> Iterator[list[Any]]:
    """Yield the header and the rows of one case's objects, which begin with their id, with any classes at the end."""
    for index, row in enumerate(table):
        yield [*row, escape_formula(classes.get(row[0], "")) if index else "class"] if classes else row


def read_class_column(path: Path) -> dict[tuple[int, int], str]:
    """Return each object's class by its id and frame, from a case's table, if that exists and has them."""
    header, *rows = read_rows(path) or [[]]
    if not {"id", "class"} <= set(header):
        return {}
    cells = [{"id": "", "frame": "0", "class": ""} | dict(zip(header, row, strict=False)) for row in rows]
    numbered = (row for row in cells if row["id"].isdecimal() and row["frame"].isdecimal())
    return {(int(row["id"]), int(row["frame"])): row["class"].removeprefix("'") for row in numbered}


def read_rows(path: Path) -> list[Row]:
    """Return a table's header and rows, or an empty list if the file does not exist."""
    return list(csv.reader(io.StringIO(read_text(path, 2**30)))) if path.exists() else []


def write_rows(path: Path, rows: Iterable[Sequence[Any]], origin: Origin, encoding: str = "utf-8") -> None:
    """Write a table, unless that would replace a user's file."""
    require_replaceable(path)
    with (
        write_with_origin(path, origin) as temporary,
        temporary.open("w", encoding=encoding, errors="replace", newline="") as file,
    ):
        csv.writer(file).writerows(rows)


def read_table_entry(table: Path) -> TableEntry | None:
    """Return the table's entry in the `predicted.json` beside it, if any."""
    return _read_index(table.parent).get(table.name)


def table_origin(path: Path) -> Origin:
    """Return the origin of a table that Segwright wrote and nobody has edited."""
    return unedited_origin(path) or Origin(inputs=dict.fromkeys(release_0_1.read_cases(path), UNKNOWN))


def remove_cases(path: Path, cases: Collection[str]) -> None:
    """Remove the cases from an unedited table that Segwright wrote, and from its entry in `predicted.json`."""
    with lock_folder(path.parent):
        index = _read_index(path.parent)
        if path.name in index:
            index[path.name].cases = sorted(set(index[path.name].cases) - set(cases))
            _write_index(path.parent, index)
        origin = table_origin(path)
        inputs = {case: digest for case, digest in origin.inputs.items() if case not in cases}
        header, *rows = read_rows(path)
        encoding = "utf-8-sig" if path.read_bytes().startswith(codecs.BOM_UTF8) else "utf-8"
        write_rows(path, [header, *_drop_cases(rows, cases)], origin.model_copy(update={"inputs": inputs}), encoding)


def merge_origins(table: Path, origin: Origin) -> Origin:
    """Return the origin of a table once the cases of `origin` have been added to it."""
    earlier = table_origin(table) if table.exists() and table.stat().st_size else Origin()
    trained_on = (*(case for case in earlier.trained_on if case not in origin.inputs), *origin.trained_on)
    return origin.model_copy(update={"inputs": earlier.inputs | origin.inputs, "trained_on": trained_on})


def _add_rows(
    path: Path, header: Row, rows: Sequence[Row], origin: Origin, key: Callable[[Row], Any], encoding: str = "utf-8"
) -> None:
    with lock_folder(path.parent):
        require_replaceable(path)
        stored = read_rows(path)
        merged = merge_origins(path, origin)
        write_rows(path, [header, *sorted([*_drop_cases(stored[1:], origin.inputs), *rows], key=key)], merged, encoding)


def _drop_cases(rows: Sequence[Row], cases: Collection[str]) -> list[Row]:
    names = set(map(escape_formula, cases))
    return [row for row in rows if row[0] not in names]


def _read_index(folder: Path) -> dict[str, TableEntry]:
    path = folder / INDEX_NAME
    if not path.exists():
        return {}
    stored = read_json(path)
    try:
        require_format(path, stored["format"], _INDEX_FORMAT)
        return {name: TableEntry.model_validate(entry) for name, entry in stored["tables"].items()}
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is not as Segwright wrote it. Rename it.") from error


def _write_index(folder: Path, index: Mapping[str, TableEntry]) -> None:
    tables = {name: each.model_dump(exclude=None if each.checksums else {"checksums"}) for name, each in index.items()}
    write_text(folder / INDEX_NAME, json.dumps({"format": _INDEX_FORMAT, "tables": tables}, indent=1) + "\n")
