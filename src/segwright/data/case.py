"""The types of a case and of a data set."""

from dataclasses import dataclass, field
from pathlib import Path

from segwright.config import Config
from segwright.data.annotations import Annotations, ImageLabel
from segwright.data.description import Description
from segwright.errors import InputError
from segwright.volumes.box import Box


@dataclass(frozen=True)
class Case:
    """An image, with a file for each channel or one for all, and its label."""

    name: str
    images: tuple[Path, ...]
    label: Path
    box: Box | None = None  # the part of the files that the case covers, on the first image's grid, if not all
    drawn: tuple[str, ...] | None = None  # the classes that its label draws, if not all
    origin: "Origin | None" = field(default=None, compare=False)
    is_chunk: bool = False  # whether its box is read alone, since the files may be larger than the memory
    annotation: Annotations | ImageLabel | None = field(default=None, compare=False)  # if `label` gives no mask
    stratum: str | None = field(default=None, compare=False)  # its category, over which samples of cases are spread

    @property
    def masks(self) -> tuple[Path, ...]:
        return (self.label,) if self.annotation is None else ()

    @property
    def class_names(self) -> tuple[str, ...]:
        """The class of each annotated object, or of the whole image."""
        if isinstance(self.annotation, Annotations):
            return self.annotation.names
        return (self.stratum,) if self.stratum else ()


@dataclass(frozen=True)
class Origin:
    """The data set that a case came from, where several were merged."""

    description: Description
    values: dict[int, int]  # the merged set's label value for each of this set's


class NamedSplit(Config):
    """A split of whole cases, by their names."""

    train: tuple[str, ...]
    validation: tuple[str, ...]
    how: str


@dataclass(frozen=True)
class Dataset:
    """The cases in a data folder, by name, and what their labels mean."""

    root: Path
    cases: dict[str, Case]
    description: Description
    groups: dict[str, str]  # the group of each case, such as its patient, which is held out whole
    parts: tuple["Dataset", ...] = ()  # the data sets that it was merged from, each split on its own
    prefix: str = ""  # what merging has put before its cases' names
    held_out: tuple[str, ...] = ()  # the cases that validate, where the user has named them
    by_patient: bool = False  # whether the groups are patients that were found, and not the user's own
    named_split: NamedSplit | None = None  # a split that takes the place of any fold


def require_plain_name(name: str, where: object) -> None:
    """Refuse a case name that cannot become the name of its mask's file."""
    if not name or name.startswith(".") or set(name) & set("/\\") or not name.isprintable() or len(name.encode()) > 200:
        raise InputError(f"{where}: the case {name[:60]!r} needs a plain name, such as a file could have.")
