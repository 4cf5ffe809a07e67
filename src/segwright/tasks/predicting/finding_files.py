"""A prediction's table, and beside it `predicted.json`: the cases that it covers, since one may have no row."""

import csv
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from segwright.datasets.findings import PROBABILITY, TABLES, Finding, corner_names, read_findings
from segwright.errors import InputError
from segwright.inference.findings import TableModel
from segwright.reports.sheets import as_text
from segwright.storage.atomic import replacing, write_text
from segwright.storage.formats import require_format
from segwright.storage.text import read_json, read_text

FORMAT = 1
_MOST_BYTES = 2**30


class Covered(BaseModel, defer_build=True):
    """The entry of one table."""

    cases: list[str] = []
    target: str | None = None
    field: str | None = None
    """Set for texts."""
    checksums: list[str] = []
    """The table's, and the one before: a command may be killed between the two files."""


def covered_by(table: Path) -> Covered | None:
    return _entries(table.parent).get(table.name)


def findings_in(table: Path) -> tuple[str, dict[str, Finding]]:
    """With an empty finding for each covered case that has no box."""
    (task, found), covered = read_findings(table), covered_by(table)
    return task, dict.fromkeys(covered.cases if covered and task == "detect" else (), Finding()) | found


@dataclass(frozen=True)
class FindingTable:
    """Commands that share a folder add to it. A case that is predicted again loses its old rows."""

    out: Path
    task: str
    header: list[str]
    about: Covered

    @staticmethod
    def of(out: Path, model: TableModel) -> "FindingTable":
        headers = {
            "count": ["case", "count"],
            "detect": ["case", "class", "score", *corner_names(model.recipe.data.dims)],
        }
        return FindingTable(
            out,
            model.task,
            headers.get(model.task) or class_header(model.names),
            Covered(target=model.recipe.plan.target),
        )

    @property
    def path(self) -> Path:
        return self.out / TABLES[self.task]

    def earlier_rows(self) -> list[list[str]]:
        """Refuses a file that adding to would spoil."""
        covered = covered_by(self.path)
        if not self.path.exists():
            return []
        if not covered or _checksum(self.path.read_bytes()) not in covered.checksums:
            raise InputError(
                f"{self.path}: is not Segwright's, or was edited, and would be overwritten. Give another folder to -o."
            )
        header, *rows = csv.reader(io.StringIO(read_text(self.path, _MOST_BYTES)))
        if header != self.header:
            raise InputError(f"{self.path}: is from a model with other columns. Give another folder to -o.")
        return rows

    def add(self, findings: Mapping[str, Finding]) -> None:
        with FileLock(self.out / ".lock"):
            names, entries = set(map(as_text, findings)), _entries(self.out)
            rows = [row for row in self.earlier_rows() if row[0] not in names]
            for name, finding in findings.items():
                cells = ([name, *row.values()] for row in finding.rows(self.task))
                rows += ([as_text(cell) if isinstance(cell, str) else str(cell) for cell in row] for row in cells)
            csv.writer(text := io.StringIO()).writerows([self.header, *sorted(rows, key=lambda row: row[0])])
            before, data = (
                entries[self.path.name] if self.path.exists() else Covered(),
                text.getvalue().encode(errors="replace"),
            )
            entries[self.path.name] = Covered(
                cases=sorted({*before.cases, *findings}),
                target=self.about.target,
                field=self.about.field,
                checksums=[_checksum(data), *([_checksum(self.path.read_bytes())] if self.path.exists() else ())],
            )
            tables = {name: entry.model_dump() for name, entry in entries.items()}
            write_text(self.out / "predicted.json", json.dumps({"format": FORMAT, "tables": tables}, indent=1) + "\n")
            with replacing(self.path) as aside:
                aside.write_bytes(data)


def class_header(names: Sequence[str]) -> list[str]:
    return ["case", "class", *(PROBABILITY + name for name in names)]


def _entries(folder: Path) -> dict[str, Covered]:
    if not (path := folder / "predicted.json").exists():
        return {}
    stored = read_json(path)
    try:
        require_format(path, stored["format"], FORMAT)
        return {name: Covered.model_validate(entry) for name, entry in stored["tables"].items()}
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is not as Segwright wrote it. Rename it.") from error


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
