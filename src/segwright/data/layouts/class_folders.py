"""Read one folder of images per class, and distinguish that layout from patient folders or images with masks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

from segwright.data.annotations import ImageLabel
from segwright.data.images.stacks import is_stack
from segwright.data.layouts.annotation_files import IMAGE_FOLDERS, LABEL_FOLDERS, CaseLabels, Images, find_subfolder
from segwright.data.layouts.case_folders import find_mask_folder
from segwright.data.layouts.datasets import find_image_and_label_folders
from segwright.data.layouts.mask_detection import find_mask_among, find_paired_masks
from segwright.data.naming import LAYOUT_FOLDER, index_by_stem, list_entries, strip_case_name
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import format_name, image_files, is_collection, stem, subfolders
from segwright.volumes.reading import read

_NOT_A_CLASS = re.compile(
    r"(images?|labels?|masks?|seg(mentations?)?|gt|raw|train(ing)?|val(id(ation)?)?|test(ing)?)(tr|ts)?", re.IGNORECASE
)
_CLASS_WORD = re.compile(r"class|categor|grade|stage|type|level|score|label|rads|gleason", re.IGNORECASE)
_CHANNEL = re.compile(r"t[12].*|[a-z_ -]+|.*_000\d", re.IGNORECASE)
_MIN_ID_DIGITS = 3
_FEW = 4


def image_root(data: Path) -> Path:
    """Return the data folder's `images`, or the folder itself if it has none."""
    return find_subfolder(data, IMAGE_FOLDERS) or data


def find_class_folders(data: Path) -> list[Path]:
    """Return the class folders: two or more folders of several images each, none named like masks. Otherwise []."""
    if not data.is_dir() or find_image_and_label_folders(data) or find_subfolder(data, LABEL_FOLDERS):
        return []
    folders = [path for path in subfolders(image_root(data)) if image_files(path)]
    if any(_NOT_A_CLASS.fullmatch(folder.name) or find_mask_folder(folder) for folder in folders):
        return []
    return folders if len(folders) > 1 and all(len(image_files(folder)) > 1 for folder in folders) else []


def has_class_folders(root: Path, *, volumes: bool) -> bool:
    """Return whether all images lie in subfolders of several cases. With `volumes`, a stack counts as one case."""
    folders = subfolders(root) if is_collection(root) and not image_files(root) else []
    if any(LAYOUT_FOLDER.fullmatch(folder.name) for folder in folders):
        return False
    full = (folder for folder in folders if len(image_files(folder)) + len(subfolders(folder)) > 1)
    return any(not (volumes and is_stack(folder)) for folder in full)


def list_class_folders(root: Path, faults: Faults) -> tuple[Images, dict[str, Path]]:
    """Return the cases in the subfolders, and each case's subfolder. If names repeat, the folder is prefixed."""
    found: list[tuple[str, Path]] = []
    for folder in subfolders(root):
        entries = list_entries(folder) if image_files(folder) or subfolders(folder) else []
        masks = set(find_paired_masks(entries))
        if masks:
            log.info("%s: its %d masks, such as %s, are left out.", folder, len(masks), min(masks).name)
        found += index_by_stem((path for path in entries if path not in masks), faults).items()
    paths = dict(found)
    if len(paths) < len(found):
        paths = {f"{path.parent.name}_{name}": path for name, path in found}
    return {name: (path,) for name, path in paths.items()}, {name: path.parent for name, path in paths.items()}


def read_class_folders(data: Path, faults: Faults) -> tuple[Images, CaseLabels]:
    """Return the images in the class folders, each labelled with the name of its folder."""
    root = image_root(data)
    for path in subfolders(root):
        if _NOT_A_CLASS.fullmatch(path.name):
            remedy = "Give a folder that holds one for each class, or a cases.csv with --set target=COLUMN."
            raise InputError(f"{path}: is not named like a class. {remedy}")
    images, folders = list_class_folders(root, faults)
    if not images:
        raise InputError(f"{data}: needs a folder of images for each class, or a cases.csv with a column of classes.")
    stacks = [paths[0] for paths in images.values() if is_collection(paths[0])]
    if stacks:
        log.info("Each folder within a class's is taken as the slices of one volume: %s.", format_list(stacks, 2))
    labels = {name: ImageLabel(folder.name, str(folder)) for name, folder in folders.items()}
    return images, CaseLabels(ImageLabel, labels, folders)


def require_meant_as_classes(root: Path, folders: Sequence[Path]) -> None:
    """Refuse folders that may not be classes. Called when the user has not specified the task."""
    files = {folder: image_files(folder) for folder in folders}
    mask = find_mask_among(list(files.values()))
    if mask:
        raise InputError(
            f"{mask}: is a mask, so the folders of {root} are not taken for classes. To segment, put the images in "
            "images/ and their masks in labels/ under the same names, or pair them in a table of cases with the "
            "columns image and label. To learn each image's folder as its class, give --task classify."
        )
    names = [folder.name for folder in folders]
    reason = _find_patient_evidence(files)
    if reason:
        raise InputError(
            f"{root}: its folders ({format_list(names, 3)}) {reason}, so they seem to be cases, without labels. Put a "
            "mask in each, with seg, mask or label in its name. If they are classes, give --task classify."
        )
    log.info("Each folder is taken for a class, and the task is to classify: %s.", format_list(names))


def _find_patient_evidence(files: dict[Path, list[Path]]) -> str | None:
    if _are_numbered_like_cases([folder.name for folder in files]):
        return "are numbered"
    roles = {frozenset(strip_case_name(stem(path), folder.name).lower() for path in files[folder]) for folder in files}
    if len(roles) == 1 and all(_CHANNEL.fullmatch(role) for role in min(roles)) and len(min(roles)) <= 2 * _FEW:
        return f"each hold {format_list(sorted(min(roles)))}"
    if len(files) > _FEW >= median(map(len, files.values())):
        return "are many, with few images in each"
    first = next(iter(files))
    with suppress(InputError):  # separate 2D images do not form a volume
        if format_name(first) == "dicom" and min(read(first).shape) > 1:
            return "hold DICOM series"
    return None


def _are_numbered_like_cases(names: Sequence[str]) -> bool:
    """Return true for `P003` or `TCGA-A7-A13E`, and false for `grade_2`, `01_tumour`, or the classes 0 to 4."""
    if all(map(_CLASS_WORD.search, names)):
        return False
    counted = [set(map(str, range(first, first + len(names)))) for first in (0, 1)]
    if len(names) <= 10 and set(names) in counted:
        return False
    patterns = [re.sub(r"\d+", "0", name.lower()) for name in names]
    recurring = {pattern for pattern in patterns if "0" in pattern and patterns.count(pattern) > 1}
    digits = [sum(map(str.isdigit, name)) for name in names]
    numbered = sum(n >= _MIN_ID_DIGITS or pattern in recurring for n, pattern in zip(digits, patterns, strict=True))
    return 3 * numbered > 2 * len(names)
