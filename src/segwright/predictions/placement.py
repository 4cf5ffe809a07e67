"""Refuse to write where a later `train` or `predict` would mistake the outputs for data."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from segwright.data.layouts.case_folders import MASK_FOLDERS, CaseFolder
from segwright.errors import Faults, InputError
from segwright.predictions.destinations import list_result_folders, list_table_names
from segwright.predictions.earlier_results import find_earlier_results, is_auxiliary
from segwright.storage.origins import contains_predictions
from segwright.volumes.box import Box
from segwright.volumes.formats.names import container, file_extension, image_files, innermost_folder, stem
from segwright.volumes.reading import read
from segwright.volumes.saving import is_unedited_output, require_replaceable

_IMAGES = re.compile("images(tr|ts|val)?|jpegimages", re.IGNORECASE)
_LABELS = re.compile("(labels|masks)(tr|ts|val)?|annotations", re.IGNORECASE)
_TRAINING_LABEL_FOLDERS = ("labels", "labelstr", "valid_masks")
_LABEL_TABLES = ("cases.csv", "points.csv", "boxes.csv", "annotations.csv", "labels.csv")
_DESCRIPTIONS = re.compile(r"(dataset|splits_final|predicted|annotated|run|label_values)\.json")
_RUN_FILES = re.compile(
    r"report\.html|plan\.yaml|log\.jsonl|validation\.\w+|(ending|init|texts|architecture|stages|pretraining)\.json"
)
_RUN_RECORDS = ("run.json", "texts.json", "pretraining.json", "fold_0")
_MAX_SAMPLED_CASES = 8
_MAX_FILES_IN_CASE = 100
_SAMPLE_SIDE = 64
_REMEDY = "Give another folder to -o."


def require_safe_file(path: Path) -> None:
    """Refuse a report, a table, a plan or an export that would corrupt a data set, a run or a user's file."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Give the name of a file to write.")
    for variant in _path_variants(path):
        folder = variant.parent
        name = variant.name.lower()
        is_label_table = name in _LABEL_TABLES and (_find_image_folder(folder) or _is_dataset_of_cases(folder))
        is_result_table = name.endswith(".csv") and name in list_table_names() and find_earlier_results(folder)
        if file_extension(variant) or _DESCRIPTIONS.fullmatch(name) or is_label_table or is_result_table:
            raise InputError(f"{path}: is named like a part of the data, and would pass for it. Choose another name.")
        part = _find_dataset_folder(folder)
        if part:
            raise InputError(f"{path}: lies in {part}, which belongs to a data set. Write it to another place.")
        is_checkpoint = folder.name == "checkpoints" and _is_run(folder.parent)
        if is_checkpoint or (_is_run(folder) and _RUN_FILES.fullmatch(name)):
            raise InputError(f"{path}: belongs to that run. Choose another name.")
    require_replaceable(path)


def require_safe_folder(
    out: Path, inputs: Iterable[Path], images: Sequence[Path], *, writes_images: bool, classes: Collection[str] = ()
) -> None:
    """Refuse a folder for predictions that contains data, or lies in a data set.

    `inputs` are the command's input paths, `images` the cases' files or folders, and `classes` a classifier's classes.
    """
    if not out.is_dir() and file_extension(out):
        raise InputError(f"-o {out}: is named like a file. Give a folder: each mask takes its image's name.")
    require_outside_data(out, classes)
    is_dataset = (_has_labels(root) or _is_dataset_of_cases(root) for root in _path_variants(out))
    if (writes_images or not classes) and any(is_dataset):
        raise InputError(f"-o {out}: is a data set, where results would be taken for the data. {_REMEDY}")
    if not writes_images:
        return
    image = _find_input_nearby(out.resolve(), inputs, images) or _find_user_image(out)
    if image:
        raise InputError(
            f"-o {out}: holds images, such as {image}. "
            f"A mask there could overwrite one, or be taken for an image. {_REMEDY}"
        )


def require_outside_data(out: Path, classes: Collection[str] = ()) -> None:
    """Refuse a folder among any data set's images, labels or cases, or among the folders of those classes."""
    for variant in _path_variants(out):
        part = _find_dataset_folder(variant) or _find_parent_of_cases(variant) or _find_class_root(variant, classes)
        if part:
            raise InputError(
                f"-o {out}: {part} belongs to a data set, where a result could overwrite a file, "
                f"or be taken for an image or a label. {_REMEDY}"
            )


def _path_variants(path: Path) -> list[Path]:
    """Return the path as it was given, and with its links followed."""
    return list(dict.fromkeys([Path(os.path.abspath(path)), path.resolve()]))  # noqa: PTH100 (links stay)


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RUN_RECORDS)


