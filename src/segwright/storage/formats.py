"""Writing and reading JSON files that have a `format` version number."""

import json
from pathlib import Path
from typing import Any

from segwright.errors import InputError
from segwright.storage.atomic import write_text
from segwright.storage.text import read_json


def require_format(path: Path, found: object, newest: int) -> None:
    """Refuse a file whose format version is not between 1 and `newest`."""
    if found not in range(1, newest + 1):
        raise InputError(f"{path}: has format {found}, but this release reads up to {newest}. Upgrade Segwright.")


def write_json(path: Path, data: object) -> None:
    """Write plain data as indented JSON, atomically."""
    write_text(path, json.dumps(data, indent=1) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Return the object in a JSON file, whose `format` must be between 1 and `newest`."""
    stored = read_json(path)
    require_format(path, stored.get("format"), newest)
    return stored
