"""The version numbers of stored formats."""

from pathlib import Path

from segwright.errors import InputError


def require_format(path: Path, found: object, newest: int) -> None:
    """Refuse a file whose format version is not between 1 and `newest`."""
    if found not in range(1, newest + 1):
        raise InputError(f"{path}: has format {found}, but this release reads up to {newest}. Upgrade Segwright.")
