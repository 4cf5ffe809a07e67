"""`confidence.csv`. Commands that share a folder add to it."""

from collections.abc import Mapping
from pathlib import Path

from segwright.predictions.case_tables import add_rows
from segwright.reports.sheets import as_text
from segwright.storage.origins import Origin

FILE_NAME = "confidence.csv"
HEADER = ["case", "confidence"]


def add_confidences(out: Path, confidences: Mapping[str, float], origin: Origin) -> None:
    """Adds them to the table, which lists the least sure first."""
    rows = [[as_text(name), f"{value:.4f}"] for name, value in confidences.items()]
    add_rows(out / FILE_NAME, HEADER, rows, origin, order=lambda row: (float(row[1]), row[0]), encoding="utf-8-sig")