def _find_dataset_folder(path: Path) -> Path | None:
    """Return the folder of a data set's images or labels that the path is, or lies in."""
    for folder in (path, *path.parents):
        root = folder.parent
        if container(folder / "part") == folder:  # a Zarr or an N5
            return folder
        if _IMAGES.fullmatch(folder.name) and _has_labels(root):
            return folder
        if _LABELS.fullmatch(folder.name) and _find_image_folder(root) and _contains_labels(folder):
            return folder
        if folder.name.lower() in _TRAINING_LABEL_FOLDERS and _has_labels(root):
            return folder
    return None


def _find_parent_of_cases(path: Path) -> Path | None:
    """Return the folder in which images at that path would be taken for a case, or for a case's label."""
    parent = path.parent
    if _IMAGES.fullmatch(parent.name) and parent.is_dir() and image_files(parent):
        return parent
    root = parent.parent if path.name.lower() in MASK_FOLDERS else parent
    return next((folder for folder in (parent, root) if _is_dataset_of_cases(folder)), None)


def _find_image_folder(root: Path) -> Path | None:
    return next((path for path in _list_folders(root) if _IMAGES.fullmatch(path.name)), None)


def _has_labels(root: Path) -> bool:
    """Return whether the folder has images, and beside them labels that are not Segwright's predictions."""
    if not _find_image_folder(root):
        return False
    tables = [root / name for name in _LABEL_TABLES if (root / name).is_file()]
    folders = [path for path in _list_folders(root) if _LABELS.fullmatch(path.name)]
    return not all(map(is_unedited_output, tables)) or any(map(_contains_labels, folders))


def _contains_labels(folder: Path) -> bool:
    """Return whether the folder contains ground truth. Edited predictions count only where `train` would read them."""
    if not folder.is_dir():
        return False
    results = find_earlier_results(folder)
    if not results:
        return any(not is_auxiliary(path) for path in folder.iterdir())
    is_named_labels = folder.name.lower() in _TRAINING_LABEL_FOLDERS
    files = image_files(folder)
    return any(path not in results or (is_named_labels and not is_unedited_output(path)) for path in files)


def _is_dataset_of_cases(root: Path) -> bool:
    """Return whether most of the subfolders each contain a case with its label."""
    folders = _list_folders(root)[:_MAX_SAMPLED_CASES]
    cases = [folder for folder in folders if _is_labelled_case(folder)]
    return len(cases) > max(len(folders) / 2, 1)


def _is_labelled_case(folder: Path) -> bool:
    try:
        if len(list(islice(folder.iterdir(), _MAX_FILES_IN_CASE))) == _MAX_FILES_IN_CASE:
            return False
        case = CaseFolder.scan(folder)
        labels = {stem(label) for masks in case.masks if masks.is_dir() for label in image_files(masks)}
        if any(path.parent != folder and stem(path) in labels for path in case.images):
            return False  # a data set of one image
        return bool(case.images) and any(path.is_file() or _contains_labels(path) for path in case.masks)
    except PermissionError:  # someone else's folder, beside the user's own
        return False


def _find_class_root(path: Path, classes: Collection[str]) -> Path | None:
    """Return the folder above the path that sorts images into those classes."""
    for root in path.parents[:2]:
        if sum(folder.name in classes for folder in _list_folders(root)) > 1:
            return root
    return None


def _list_folders(folder: Path) -> list[Path]:
    """Return the visible subfolders: none if the folder is missing or unreadable, as parent folders often are."""
    if not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        return []
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith("."))


def _find_input_nearby(out: Path, inputs: Iterable[Path], images: Sequence[Path]) -> Path | None:
    """Return an input that the results would lie beside, or within."""
    written = {out, *(out / name for name in list_result_folders())}
    for path in filter(Path.is_dir, inputs):
        if out in (path.resolve(), innermost_folder(path).resolve()):
            return next((image for image in images if image.is_relative_to(path)), path)
    for image in map(container, images):
        if image.is_dir() and out.is_relative_to(image.resolve()):
            return image
        if {image.parent.resolve(), image.resolve().parent} & written:
            return image
    return None


def _find_user_image(out: Path) -> Path | None:
    """Return one of the folder's images, if it contains mostly images and no predictions."""
    files = image_files(out) if out.is_dir() and not contains_predictions(out) else []
    if len(files) < 2 or 2 * len(files) <= len(list(out.glob("[!.]*"))):
        return None
    with Faults().collect():  # a file that cannot be read says nothing about the folder
        volume = read(files[0])
        corner = tuple(max(length - _SAMPLE_SIDE, 0) // 2 for length in volume.shape)
        sample = volume.read(Box.of((_SAMPLE_SIDE,) * len(corner), corner).clipped(volume.shape)).squeeze()
        if sample.ndim and np.mean(sample[..., 1:] != sample[..., :-1]) > 0.5:  # a mask's neighbours are mostly equal
            return files[0]
    return None
