"""A case, and a data set of them."""

from dataclasses import dataclass, field
from pathlib import Path

from segwright.config import Config
from segwright.data.description import Description
from segwright.data.marks import Marks
from segwright.errors import InputError
from segwright.volumes.box import Box


@dataclass(frozen=True)
class Case:
    name: str
    images: tuple[Path, ...]
    label: Path
    box: Box | None = None
    """Set where the case is a part of its files, on the first image's grid."""
    drawn: tuple[str, ...] | None = None
    """The classes that its label draws, if not all."""
    origin: "Origin | None" = field(default=None, compare=False)
    is_chunk: bool = False
    """Whether its box is read alone, since the files may be larger than the memory."""
    marks: Marks | None = field(default=None, compare=False)
    """Set where its label is no mask. `label` is then the file that gave them."""

    @property
    def masks(self) -> tuple[Path, ...]:
        return (self.label,) * (self.marks is None)


@dataclass(frozen=True)
class Origin:
    """For a case of one of several data sets."""

    description: Description
    values: dict[int, int]
    """From its own label values to those of the whole."""


class NamedSplit(Config):
    """A split of whole cases, by their names."""

    train: tuple[str, ...]
    validation: tuple[str, ...]
    how: str


@dataclass(frozen=True)
class Dataset:
    root: Path
    cases: dict[str, Case]
    description: Description
    groups: dict[str, str]
    parts: tuple["Dataset", ...] = ()
    """Those that it was merged from. Each is split on its own."""
    prefix: str = ""
    """That merging has put before its cases' names."""
    held_out: tuple[str, ...] = ()
    """The cases that validate, where the user has named them."""
    by_patient: bool = False
    """Whether the groups are patients that were found, and not the user's own."""
    named_split: NamedSplit | None = None
    """In place of any fold."""


def require_plain(name: str, where: object) -> None:
    """A case's name becomes that of its mask's file."""
    if not name or name.startswith(".") or set(name) & set("/\\") or not name.isprintable() or len(name.encode()) > 200:
        raise InputError(f"{where}: the case {name[:60]!r} needs a plain name, such as a file could have.")
