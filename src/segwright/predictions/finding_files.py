"""A prediction's table, and beside it `predicted.json`: the cases that it covers, since one may have no row."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from segwright.data.findings import PROBABILITY, TABLES, Prediction, corner_names, read_findings
from segwright.errors import InputError
from segwright.inference.findings import TableModel
from segwright.predictions.case_tables import add_rows, rows_in
from segwright.reports.sheets import as_text
from segwright.storage.atomic import write_text
from segwright.storage.formats import require_format
from segwright.storage.origins import UNKNOWN, Origin, locked
from segwright.storage.text import read_json

FORMAT = 1
INDEX = "predicted.json"


class Covered(BaseModel, defer_build=True):
    """The entry of one table."""

    cases: list[str] = []
    target: str | None = None
    field: str | None = None
    """Set for texts."""
    checksums: list[str] | None = None
    """Those by which release 0.1 knew the table. They are kept until it is written again."""


def covered_by(table: Path) -> Covered | None:
    return _entries(table.parent).get(table.name)


def findings_in(table: Path) -> tuple[str, dict[str, Prediction]]:
    """With an empty finding for each covered case that has no box."""
    (task, found), covered = read_findings(table), covered_by(table)
    return task, dict.fromkeys(covered.cases if covered and task == "detect" else (), Prediction()) | found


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

    def holds(self, case: str, finding: Prediction) -> bool:
        """Whether the table had just these rows for the case, when that was first asked."""
        return self._earlier_rows.get(as_text(case), []) == self._rows({case: finding})

    def add(self, findings: Mapping[str, Prediction], origin: Origin | None = None) -> None:
        origin = origin or Origin(inputs=dict.fromkeys(findings, UNKNOWN))
        with locked(self.out):
            entries = _entries(self.out)
            before = entries.get(self.path.name) if self.path.exists() else None
            cases = sorted({*(before.cases if before else ()), *findings})
            add_rows(self.path, self.header, self._rows(findings), origin, order=lambda row: row[0])
            entries[self.path.name] = self.about.model_copy(update={"cases": cases})
            _write_entries(self.out, entries)

    @cached_property
    def _earlier_rows(self) -> dict[str, list[list[str]]]:
        by_case: dict[str, list[list[str]]] = {}
        for row in rows_in(self.path)[1:]:
            by_case.setdefault(row[0], []).append(row)
        return by_case

    def _rows(self, findings: Mapping[str, Prediction]) -> list[list[str]]:
        rows = ([name, *row.values()] for name, finding in findings.items() for row in finding.rows(self.task))
        return [[as_text(cell) if isinstance(cell, str) else str(cell) for cell in row] for row in rows]


def uncover(table: Path, cases: Collection[str]) -> None:
    """Takes those cases off the table's entry, if it has one."""
    entries = _entries(table.parent)
    if table.name in entries:
        entries[table.name].cases = sorted(set(entries[table.name].cases) - set(cases))
        _write_entries(table.parent, entries)


def class_header(names: Sequence[str]) -> list[str]:
    return ["case", "class", *(PROBABILITY + name for name in names)]


def _entries(folder: Path) -> dict[str, Covered]:
    if not (path := folder / INDEX).exists():
        return {}
    stored = read_json(path)
    try:
        require_format(path, stored["format"], FORMAT)
        return {name: Covered.model_validate(entry) for name, entry in stored["tables"].items()}
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is not as Segwright wrote it. Rename it.") from error


def _write_entries(folder: Path, entries: Mapping[str, Covered]) -> None:
    tables = {
        name: entry.model_dump(exclude=None if entry.checksums else {"checksums"}) for name, entry in entries.items()
    }
    write_text(folder / INDEX, json.dumps({"format": FORMAT, "tables": tables}, indent=1) + "\n")
