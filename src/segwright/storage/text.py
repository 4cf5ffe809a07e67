"""Reading text files that users write, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from segwright.errors import InputError

MAX_BYTES = 64 * 10**6


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Return the text of a UTF-8 file of at most `limit` bytes."""
    try:
        size = path.stat().st_size
        if size > limit:
            raise InputError(f"{path}: has {size:,} bytes, and the limit is {limit:,}. Check that it is the right one.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text. Save it again with the UTF-8 encoding.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def read_json(path: Path, limit: int = MAX_BYTES) -> Any:
    """Return the value in a JSON file of at most `limit` bytes."""
    text = read_text(path, limit)
    try:
        return json.loads(text)
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply. Check that it is the right file.") from error
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Correct that line.") from error


def read_json_as(path: Path, kind: Any, remedy: str) -> Any:
    """Return a JSON file's content, validated as type `kind`. An error names the invalid entry and adds `remedy`."""
    try:
        return TypeAdapter(kind).validate_python(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ", ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in first["loc"][:3])
        raise InputError(f"{path}: {where or 'the file'}: {first['msg']}. {remedy}") from error
