"""`confidence.csv`. Commands that share a folder add to it."""

import csv
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from segwright.errors import InputError
from segwright.storage.atomic import replacing
from segwright.storage.text import read_text

_CONFIDENCE = ["case", "confidence"]


def read_confidences(path: Path) -> dict[str, float]:
    """Those that earlier commands wrote to the same folder. Any other file there is refused, not replaced."""
    if not path.exists():
        return {}
    header, *rows = list(csv.reader(read_text(path).splitlines())) or [_CONFIDENCE]
    with suppress(ValueError):
        if header == _CONFIDENCE:
            return {name: float(value) for name, value in rows}
    raise InputError(f"{path}: was edited, and would be overwritten. Rename it, or give another folder to -o.")


def add_confidences(path: Path, confidences: Mapping[str, float]) -> None:
    """The least sure first."""
    with FileLock(path.parent / ".lock"):
        ranked = sorted({**read_confidences(path), **confidences}.items(), key=lambda item: item[::-1])
        with replacing(path) as aside, aside.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            csv.writer(file).writerows([_CONFIDENCE, *((name, f"{value:.4f}") for name, value in ranked)])
