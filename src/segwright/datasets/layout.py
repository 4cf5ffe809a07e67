"""Finding the cases in a folder: `images/` and `labels/`, or the Decathlon's and nnU-Net's layouts."""

import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from segwright.datasets.description import Description, read_description
from segwright.datasets.naming import by_stem, files_in, in_channel_order, split_channel
from segwright.datasets.table import read_groups
from segwright.errors import InputError, some
from segwright.volumes.box import Box
from segwright.volumes.formats import stem

_LAYOUTS = (("images", "labels"), ("imagestr", "labelstr"))
log = logging.getLogger(__name__)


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


def find_dataset(root: Path) -> Dataset:
    if not root.is_dir():
        raise InputError(f"{root}: is not a folder. Give a folder that holds images/ and labels/.")
    description = read_description(root)
    cases = _listed(root, description) if description.files else _paired(root, description)
    cases = dict(sorted(cases.items()))
    return Dataset(root, cases, description, read_groups(root / "cases.csv", cases))


def image_and_label_folders(root: Path) -> tuple[Path, Path] | None:
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    return next(((folders[a], folders[b]) for a, b in _LAYOUTS if a in folders and b in folders), None)


def is_part_of_dataset(folder: Path) -> bool:
    """True for a data set's folders of images and labels, those of its test cases included."""
    named = re.fullmatch("(images|labels)(tr|ts|val)?", folder.name.lower())
    return bool(named and image_and_label_folders(folder.parent))


def _paired(root: Path, description: Description) -> dict[str, Case]:
    if (folders := image_and_label_folders(root)) is None:
        found = some(sorted(path.name for path in root.iterdir() if not path.name.startswith("."))) or "nothing"
        raise InputError(
            f"{root}: needs the folders images/ and labels/, or imagesTr/ and labelsTr/. It holds {found}."
        )
    images, labels = (by_stem(files_in(folder)) for folder in folders)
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
    faults = [f"no label for {some(unlabelled)}"] if unlabelled else []
    if alone := [path.name for name, path in labels.items() if name not in channels]:
        faults.append(f"no image for {some(alone)}")
    if faults:
        raise InputError(
            f"{root}: {'; '.join(faults)}. An image and its label share a name "
            "(channels may add _0000, _0001, ...). Add, rename or move these files."
        )
    cases = {name: Case(name, in_channel_order(name, channels[name]), path) for name, path in labels.items()}
    return _only_listed(cases, description) if description.listed_labels else cases


def _only_listed(cases: dict[str, Case], description: Description) -> dict[str, Case]:
    listed = {stem(Path(label)) for label in description.listed_labels}
    if not listed & set(cases):
        raise InputError(f"{description.path}: none of the cases under 'training' exists. Correct or remove that list.")
    if absent := sorted(listed - set(cases)):
        log.warning("%s lists cases that have no files: %s. They are left out.", description.path, some(absent))
    if unlisted := sorted(set(cases) - listed):
        log.warning("%s does not list %s under 'training'. They are left out.", description.path, some(unlisted))
    return {name: case for name, case in cases.items() if name in listed}


def _listed(root: Path, description: Description) -> dict[str, Case]:
    cases = {}
    for name, (images, label) in description.files.items():
        if not images or name != Path(name).name or name.startswith("."):
            raise InputError(f"{description.path}: the case '{name}' needs a plain name and at least one image.")
        paths = [root / os.path.expandvars(path) for path in (*images, label)]
        if missing := [path for path in paths if not path.is_file()]:
            raise InputError(f"{missing[0]}: does not exist, but {description.path} lists it. Correct the path.")
        cases[name] = Case(name, tuple(paths[:-1]), paths[-1])
    return cases
