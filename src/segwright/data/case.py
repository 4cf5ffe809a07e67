"""The `Case` and `Dataset` types."""

from dataclasses import dataclass, field
from pathlib import Path

from segwright.config import Config
from segwright.data.annotations import Annotations, ImageLabel
from segwright.data.description import Description
from segwright.errors import Faults, InputError
from segwright.volumes.box import Box


@dataclass(frozen=True)
class Case:
    """An image, stored in one file or in one file per channel, and its label."""

    name: str
    images: tuple[Path, ...]
    label: Path
    box: Box | None = None  # the region that the case covers, on the first image's grid. None: the whole image
    drawn: tuple[str, ...] | None = None  # the classes annotated in the label. None: all classes
    origin: "Origin | None" = field(default=None, compare=False)
    is_chunk: bool = False  # whether only `box` is read, since the files may not fit in memory
    annotation: Annotations | ImageLabel | None = field(default=None, compare=False)  # set if `label` is not a mask
    stratum: str | None = field(default=None, compare=False)  # the image's class, for stratified sampling of cases
    dense_label: Path | None = field(default=None, compare=False)  # what a case of scribbles is scored against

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
    values: dict[int, int]  # maps this data set's label values to the merged data set's


@dataclass(frozen=True)
class FoundCases:
    """The cases that a layout holds."""

    cases: dict[str, Case]
    groups: dict[str, str] | None = None  # if the layout gives them
    unlabelled: tuple[str, ...] = ()  # the images without a usable label, in a layout where that is no mistake
    unlabelled_images: dict[str, tuple[Path, ...]] = field(default_factory=dict)  # those that a run may learn from
    left_out: Faults = field(default_factory=Faults)  # errors in DICOM objects, each of which costs only its own case


class NamedSplit(Config):
    """A training and validation split, listed by case name."""

    train: tuple[str, ...]
    validation: tuple[str, ...]
    how: str  # how the split was made, in words for the log and the report


@dataclass(frozen=True)
class Dataset:
    """The cases in a data folder, by name, and what their labels mean."""

    root: Path
    cases: dict[str, Case]
    description: Description
    groups: dict[str, str]  # each case's group, such as its patient. A split never divides a group
    parts: tuple["Dataset", ...] = ()  # the data sets that were merged, each split separately
    prefix: str = ""  # the prefix that merging added to the case names
    held_out: tuple[str, ...] = ()  # the validation cases, if the user listed them
    by_patient: bool = False  # whether the groups are detected patients rather than user-defined groups
    named_split: NamedSplit | None = None  # if set, used instead of any fold
    unlabelled: tuple[str, ...] = ()  # see `FoundCases`
    unlabelled_images: dict[str, tuple[Path, ...]] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()


def require_plain_name(name: str, where: object) -> None:
    """Refuse a case name that is not a valid file name, since predictions are named after cases."""
    if not name or name.startswith(".") or set(name) & set("/\\") or not name.isprintable() or len(name.encode()) > 200:
        raise InputError(f"{where}: the case {name[:60]!r} needs a plain name, such as a file could have.")
