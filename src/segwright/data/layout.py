"""Finding the cases: `images/` and `labels/`, the Decathlon's and nnU-Net's layouts, a folder a case, or a table."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from segwright.data.case import Case, Dataset, require_plain
from segwright.data.case_folders import case_folders_in, read_case_folders
from segwright.data.case_table import is_table, listed_cases, lists_cases, lists_files
from segwright.data.description import Description, read_description
from segwright.data.named_masks import with_named_classes
from segwright.data.naming import by_stem, entries_in, in_channel_order, split_channel
from segwright.data.object_masks import with_object_masks
from segwright.data.table import read_groups
from segwright.errors import Faults, InputError, format_list
from segwright.volumes.formats import HOLDING_MANY_ARRAYS
from segwright.volumes.formats.names import exists, format_name, image_files, is_collection, stem

_LAYOUTS = (("images", "labels"), ("imagestr", "labelstr"), ("images", "masks"))
_ANY_LABEL = re.compile("(label|mask|seg|segmentation|gt)s?", re.IGNORECASE)
log = logging.getLogger(__name__)


def find_dataset(
    data: Path, faults: Faults | None = None, *, task: str | None = None, learnt: Collection[str] = ()
) -> Dataset:
    """With a list of `faults`, what is wrong with single cases goes there, and the rest are returned.

    `learnt` are the classes of a run that is resumed.
    """
    noted = Faults() if faults is None else faults
    if not (is_table(data) or data.is_dir()):
        raise InputError(f"{data}: is not a folder or a table. Give a folder that holds images/ and labels/.")
    root, description, groups = data if data.is_dir() else data.parent, Description(), None
    with noted.noting():
        description = read_description(root)
    if is_table(data):
        cases, groups = listed_cases(data, noted)
    elif description.files:
        cases = _listed(root, description, noted)
    elif lists_cases(root / "cases.csv"):
        cases, groups = listed_cases(root / "cases.csv", noted)
    elif folders := image_and_label_folders(root):
        cases = _paired(*folders, noted)
        cases = _only_listed(cases, description) if description.listed_labels and cases else cases
    elif lists_files(root / "cases.csv"):
        cases, groups = listed_cases(root / "cases.csv", noted)
    elif case_folders := case_folders_in(root):
        cases, description = read_case_folders(case_folders, description, noted)
    else:
        raise _unknown_layout(root)
    if unknown := sorted(description.drawn.keys() - cases.keys()):
        log.warning("%s lists cases that have no files: %s.", root / "annotated.json", format_list(unknown))
    cases = {name: replace(cases[name], drawn=description.drawn.get(name)) for name in sorted(cases)}
    _warn_of_shared_labels(cases)
    noted += [
        f"{case.label}: is given as both image and label. Give the mask's path."
        for case in cases.values()
        if case.label in case.images and format_name(case.label) not in HOLDING_MANY_ARRAYS
    ]
    with noted.noting():
        groups = read_groups(root / "cases.csv", cases) if groups is None else groups
    labels = [case.label for case in cases.values()]
    if task != "semantic":
        with noted.noting():
            description = with_object_masks(description, {case.label: case.images[0] for case in cases.values()})
    description = with_named_classes(description, labels, noted, learnt)
    with noted.noting():
        description = with_valid_masks(description, root, {name: case.label for name, case in cases.items()})
    if faults is None or not cases:
        noted.refuse()
    return Dataset(root, cases, description, groups or {})


def with_valid_masks(
    description: Description, root: Path, labels: Mapping[str, Path], *, are_all: bool = True
) -> Description:
    """From the folder `valid_masks`. A case that has none there counts everywhere.

    If the labels `are_all` that the data has, a mask without one is a fault.
    """
    if not (folder := root / "valid_masks").is_dir():
        return description
    masks = by_stem(entries_in(folder))
    if are_all and (stray := sorted(masks.keys() - labels.keys())):
        raise InputError(f"{folder}: no case is called {format_list(stray)}. A valid mask has its case's name.")
    return description.with_valid_masks({labels[name]: path for name, path in masks.items() if name in labels})


def image_and_label_folders(root: Path) -> tuple[Path, Path] | None:
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    return next(((folders[a], folders[b]) for a, b in _LAYOUTS if a in folders and b in folders), None)


def _warn_of_shared_labels(cases: dict[str, Case]) -> None:
    users: dict[Path, list[str]] = defaultdict(list)
    for name, case in cases.items():
        users[case.label].append(name)
    for label, names in users.items():
        if len(names) > 1:
            log.warning("%s is the label of several cases: %s. Check that each has its own.", label, format_list(names))


def labels_in(folder: Path, faults: Faults | None = None) -> dict[str, Path]:
    labels = by_stem(entries_in(folder), faults)
    for name, path in labels.items():  # a lone mask in a case's folder is one class only if it is named like one
        files = image_files(path) if is_collection(path) else []
        if len(files) == 1 and (name in stem(files[0]) or _ANY_LABEL.fullmatch(stem(files[0]))):
            labels[name] = files[0]
    return labels


def _paired(image_folder: Path, label_folder: Path, faults: Faults) -> dict[str, Case]:
    images, labels = by_stem(entries_in(image_folder), faults), labels_in(label_folder, faults)
    images |= {
        name: files[0] for name, path in images.items() if is_collection(path) and len(files := image_files(path)) == 1
    }
    channels: dict[str, dict[int, Path]] = defaultdict(dict)
    unlabelled = []
    for name, path in images.items():
        base, index = split_channel(name)
        if name in labels:
            channels[name][0] = path
        elif index is not None and base in labels and base not in images:
            channels[base][index] = path
        else:
            unlabelled.append(path.name)
    lacks = [f"no label for {format_list(unlabelled, 20)}"] if unlabelled else []
    if alone := [path.name for name, path in labels.items() if name not in channels]:
        lacks.append(f"no image for {format_list(alone, 20)}")
    if lacks:
        faults.append(
            f"{image_folder.parent}: {'; '.join(lacks)}. An image and its label share a name (channels may add _0000, "
            "_0001, ...). Add, rename or move these files, or pair them in a table of cases."
        )
    cases = {}
    for name, numbered in channels.items():
        with faults.noting():
            cases[name] = Case(name, in_channel_order(name, numbered), labels[name])
    return cases


def _unknown_layout(root: Path) -> InputError:
    found = format_list(sorted(path.name for path in root.iterdir() if not path.name.startswith("."))) or "nothing"
    return InputError(
        f"{root}: needs the folders images/ and labels/, or imagesTr/ and labelsTr/, or a folder for each case with "
        f"its images and one mask. It holds {found}. For another layout, give a table of cases, with the columns image "
        "and label. To classify, give --set target=COLUMN for a cases.csv, or --task classify and the folder that "
        "holds one for each class."
    )


def _only_listed(cases: dict[str, Case], description: Description) -> dict[str, Case]:
    listed = {stem(Path(label)) for label in description.listed_labels}
    if not listed & set(cases):
        raise InputError(f"{description.path}: none of the cases under 'training' exists. Correct or remove that list.")
    if absent := sorted(listed - set(cases)):
        log.warning("%s lists cases that have no files: %s. They are left out.", description.path, format_list(absent))
    if unlisted := sorted(set(cases) - listed):
        log.warning("%s does not list %s under 'training'. They are left out.", description.path, format_list(unlisted))
    return {name: case for name, case in cases.items() if name in listed}


def _listed(root: Path, description: Description, faults: Faults) -> dict[str, Case]:
    cases = {}
    for name, (images, label) in description.files.items():
        with faults.noting():
            require_plain(name, description.path)
            if not images:
                raise InputError(f"{description.path}: the case '{name}' needs at least one image.")
            paths = [root / os.path.expandvars(path) for path in (*images, label)]
            if missing := [path for path in paths if not exists(path)]:
                raise InputError(f"{missing[0]}: does not exist, but {description.path} lists it. Correct the path.")
            cases[name] = Case(name, tuple(paths[:-1]), paths[-1])
    return cases
