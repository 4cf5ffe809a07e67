"""The option `--json FILE`, which `check` and `evaluate` share."""

import json
from pathlib import Path

from segwright.errors import InputError


def require_json_file(file: Path | None) -> None:
    """Refuse a file that must not be written, before the work begins."""
    from segwright.predictions.placement import require_safe_file

    if file is None:
        return
    if file.suffix.lower() == ".csv":
        raise InputError(f"--json {file}: is named like a part of the data. Give a name such as scores.json.")
    require_safe_file(file)


def write_json_file(file: Path | None, data: object) -> None:
    """Write the data to the file, if one was given."""
    from segwright.storage.origins import Origin, write_recorded_text

    if file:
        write_recorded_text(file, json.dumps(data, indent=1) + "\n", Origin())
