"""Tables whose rows begin with a case's name, and which several commands fill."""

import codecs
import csv
import io
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from segwright.reports.sheets import as_text
from segwright.storage.origins import UNKNOWN, Origin, locked, unedited_origin, write_with_origin
from segwright.storage.text import read_text
from segwright.volumes import legacy_marks
from segwright.volumes.saving import require_replaceable

Row = list[str]
_MOST_BYTES = 2**30


def rows_in(path: Path) -> list[Row]:
    """The header, and then the rows. Empty if there is no file."""
    return list(csv.reader(io.StringIO(read_text(path, _MOST_BYTES)))) if path.exists() else []


def table_origin(path: Path) -> Origin:
    """The origin of an unedited table of ours."""
    return unedited_origin(path) or Origin(inputs=dict.fromkeys(legacy_marks.cases_of(path), UNKNOWN))


def add_rows(
    path: Path,
    header: Row,
    rows: Sequence[Row],
    origin: Origin,
    *,
    order: Callable[[Row], Any],
    encoding: str = "utf-8",
) -> None:
    """Puts the rows in place of any that the origin's cases had."""
    with locked(path.parent):
        require_replaceable(path)
        earlier = table_origin(path) if rows_in(path) else Origin()
        kept = _without(rows_in(path)[1:], origin.inputs)
        trained_on = (*(case for case in earlier.trained_on if case not in origin.inputs), *origin.trained_on)
        merged = origin.model_copy(update={"inputs": earlier.inputs | origin.inputs, "trained_on": trained_on})
        _write(path, [header, *sorted([*kept, *rows], key=order)], merged, encoding)


def drop_rows(path: Path, cases: Collection[str]) -> None:
    """Takes the rows of those cases out of an unedited table of ours."""
    with locked(path.parent):
        origin = table_origin(path)
        inputs = {case: digest for case, digest in origin.inputs.items() if case not in cases}
        header, *rows = rows_in(path)
        encoding = "utf-8-sig" if path.read_bytes().startswith(codecs.BOM_UTF8) else "utf-8"
        _write(path, [header, *_without(rows, cases)], origin.model_copy(update={"inputs": inputs}), encoding)


def _without(rows: Sequence[Row], cases: Collection[str]) -> list[Row]:
    names = set(map(as_text, cases))
    return [row for row in rows if row[0] not in names]


def _write(path: Path, rows: Sequence[Row], origin: Origin, encoding: str) -> None:
    with (
        write_with_origin(path, origin) as aside,
        aside.open("w", encoding=encoding, errors="replace", newline="") as file,
    ):
        csv.writer(file).writerows(rows)
