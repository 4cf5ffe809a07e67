"""Labels that name their classes: a folder with a mask for each, or a 3D Slicer segmentation.

They are matched by name from case to case, since Slicer numbers the segments in the order that they were drawn.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from segwright.data.description import Description, name_key, spelling_key
from segwright.data.naming import natural_order, without_case_name
from segwright.errors import Faults, format_list
from segwright.volumes.formats import read
from segwright.volumes.formats.names import ending, image_files, innermost, is_collection, stem
from segwright.volumes.formats.slices import is_stack

log = logging.getLogger(__name__)


def with_named_classes(
    description: Description, labels: Iterable[Path], faults: Faults, learnt: Collection[str] = ()
) -> Description:
    """A class takes its value from `dataset.json`, else the one that it has in every file, else the next free one.

    Two spellings of a name are one class, unless that file or a resumed run's `learnt` classes have both.
    """
    if description.object_masks:
        return description
    declared = {spelling_key(name): values[0] for name, values in description.classes.items() if len(values) == 1}
    declared |= {"background": 0} | ({} if description.ignore is None else {"ignore": description.ignore})
    first_spelling = {name_key(key): key for key in reversed(declared)}
    kept_apart = {*declared, *map(spelling_key, learnt)}
    other_spellings: dict[str, str] = {}
    own: dict[str, set[int]] = defaultdict(set)
    spelt: dict[str, str] = {}
    plain = []
    for path in labels:
        with Faults().noting():  # a damaged file is met again when it is read
            names = names_in(path)
            if not names and not _is_empty_segmentation(path):
                plain.append(path)
            for name, value in names:
                key = spelling_key(name)
                if first_spelling.setdefault(name_key(name), key) != key and key not in kept_apart:
                    other_spellings[key] = first_spelling[name_key(name)]
                    key = other_spellings[key]
                own[key].add(value)
                spelt.setdefault(key, name)
    named = {key: declared[key] for key in own if key in declared}
    for key in own:
        if key not in named and len(own[key]) == 1 and (value := min(own[key])) not in (0, *named.values()):
            named[key] = value
            if other := next((name for name, its in declared.items() if its == value), None):
                log.warning("The segment %s has the value of %s, and is taken for that.", spelt[key], other)
    if plain and (unsure := [spelt[key] for key in own if key not in named]):
        faults.append(
            f"{plain[0]}: has label values, but other labels have names, and nothing says which value is "
            f"{format_list(unsure)}. Give the values in dataset.json."
        )
    taken = {description.ignore, *description.values, *named.values()}
    free = (value for value in count(1) if value not in taken)
    named |= {key: next(free) for key in sorted(own, key=natural_order) if key not in named}
    known = {0, description.ignore, *description.values}
    added = {spelt[key]: (named[key],) for key in sorted(named, key=named.__getitem__) if named[key] not in known}
    if added and description.paint:
        faults.append(
            f"{description.path}: has regions, and none for the mask {format_list(added)}. Give each mask's name a region of "
            "one value there, or save the labels as values."
        )
        added = {}
    for spelling, key in other_spellings.items():
        log.info("The masks named '%s' and '%s' are taken for one class.", spelling, key)
        named[spelling] = named[key]
    return replace(description, classes=description.classes | added, named=description.named | named)


def class_files(path: Path) -> list[Path]:
    return image_files(innermost(path)) if is_collection(path) and not is_stack(path) else []


def class_names_of(files: Sequence[Path]) -> dict[Path, str]:
    """Return the name of each mask in a case's folder, without the case's name if they all carry that."""
    for folder in files[0].parents[:2] if files else ():
        names = {file: without_case_name(stem(file), folder.name) for file in files}
        if all(name not in ("", stem(file)) for file, name in names.items()):
            return names
    return {file: stem(file) for file in files}


def _is_empty_segmentation(path: Path) -> bool:
    """Whether 3D Slicer saved the file with nothing drawn, so that it has no segments to name."""
    if not ending(path).lower().endswith((".nrrd", ".nhdr")):
        return False
    label = read(path)
    return label.header.is_segmentation and not label.array.any()


def names_in(path: Path) -> list[tuple[str, int]]:
    """Each name with its value in the file, or 0."""
    if ending(path).lower().endswith((".nrrd", ".nhdr")):
        return [(segment.name, segment.value) for segment in read(path).header.segments]
    return [(name, 0) for name in class_names_of(class_files(path)).values()]
