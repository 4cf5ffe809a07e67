"""Read `dataset.json`, with nnU-Net's keys or the Decathlon's, and `annotated.json`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from pydantic import BaseModel

from segwright.errors import InputError
from segwright.storage.text import read_json_as
from segwright.volumes.formats.names import stem

MAX_CLASSES = 4096


class _Pair(BaseModel, defer_build=True):
    label: str


class _Files(_Pair):
    images: list[str]


class _Keys(BaseModel, defer_build=True):
    labels: dict[str, int | list[int] | str] = {}
    channel_names: dict[int, str] = {}
    modality: dict[int, str] = {}
    regions_class_order: list[int] | None = None
    dataset: dict[str, _Files] = {}
    training: list[_Pair] = []


@dataclass(frozen=True)
class Description:
    """How a data set's labels are read, and what they mean: as its files declare, and as its labels have shown."""

    path: Path | None = None
    channel_names: tuple[str, ...] = ()
    classes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # values of each class or region but 0
    paint: tuple[int, ...] | None = None  # for regions: the value that each one writes into a prediction
    ignore: int | None = None
    files: dict[str, tuple[list[str], str]] = field(default_factory=dict)  # nnU-Net's images and label a case
    listed_labels: tuple[str, ...] = ()  # the Decathlon's list of training labels
    named: dict[str, int] = field(default_factory=dict)  # the value of each mask's name, by its `spelling_key`
    drawn: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by case. Others have all classes
    overlap: bool | None = None  # whether masks keep their overlap, as bits. None until the data has shown it
    predicted: dict[str, tuple[int, ...]] = field(default_factory=dict)  # `classes`, as predictions number them
    valid: dict[Path, Path] = field(default_factory=dict)  # by label: a mask that is 0 where it does not count
    soft: bool = False  # whether the labels are alpha mattes
    object_masks: bool = False  # whether each file in a folder of masks is one object, and not one class
    foreground: int | None = None  # the value for the one class of binary masks, whether a file holds 1 or 255
    by_colour: bool = False  # whether a label with a palette is read as its colours, and not as its indices
    learnt: frozenset[int] = frozenset()  # a resumed run's values, which stay classes whatever they look like
    # Filled as labels with unnamed channels are read: by folder, the first that was one-hot, and the first not.
    one_hot: dict[tuple[Path, bool], Path] = field(default_factory=dict, compare=False)

    @property
    def values(self) -> set[int]:
        """The label values that have a name."""
        return {value for values in self.classes.values() for value in values}

    def class_values(self, names: Iterable[str]) -> list[int]:
        """Return the label value of each class name, in any spelling, or 1 where the classes have no names."""
        values = {name_key(name): values[0] for name, values in self.classes.items()}
        return [values.get(name_key(name), 1) for name in names]

    def add_valid_masks(self, valid: dict[Path, Path]) -> "Description":
        """Return the description with these valid masks. What they leave out gets the ignore label."""
        return replace(self, valid=valid, ignore=-1 if valid and self.ignore is None else self.ignore)

    def merge_objects(self) -> "Description":
        """Return the description of labels that number objects, and so have one class."""
        return replace(self.merge_classes(), ignore=None if self.ignore is None else -1)

    def merge_classes(self) -> "Description":
        """Return the description of labels that hold only 0 and 1."""
        name = next(iter(self.classes)) if len(self.classes) == 1 else "foreground"
        return replace(self, classes={name: (1,)}, paint=None, drawn={}, overlap=False, predicted={})


def name_key(name: str) -> str:
    """Return the key by which classes are matched: `Brainstem`, `Brain_Stem` and `brain-stem` have one."""
    # A separator counts between two digits (`rib_1_1` is not `rib_11`), and so does a sign (`CD4-` is not `CD4`).
    spaced = re.sub(r"(?<=[^\W_])-(?=[^\W_])| - |(?<=[^\W\d])\.|\.(?!\d)", " ", spelling_key(name))
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(unicodedata.normalize("NFC", spaced).split()))


def spelling_key(name: str) -> str:
    """Return a name in lower case, with one space between its words."""
    return " ".join(name.casefold().replace("_", " ").split())


def class_spellings(names: Iterable[str], where: Path) -> dict[str, str]:
    """Return the commonest spelling of each class name, by its `name_key`."""
    spellings = {name_key(name): name for name, _ in reversed(Counter(names).most_common())}
    if len(spellings) > MAX_CLASSES:
        raise InputError(f"{where}: names {len(spellings)} classes, and the limit is {MAX_CLASSES}. Check the column.")
    return spellings


def read_description(folder: Path) -> Description:
    """Return what a data folder's `dataset.json` and `annotated.json` declare. Neither has to exist."""
    path = folder / "dataset.json"
    keys: _Keys = read_json_as(path, _Keys, "Use nnU-Net's or the Decathlon's keys.") if path.exists() else _Keys()
    named: dict[str, tuple[int, ...]] = {}
    for key, value in keys.labels.items():
        name, values = _parse_label_entry(path, key, value)
        named[name if name not in named else f"{name} ({values[0]})"] = values
    ignore = next((named.pop(name)[0] for name in list(named) if name.lower() == "ignore"), None)
    classes = {name: values for name, values in named.items() if values != (0,)}
    paint = tuple(keys.regions_class_order or ()) if any(len(values) > 1 for values in classes.values()) else None
    if paint is not None:
        _require_paintable(path, classes, paint)
    channels = keys.channel_names or keys.modality
    annotated = folder / "annotated.json"
    remedy = 'It must give the classes drawn in each case: {"case": ["liver", "spleen"]}.'
    drawn = read_json_as(annotated, dict[str, list[str | int]], remedy) if annotated.exists() else {}
    return Description(
        path=path if path.exists() else None,
        drawn={stem(Path(case)): tuple(map(str, names)) for case, names in drawn.items()},
        channel_names=tuple(channels[index].strip() for index in sorted(channels)),
        classes=classes,
        paint=paint,
        ignore=ignore,
        files={name: (files.images, files.label) for name, files in keys.dataset.items()},
        listed_labels=tuple(pair.label for pair in keys.training),
    )


def _require_paintable(path: Path, regions: dict[str, tuple[int, ...]], paint: tuple[int, ...]) -> None:
    """A program that sorts the file's keys puts the regions out of step with their values."""
    remedy = "List the regions from the outermost in, and in regions_class_order the value that each one writes."
    if len(paint) != len(regions):
        raise InputError(f"{path}: has {len(regions)} regions, but {len(paint)} in regions_class_order. {remedy}")
    for (name, values), value in zip(regions.items(), paint, strict=True):
        if value not in values:
            raise InputError(f"{path}: the region '{name}' would write {value}, which is not in it. {remedy}")
    for first, later in combinations(regions, 2):
        if set(regions[first]) < set(regions[later]):
            raise InputError(f"{path}: the region '{later}' would be written over all of '{first}'. {remedy}")


def _parse_label_entry(path: Path, key: str, value: int | list[int] | str) -> tuple[str, tuple[int, ...]]:
    """nnU-Net writes name: value, and the Decathlon value: name."""
    if isinstance(value, str) and key.isdecimal():
        return value, (int(key),)
    if isinstance(value, list) and value:
        return key, tuple(value)
    if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
        return key, (int(value),)
    raise InputError(f"{path}: labels.{key} is {value!r}. Give a label value, or a list of them for a region.")
