"""Each stored format carries a version."""

from pathlib import Path

from segwright.errors import InputError


def require_format(path: Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(f"{path}: has format {found}, but this release reads up to {newest}. Upgrade Segwright.")
