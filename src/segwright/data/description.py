"""Read `dataset.json`, with nnU-Net's keys or the Decathlon's, and `annotated.json`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from pydantic import BaseModel

from segwright.data.scribbles import Scribbles
from segwright.errors import InputError
from segwright.storage.text import read_json_as
from segwright.volumes.formats.names import stem

MAX_CLASSES = 4096


class _DecathlonCase(BaseModel, defer_build=True):
    label: str


class _NnunetCase(_DecathlonCase):
    images: list[str]


class _Keys(BaseModel, defer_build=True):
    labels: dict[str, int | list[int] | str] = {}
    channel_names: dict[int, str] = {}
    modality: dict[int, str] = {}
    regions_class_order: list[int] | None = None
    dataset: dict[str, _NnunetCase] = {}
    training: list[_DecathlonCase] = []


@dataclass(frozen=True)
class Description:
    """How a data set's labels are read and what they mean, as declared in its files or detected from its labels."""

    path: Path | None = None
    channel_names: tuple[str, ...] = ()
    classes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # label values by class or region, without 0
    paint: tuple[int, ...] | None = None  # for regions: the value that each one writes into a prediction
    ignore: int | None = None
    files: dict[str, tuple[list[str], str]] = field(default_factory=dict)  # nnU-Net's (images, label) by case
    listed_labels: tuple[str, ...] = ()  # the Decathlon's list of training labels
    named: dict[str, int] = field(default_factory=dict)  # the label value of each named mask, by `spelling_key`
    drawn: dict[str, tuple[str, ...]] = field(default_factory=dict)  # annotated classes, by case. Default: all
    lists_drawn: bool = False  # whether there is an `annotated.json`
    skipped: dict[Path, frozenset[int]] = field(default_factory=dict)  # by label, the values drawn only in part
    renumbered: dict[int, int] | None = None  # with `structures`: the class of each stored value. Others become 0
    grids: dict[Path, Path] = field(default_factory=dict)  # the image of each label that holds contours or outlines
    kinds: dict[str, str] = field(default_factory=dict)  # `organ` or `lesion`, by class, where DICOM objects say so
    colours: dict[str, str] = field(default_factory=dict)  # by class, where DICOM objects give them
    overlap: bool | None = None  # whether masks may overlap, stored as one bit each. None: not yet determined
    predicted: dict[str, tuple[int, ...]] = field(default_factory=dict)  # `classes`, with the predictions' values
    valid: dict[Path, Path] = field(default_factory=dict)  # each label's valid mask, which is 0 at ignored voxels
    scribbles: Scribbles | None = None  # set if the labels are those of `scribbles/`
    soft: bool = False  # whether the labels are alpha mattes
    object_masks: bool = False  # whether each file in a folder of masks is one object, and not one class
    outlined_objects: bool = False  # whether each outline in an annotation file is an object, and not part of a class
    foreground: int | None = None  # the foreground value of binary masks, whether a file stores 1 or 255
    by_colour: bool = False  # whether a label with a palette is read by colour rather than by index
    learnt: frozenset[int] = frozenset()  # a resumed run's label values, which are always treated as classes
    # Filled while reading labels with unnamed channels: the first label seen for each (folder, is one-hot).
    one_hot: dict[tuple[Path, bool], Path] = field(default_factory=dict, compare=False)

    @property
    def values(self) -> set[int]:
        """The label values that have a name."""
        return {value for values in self.classes.values() for value in values}

    def class_values(self, names: Iterable[str]) -> list[int]:
        """Return the label value of each class name, in any spelling, or 1 where the classes have no names."""
        values = {name_key(name): values[0] for name, values in self.classes.items()}
        return [values.get(name_key(name), 1) for name in names]

    def ignoring(self, value: int) -> "Description":
        """Return the description in which that value of the label files marks the voxels to ignore."""
        if self.renumbered is None:
            classes = {name: values for name, values in self.classes.items() if values != (value,)}
            return replace(self, ignore=value, classes=classes)
        ignore = -1 if value in self.values else value
        return replace(self, ignore=ignore, renumbered=self.renumbered | {value: ignore})

    def add_valid_masks(self, valid: dict[Path, Path]) -> "Description":
        """Return the description with these valid masks. Voxels outside a valid mask get the ignore label."""
        return replace(self, valid=valid, ignore=-1 if valid and self.ignore is None else self.ignore)

    def merge_objects(self) -> "Description":
        """Return the description for instance masks, which have a single class."""
        return replace(self.merge_classes(), ignore=None if self.ignore is None else -1)

    def merge_classes(self) -> "Description":
        """Return the description for binary masks, with all classes merged into the value 1."""
        name = next(iter(self.classes)) if len(self.classes) == 1 else "foreground"
        return replace(self, classes={name: (1,)}, paint=None, drawn={}, overlap=False, predicted={})


def name_key(name: str) -> str:
    """Return the key by which classes are matched. `Brainstem`, `Brain_Stem` and `brain-stem` have the same key."""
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
    order = tuple(keys.regions_class_order or ()) if any(len(values) > 1 for values in classes.values()) else None
    if order is not None:
        _require_valid_region_order(path, classes, order)
    channels = keys.channel_names or keys.modality
    annotated_path = folder / "annotated.json"
    remedy = 'It must give the classes drawn in each case: {"case": ["liver", "spleen"]}.'
    annotated = read_json_as(annotated_path, dict[str, list[str | int]], remedy) if annotated_path.exists() else {}
    return Description(
        path=path if path.exists() else None,
        drawn={stem(Path(case)): tuple(map(str, names)) for case, names in annotated.items()},
        lists_drawn=annotated_path.exists(),
        channel_names=tuple(channels[index].strip() for index in sorted(channels)),
        classes=classes,
        paint=order,
        ignore=ignore,
        files={name: (files.images, files.label) for name, files in keys.dataset.items()},
        listed_labels=tuple(pair.label for pair in keys.training),
    )


def _require_valid_region_order(path: Path, regions: dict[str, tuple[int, ...]], order: tuple[int, ...]) -> None:
    """Refuse regions that do not match `regions_class_order`, as happens when a program sorts the file's keys."""
    remedy = "List the regions from the outermost in, and in regions_class_order the value that each one writes."
    if len(order) != len(regions):
        raise InputError(f"{path}: has {len(regions)} regions, but {len(order)} in regions_class_order. {remedy}")
    for (name, values), value in zip(regions.items(), order, strict=True):
        if value not in values:
            raise InputError(f"{path}: the region '{name}' would write {value}, which is not in it. {remedy}")
    for first, later in combinations(regions, 2):
        if set(regions[first]) < set(regions[later]):
            raise InputError(f"{path}: the region '{later}' would be written over all of '{first}'. {remedy}")


def _parse_label_entry(path: Path, key: str, value: int | list[int] | str) -> tuple[str, tuple[int, ...]]:
    """Return an entry's class name and values. nnU-Net writes `name: value`, and the Decathlon `value: name`."""
    if isinstance(value, str) and key.isdecimal():
        return value, (int(key),)
    if isinstance(value, list) and value:
        return key, tuple(value)
    if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
        return key, (int(value),)
    raise InputError(f"{path}: labels.{key} is {value!r}. Give a label value, or a list of them for a region.")
