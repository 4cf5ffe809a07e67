"""Read the names in a folder of masks or a file of structures, and number them as classes or detect objects."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from segwright.data.description import Description, name_key, spelling_key
from segwright.data.images.stacks import is_stack
from segwright.data.labels.anatomy import side_key
from segwright.data.labels.outlines import leaves_unlabelled, list_outlined_classes
from segwright.data.labels.selection import check_selection, select_classes
from segwright.data.labels.values import read_mask
from segwright.data.naming import natural_sort_key, strip_case_name
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import (
    file_extension,
    image_files,
    innermost_folder,
    is_collection,
    outline_format,
    stem,
)
from segwright.volumes.ids import count_voxels, label_components
from segwright.volumes.orientation import count_dims
from segwright.volumes.reading import read
from segwright.volumes.structure_sets import is_structure_set, read_structure_set

_NRRD_EXTENSIONS = (".nrrd", ".nhdr")
_RANDOM_NAME = re.compile(r"(?=.*\d)[0-9a-f-]{8,}|(?=(.*\d[a-z]){2})[0-9a-z]{8,}", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(\D*)(\d+)")
_OBJECT_WORD = re.compile(r".*(object|obj|instance|inst|cell|nucleus|nuclei|neuron|lesion|nodule|particle)s?(mask)?")
_GENERIC_WORD = re.compile(r"|masks?|roi")
_BIDS_STRUCTURE = re.compile(r"sub-.*_label-([^_]+)")
_CLASS_WORD = re.compile(r".*(class|label|channel)s?")


def name_classes(
    description: Description,
    labels: Collection[Path],
    faults: Faults,
    learnt: Collection[str] = (),
    selection: Sequence[str] = (),
) -> Description:
    """Return the description with the classes in the `selection`, or else with all that the labels name."""
    description = add_ignore_label(description, labels)
    if selection:
        names = list_class_names(labels)
        check_selection(selection, list(dict.fromkeys([*description.classes, *names])))
        description = select_classes(description, selection, names)
    else:
        description = number_named_classes(description, labels, faults, learnt)
    return add_kinds_and_colours(description, labels)


def add_ignore_label(description: Description, labels: Iterable[Path]) -> Description:
    """Return the description with an ignore label, if annotation files need one."""
    return replace(description, ignore=-1) if description.ignore is None and leaves_unlabelled(labels) else description


def needs_grid(label: Path) -> bool:
    """Return whether the label has no grid of its own, and is drawn on its image's."""
    return is_structure_set(label) or bool(outline_format(label))


def list_class_names(labels: Iterable[Path]) -> list[str]:
    """Return every name in the labels, once."""
    names: dict[str, None] = {}
    for path in labels:
        with suppress(InputError):  # a damaged file is reported when it is read
            names |= {name: None for name, _ in read_class_names(path)}
    return list(names)


def add_kinds_and_colours(description: Description, labels: Iterable[Path]) -> Description:
    """Return the description with what the first RTSTRUCT or DICOM-SEG that has each class says of it."""
    classes = {values[0]: name for name, values in description.classes.items()}
    kinds: dict[str, str] = {}
    colours: dict[str, str] = {}
    for path in filter(is_structure_set, labels):
        for structure in read_structure_set(path).structures.values():
            name = classes.get(description.named.get(spelling_key(structure.name), 0))
            if name and structure.kind:
                kinds.setdefault(name, "lesion" if structure.kind == "lesion" else "organ")
            if name and structure.colour:
                colours.setdefault(name, structure.colour)
    return replace(description, kinds=kinds, colours=colours)


