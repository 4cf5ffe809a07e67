"""TEMPORARY: reading a prediction's table."""

from pathlib import Path

from segwright.data.findings import Prediction, read_findings
from segwright.predictions.tables import read_table_entry as covered_by


def findings_in(table: Path) -> tuple[str, dict[str, Prediction]]:
    """With an empty finding for each covered case that has no box."""
    (task, found), covered = read_findings(table), covered_by(table)
    return task, dict.fromkeys(covered.cases if covered and task == "detect" else (), Prediction()) | found
