"""`cases.csv`: a row for each case, as spreadsheets save it."""

import csv
import io
import logging
from collections.abc import Collection
from pathlib import Path

from segwright.errors import InputError, some
from segwright.storage.text import read_text
from segwright.volumes.formats import stem

_LIKE_GROUP = ("patient", "patient_id", "patient id", "patientid", "subject", "subject_id", "subject id", "subjectid")
log = logging.getLogger(__name__)


def read_groups(path: Path, cases: Collection[str]) -> dict[str, str]:
    """The `group` of each case. Empty if there is no such table or column."""
    if not path.exists():
        return {}
    groups: dict[str, str] = {}
    if (rows := _rows(path, "group")) is None:
        if near := next((column for column in _LIKE_GROUP if _rows(path, column) is not None), None):
            log.warning("%s has no group column. To keep each %s in one fold, rename that column to group.", path, near)
        return {}
    if rows and "case" not in rows[0]:
        raise InputError(f"{path}: has a group column but no column named case. Add one with the cases' names.")
    for row in rows:
        name = row["case"] if row["case"] in cases else stem(Path(row["case"]))
        if name in cases and row["group"] and groups.setdefault(name, row["group"]) != row["group"]:
            raise InputError(f"{path}: the case {name} is in the groups {groups[name]} and {row['group']}. Keep one.")
    if missing := [name for name in cases if name not in groups]:
        raise InputError(f"{path}: gives no group for {some(missing)}. Give each case a row, with its file's name.")
    return groups


def _rows(path: Path, column: str) -> list[dict[str, str]] | None:
    """The rows under the header that names `column`, keyed in lower case, or None. A title may stand above it."""
    if not (text := read_text(path)).strip():
        raise InputError(f"{path}: is empty. Save the table again, or remove it.")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [[cell.strip() for cell in row] for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}: line {reader.line_num} is not CSV ({error}). Save the table again.") from error
        for number, row in enumerate(rows):
            header = [cell.lower() for cell in row]
            if column in header:
                if header.count(column) > 1:
                    raise InputError(f"{path}: has two columns named {column}. Rename one.")
                body = (cells + [""] * len(header) for cells in rows[number + 1 :] if any(cells))
                return [dict(zip(header, cells, strict=False)) for cells in body]
    return None