def number_named_classes(
    description: Description, labels: Collection[Path], faults: Faults, learnt: Collection[str] = ()
) -> Description:
    """Return the description with a value for each class that the labels name, since Slicer's values vary by case.

    A class's value comes from `dataset.json`, else from the files if they all agree, else is the next free value. Two
    spellings of a name are one class, unless `dataset.json` or a model's `learnt` classes have both.
    """
    if description.object_masks:
        return description
    declared = {spelling_key(name): values[0] for name, values in description.classes.items() if len(values) == 1}
    declared["background"] = 0
    if description.ignore is not None:
        declared["ignore"] = description.ignore
    first_spellings = {name_key(key): key for key in reversed(declared)}
    first_sides = {side_key(name): name for name in (*learnt, *description.classes)}
    kept_apart = {*declared, *map(spelling_key, learnt)}
    aids = _list_aids(labels, kept_apart)
    synonyms: dict[str, str] = {}
    stored_values: dict[str, set[int]] = defaultdict(set)
    names: dict[str, str] = {}
    unnamed_labels = []
    for path in labels:
        with suppress(InputError):  # a damaged file is reported when it is read
            segments = read_class_names(path)
            if not segments and not _is_empty_segmentation(path):
                unnamed_labels.append(path)
            for name, value in segments:
                key = spelling_key(name)
                if key in aids:
                    continue
                usual = first_sides.setdefault(side_key(name), name) if side_key(name) else name
                first = first_spellings.setdefault(name_key(usual), spelling_key(usual))
                if first != key and key not in kept_apart:
                    synonyms[key] = first
                    key = first
                    name = usual
                stored_values[key].add(value)
                names.setdefault(key, name)

    named = {key: declared[key] for key in names if key in declared}
    for key, (value, *others) in stored_values.items():
        if key not in named and not others and value not in (0, *named.values()):
            named[key] = value
            owners = [name for name in declared if declared[name] == value]
            if owners:
                log.warning("The segment %s has the value of %s, and is taken for that.", names[key], owners[0])
    unnumbered = [key for key in names if key not in named]
    if unnamed_labels and unnumbered:
        faults.append(
            f"{unnamed_labels[0]}: has label values, but other labels have names, and nothing says which value is "
            f"{format_list(map(names.get, unnumbered))}. Give the values in dataset.json."
        )
    known = {0, description.ignore, *description.values}
    taken = {*known, *named.values()}
    free = (value for value in count(1) if value not in taken)
    named |= {key: next(free) for key in sorted(unnumbered, key=natural_sort_key)}

    added = {names[key]: (named[key],) for key in sorted(named, key=named.__getitem__) if named[key] not in known}
    if added and description.paint:
        faults.append(
            f"{description.path}: has regions, and none for the mask {format_list(added)}. Give each mask's name a "
            "region of one value there, or save the labels as values."
        )
        added = {}
    for spelling, key in synonyms.items():
        log.info("The masks named '%s' and '%s' are taken for one class.", spelling, key)
        named[spelling] = named[key]
    named |= dict.fromkeys(aids, 0)
    return replace(description, classes=description.classes | added, named=description.named | named)


def _list_aids(labels: Iterable[Path], wanted: Collection[str]) -> list[str]:
    """Return the keys of the structures that every file marks as an aid to planning, such as a couch."""
    kinds = defaultdict(set)
    for path in filter(is_structure_set, labels):
        for structure in read_structure_set(path).structures.values():
            kinds[spelling_key(structure.name)].add(structure.kind)
    aids = [key for key in kinds if kinds[key] - {""} == {"aid"} and key not in wanted]
    if aids:
        log.info("Left out as aids to planning: %s. --set structures selects any.", format_list(aids, 20))
    return aids


def list_mask_files(path: Path, *, even_slices: bool = False) -> list[Path]:
    """Return the files in a folder of masks. A folder named like a slice stack yields none, unless `even_slices`."""
    return image_files(innermost_folder(path)) if is_collection(path) and (even_slices or not is_stack(path)) else []


def name_class_files(files: Sequence[Path]) -> dict[Path, str]:
    """Return the name of each mask in a case's folder, without the case's name if every file name includes it."""
    matches = [_BIDS_STRUCTURE.match(stem(file)) for file in files]
    if all(matches):
        return {file: match[1] for file, match in zip(files, matches, strict=True) if match}
    for folder in files[0].parents[:2]:
        names = {file: strip_case_name(stem(file), folder.name) for file in files}
        if all(name not in ("", stem(file)) for file, name in names.items()):
            return names
    return {file: stem(file) for file in files}


