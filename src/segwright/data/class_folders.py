"""Decide whether folders of images are meant as classes, and not as patients or as images with their masks."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from segwright.data.mask_signs import is_named_like_mask, looks_like_mask
from segwright.data.naming import without_case_name
from segwright.errors import InputError, format_list
from segwright.volumes.formats import read
from segwright.volumes.formats.names import format_name, image_files, stem

_CLASS_WORD = re.compile(r"class|categor|grade|stage|type|level|score|label|rads|gleason", re.IGNORECASE)
_CHANNEL = re.compile(r"t[12].*|[a-z_ -]+|.*_000\d", re.IGNORECASE)
_DIGITS_OF_AN_ID = 3
_MOST_NUMBERED_CLASSES = 10
_FEW = 4
_FOLDERS_OPENED = 3
log = logging.getLogger(__name__)


def require_meant_as_classes(root: Path, folders: Sequence[Path]) -> None:
    """Refuse folders that may be anything but classes, where the user has not named the task."""
    files = {folder: image_files(folder) for folder in folders}
    mask = _find_mask(files)
    if mask:
        raise InputError(
            f"{mask}: is a mask, so the folders of {root} are not taken for classes. To segment, put the images in "
            "images/ and their masks in labels/ under the same names, or pair them in a table of cases with the "
            "columns image and label. To learn each image's folder as its class, give --task classify."
        )
    names = [folder.name for folder in folders]
    sign = _sign_of_patients(files)
    if sign:
        raise InputError(
            f"{root}: its folders ({format_list(names, 3)}) {sign}, so they seem to be cases "
            "and not classes, and no label is found in them. To segment, put each case's mask in its folder, with seg, "
            "mask or label in its name. If they are classes, give --task classify."
        )
    log.info("Each folder is taken for a class, and the task is to classify: %s.", format_list(names))


def without_masks(files: Sequence[Path]) -> list[Path]:
    """Return a class's images, without any masks that lie beside them."""
    masks = set(_masks_beside_images(files))
    if masks:
        log.info("%s: its %d masks, such as %s, are left out.", files[0].parent, len(masks), min(masks).name)
    return [path for path in files if path not in masks]


def _masks_beside_images(files: Sequence[Path]) -> list[Path]:
    """Return the files that are named as the mask of another, such as `x_mask.png` beside `x.png`."""
    stems = {stem(path) for path in files}
    return [path for path in files if any(map(is_named_like_mask, _additions(stem(path), stems)))]


def _additions(name: str, others: set[str]) -> list[str]:
    """Return what the name adds to each of the others that begins or ends it."""
    cuts = [match.start() for match in re.finditer(r"[-_ .]", name)]
    endings = [name[cut + 1 :] for cut in cuts if name[:cut] in others]
    beginnings = [name[:cut] for cut in cuts if name[cut + 1 :] in others]
    return endings + beginnings


def _find_mask(files: dict[Path, list[Path]]) -> Path | None:
    """Return a file that holds a mask. Only a few are opened: one of each pattern of names, in a few folders."""
    for paths in files.values():
        beside = _masks_beside_images(paths)
        if beside:
            return beside[0]
    for paths in list(files.values())[:_FOLDERS_OPENED]:
        stems = {stem(path) for path in paths}
        by_pattern = {re.sub(r"\d+", "0", path.name): path for path in reversed(paths)}
        suspects = [path for path in paths if is_named_like_mask(stem(path)) or _additions(stem(path), stems)]
        for path in dict.fromkeys([*suspects[:_FEW], *list(by_pattern.values())[:_FEW]]):
            if looks_like_mask(path):
                return path
    return None


def _sign_of_patients(files: dict[Path, list[Path]]) -> str | None:
    if _are_numbered_like_cases([folder.name for folder in files]):
        return "are numbered"
    roles = {
        frozenset(without_case_name(stem(path), folder.name).lower() for path in paths)
        for folder, paths in files.items()
    }
    if len(roles) == 1 and all(_CHANNEL.fullmatch(role) for role in min(roles)) and len(min(roles)) <= 2 * _FEW:
        return f"each hold {format_list(sorted(min(roles)))}"
    if len(files) > _FEW >= median(map(len, files.values())):
        return "are many, with few images in each"
    if _is_one_series(next(iter(files))):
        return "hold DICOM series"
    return None


def _are_numbered_like_cases(names: Sequence[str]) -> bool:
    """Return true for `P003` or `TCGA-A7-A13E`, and false for `grade_2`, `01_tumour`, or the classes 0 to 4."""
    if all(map(_CLASS_WORD.search, names)):
        return False
    counted = [set(map(str, range(first, first + len(names)))) for first in (0, 1)]
    if len(names) <= _MOST_NUMBERED_CLASSES and set(names) in counted:
        return False
    patterns = [re.sub(r"\d+", "0", name.lower()) for name in names]
    numbered = [
        name
        for name, pattern in zip(names, patterns, strict=True)
        if sum(map(str.isdigit, name)) >= _DIGITS_OF_AN_ID or ("0" in pattern and patterns.count(pattern) > 1)
    ]
    return 3 * len(numbered) > 2 * len(names)


def _is_one_series(folder: Path) -> bool:
    if format_name(folder) != "dicom":
        return False
    try:
        return min(read(folder).shape) > 1
    except InputError:  # separate pictures do not join into a volume
        return False
