"""`objects.csv`: a row for each object of every case. It may be too long for memory, so rows wait in a file."""

import csv
import heapq
import json
import math
import threading
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from segwright.predictions.object_measurements import Columns
from segwright.predictions.tables import merge_origins, write_rows
from segwright.reports.tables import escape_formula
from segwright.storage.origins import Origin, lock_folder
from segwright.volumes.saving import require_replaceable

ENCODING = "utf-8-sig"
_Row = dict[str, str]


class ObjectTable:
    """Collects the cases' measurements, and adds them to a table. Cases may differ in their channels and units."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115 (`close` does it)
        self._lock = threading.Lock()
        self._spans: dict[str, tuple[int, int]] = {}
        self._headers: dict[str, list[str]] = {}

    def add(self, case: str, frames: Iterable[Columns]) -> None:
        """Keep a case's measurements."""
        with self._lock:
            start = self._file.seek(0, 2)
            count = 0
            for columns in frames:
                self._headers[case] = list(columns)
                for row in zip(*columns.values(), strict=True):
                    self._file.write(json.dumps(list(map(_format_cell, row))).encode() + b"\n")
                    count += 1
            self._spans[case] = (start, count)

    def write_case(self, case: str, path: Path, origin: Origin) -> None:
        """Write one case's measurements as a table of their own."""
        with self._lock:
            write_rows(path, chain([self._headers[case]], self._read(case)), origin, ENCODING)

    def write(self, path: Path, origin: Origin) -> None:
        """Add the rows of the origin's cases to the table, in place of their earlier rows."""
        cases = sorted(origin.inputs, key=escape_formula)
        replaced = set(map(escape_formula, cases))
        with lock_folder(path.parent):
            require_replaceable(path)
            used = {name: None for row in _read_table(path) if row["case"] not in replaced for name in row if row[name]}
            earlier = [name for row in islice(_read_table(path), 1) for name in row if name in used]
            header = list(dict.fromkeys(chain(["case"], earlier, *(self._headers[case] for case in cases))))
            kept = (row for row in _read_table(path) if row["case"] not in replaced)
            rows = heapq.merge(kept, chain.from_iterable(map(self._name_cells, cases)), key=lambda row: row["case"])
            cells = ([row.get(name, "") for name in header] for row in rows)
            write_rows(path, chain([header], cells), merge_origins(path, origin), ENCODING)

    def close(self) -> None:
        self._file.close()

    def _read(self, case: str) -> Iterator[list[str]]:
        start, count = self._spans[case]
        self._file.seek(start)
        return map(json.loads, islice(self._file, count))

    def _name_cells(self, case: str) -> Iterator[_Row]:
        for cells in self._read(case):
            yield dict(zip(self._headers[case], cells, strict=True)) | {"case": escape_formula(case)}


def _read_table(path: Path) -> Iterator[_Row]:
    if path.exists():
        with path.open(encoding=ENCODING, newline="") as file:
            yield from csv.DictReader(file)


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return escape_formula(value)
    if not math.isfinite(value):
        return ""
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e15 else f"{value:.8g}"
