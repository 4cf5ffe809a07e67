"""A case, and a data set of them."""

from dataclasses import dataclass
from pathlib import Path

from segwright.datasets.description import Description
from segwright.errors import InputError
from segwright.volumes.box import Box


@dataclass(frozen=True)
class Case:
    name: str
    images: tuple[Path, ...]
    label: Path
    box: Box | None = None
    """Set where the case is a part of its files, on the first image's grid."""


@dataclass(frozen=True)
class Dataset:
    root: Path
    cases: dict[str, Case]
    description: Description
    groups: dict[str, str]


def require_plain(name: str, where: object) -> None:
    """A case's name becomes that of its mask's file."""
    if not name or name.startswith(".") or set(name) & set("/\\") or not name.isprintable() or len(name.encode()) > 200:
        raise InputError(f"{where}: the case {name[:60]!r} needs a plain name, such as a file could have.")