def _is_empty_segmentation(path: Path) -> bool:
    if needs_grid(path):
        return True
    is_segmentation = file_extension(path).lower().endswith(_NRRD_EXTENSIONS) and read(path).header.is_segmentation
    return is_segmentation and not read(path).array.any()


def read_class_names(path: Path) -> list[tuple[str, int]]:
    """Return each class that a label names, with its value in the file, or 0 if it is a file or a contour."""
    if outline_format(path):
        return [(name, 0) for name in list_outlined_classes(path)]
    if is_structure_set(path):
        return [(structure.name, 0) for structure in read_structure_set(path).structures.values()]
    if file_extension(path).lower().endswith(_NRRD_EXTENSIONS):
        return [(segment.name, segment.value) for segment in read(path).header.segments]
    files = list_mask_files(path)
    return [(name, 0) for name in name_class_files(files).values()] if files else []


def detect_object_masks(description: Description, images: Mapping[Path, Path]) -> Description:
    """Return the description with `object_masks` set if each mask file is an object. `images` maps label to image."""
    files = {label: list_mask_files(label, even_slices=True) for label in images}
    folders = [label for label in images if files[label]]
    if not folders or len(description.classes) > 1 or description.drawn:
        return description
    names = [list(name_class_files(files[folder]).values()) for folder in folders]
    if not all(_RANDOM_NAME.fullmatch(name) or _NUMBERED_NAME.fullmatch(name) for name in chain(*names)):
        return description
    stack = next(filter(is_stack, folders), None)
    # Beside a 3D image, numbered masks are its slices.
    if (stack and count_dims(read(images[stack])) == 3) or not _are_objects(folders[0], names, stack):
        return description
    message = "Each file in a folder of masks is taken for one object: %s. If they are classes, name them as such."
    log.info(message, format_list(names[0], 3))
    return replace(description, object_masks=True, overlap=False)


def _are_objects(first: Path, names: Sequence[Sequence[str]], stack: Path | None) -> bool:
    """`first` is the first case's folder. `stack` is a folder of numbered 2D files, which cannot name classes."""
    all_names = list(chain(*names))
    if all(map(_RANDOM_NAME.fullmatch, all_names)):
        return len(set(all_names)) == len(all_names) and len(all_names) > len(names)
    matches = [_NUMBERED_NAME.fullmatch(name) for name in all_names]
    words = {name_key(match[1]).strip("-") if match else "?" for match in matches}
    if len(words) > 1:
        return False
    word = words.pop()
    if _OBJECT_WORD.fullmatch(word):
        return True
    if stack is None:
        counts = set(map(len, names))
        are_counted = len(set(all_names)) == max(counts) and (len(counts) > 1 or len(names) == 1)
        return bool(_GENERIC_WORD.fullmatch(word)) and are_counted and _are_connected(first)
    skips_numbers = max(int(re.sub(r"\D", "", name)) for name in names[0]) > 1.2 * len(names[0]) + 1  # as teeth do
    if _CLASS_WORD.fullmatch(word) or skips_numbers or not _are_connected(stack):
        raise InputError(
            f"{stack}: holds numbered masks for one 2D image, which may be classes or objects. Name each after its "
            "class (liver.png), or call the objects object_1.png, object_2.png, ..."
        )
    return True


def _are_connected(folder: Path) -> bool:
    """Return whether most of the folder's first masks are a single connected component, ignoring specks."""
    is_connected = []
    for file in image_files(innermost_folder(folder))[:8]:
        sizes = count_voxels(label_components(read_mask(file, threshold=0).array[0]))[1:]
        is_connected.append(sizes.max(initial=0) >= 0.9 * sizes.sum())
    return 4 * sum(is_connected) >= 3 * len(is_connected)
