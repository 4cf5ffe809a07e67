"""Refusing to write where a later `train` or `predict` would take the outputs for data."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from segwright.data.case_folders import MASK_FOLDERS, CaseFolder
from segwright.data.findings import TABLES
from segwright.errors import Faults, InputError
from segwright.predictions.earlier_results import RESULT_FOLDERS, earlier_results, is_predictions_part
from segwright.storage.origins import holds_predictions
from segwright.volumes.box import Box
from segwright.volumes.formats import read
from segwright.volumes.formats.names import container, ending, image_files, innermost, stem
from segwright.volumes.saving import is_own, require_replaceable

_IMAGES = re.compile("images(tr|ts|val)?|jpegimages", re.IGNORECASE)
_LABELS = re.compile("(labels|masks)(tr|ts|val)?|annotations", re.IGNORECASE)
_READ_BY_TRAIN = ("labels", "labelstr", "valid_masks")
_LABEL_TABLES = ("cases.csv", "points.csv", "boxes.csv", "annotations.csv", "labels.csv")
_DESCRIPTIONS = (
    "dataset.json",
    "splits_final.json",
    "predicted.json",
    "annotated.json",
    "run.json",
    "label_values.json",
)
_OF_A_RUN = re.compile(
    r"report\.html|plan\.yaml|log\.jsonl|validation\.\w+|(ending|init|texts|architecture|stages|pretraining)\.json"
)
_RUN_RECORDS = ("run.json", "texts.json", "pretraining.json", "fold_0")
_CASES_LOOKED_AT = 8
_MOST_IN_A_CASE = 100
_SAMPLE_SIDE = 64
_ANOTHER = "Give another folder to -o."


def require_safe_file(path: Path) -> None:
    """Refuses a report, a table, a plan or an export that would spoil a data set, a run, or a file of the user's."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Give the name of a file to write.")
    for place in _spellings(path):
        folder = place.parent
        name = place.name.lower()
        is_label_table = name in _LABEL_TABLES and (_image_folder(folder) or _is_dataset_of_cases(folder))
        is_result_table = name in (*TABLES.values(), "confidence.csv") and folder.is_dir() and earlier_results(folder)
        if ending(place) or name in _DESCRIPTIONS or is_label_table or is_result_table:
            raise InputError(
                f"{path}: is named like a part of the data, and would be taken for it. Choose another name."
            )
        part = _dataset_part(folder)
        if part:
            raise InputError(f"{path}: lies in {part}, which belongs to a data set. Write it to another place.")
        if (_is_run(folder) and _OF_A_RUN.fullmatch(name)) or (folder.name == "checkpoints" and _is_run(folder.parent)):
            raise InputError(f"{path}: belongs to that run. Choose another name.")
    require_replaceable(path)


def require_safe_folder(
    out: Path, given: Iterable[Path], images: Sequence[Path], *, writes_images: bool, classes: Collection[str] = ()
) -> None:
    """Refuses a folder for predictions that holds data, or lies in a data set.

    `given` are the command's inputs, and `images` the files or folders of their cases. `classes` are a classifier's.
    """
    if not out.is_dir() and ending(out):
        raise InputError(f"-o {out}: is named like a file. Give a folder: each mask takes its image's name.")
    require_outside_data(out, classes)
    if (writes_images or not classes) and any(map(_is_dataset, _spellings(out))):
        raise InputError(f"-o {out}: is a data set, where results would be taken for the data. {_ANOTHER}")
    if not writes_images:
        return
    image = _input_in(out.resolve(), given, images) or _image_of_the_users(out)
    if image:
        raise InputError(
            f"-o {out}: holds images, such as {image}. "
            f"A mask there could overwrite one, or be taken for an image. {_ANOTHER}"
        )


def require_outside_data(out: Path, classes: Collection[str] = ()) -> None:
    """Refuses a folder among any data set's images, labels or cases, or among the folders of those classes."""
    for place in _spellings(out):
        part = _dataset_part(place) or _case_parent(place) or _class_folder(place, classes)
        if part:
            raise InputError(
                f"-o {out}: {part} belongs to a data set, where a result could overwrite a file, "
                f"or be taken for an image or a label. {_ANOTHER}"
            )


def _spellings(path: Path) -> Iterator[Path]:
    """The path as it was given, and with its links followed."""
    return iter(dict.fromkeys([Path(os.path.abspath(path)), path.resolve()]))  # noqa: PTH100 (links stay)


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RUN_RECORDS)


def _dataset_part(place: Path) -> Path | None:
    """The folder of a data set's images or labels that the place is, or lies in."""
    for folder in (place, *place.parents):
        root = folder.parent
        if container(folder / "part") == folder:  # a Zarr or an N5
            return folder
        if _IMAGES.fullmatch(folder.name) and _has_labels(root):
            return folder
        if _LABELS.fullmatch(folder.name) and _image_folder(root) and _holds_labels(folder):
            return folder
        if folder.name.lower() in _READ_BY_TRAIN and _has_labels(root):
            return folder
    return None


def _case_parent(place: Path) -> Path | None:
    """The folder in which images at that place would be taken for a case, or for a case's label."""
    parent = place.parent
    if _IMAGES.fullmatch(parent.name) and parent.is_dir() and image_files(parent):
        return parent
    root = parent.parent if place.name.lower() in MASK_FOLDERS else parent
    return next((folder for folder in (parent, root) if _is_dataset_of_cases(folder)), None)


def _is_dataset(root: Path) -> bool:
    return _has_labels(root) or _is_dataset_of_cases(root)


def _image_folder(root: Path) -> Path | None:
    return next((path for path in _folders_in(root) if _IMAGES.fullmatch(path.name)), None)


def _has_labels(root: Path) -> bool:
    """Whether the folder has images, and beside them labels that are not our predictions."""
    if not _image_folder(root):
        return False
    tables = [root / name for name in _LABEL_TABLES if (root / name).is_file()]
    folders = [path for path in _folders_in(root) if _LABELS.fullmatch(path.name)]
    return not all(map(is_own, tables)) or any(map(_holds_labels, folders))


def _holds_labels(folder: Path) -> bool:
    """`masks` is a usual name for predictions, so corrected ones make labels only of a folder that is called so."""
    if not folder.is_dir():
        return False
    results = earlier_results(folder)
    if not results:
        return any(not is_predictions_part(path) for path in folder.iterdir())
    is_named_labels = folder.name.lower() in _READ_BY_TRAIN
    return any(path not in results or (is_named_labels and not is_own(path)) for path in image_files(folder))


def _is_dataset_of_cases(root: Path) -> bool:
    """Whether most of its folders each hold a case with its label."""
    folders = _folders_in(root)[:_CASES_LOOKED_AT]
    cases = [folder for folder in folders if _is_labelled_case(folder)]
    return len(cases) > max(len(folders) / 2, 1)


def _is_labelled_case(folder: Path) -> bool:
    try:
        if len(list(islice(folder.iterdir(), _MOST_IN_A_CASE))) == _MOST_IN_A_CASE:
            return False
        case = CaseFolder.of(folder)
        if any(path.parent != folder and _is_paired(path, case.masks) for path in case.images):
            return False  # a data set of one image
        return bool(case.images) and any(path.is_file() or _holds_labels(path) for path in case.masks)
    except PermissionError:  # someone else's folder, beside the user's own
        return False


def _is_paired(image: Path, masks: Iterable[Path]) -> bool:
    """Whether a folder of labels among the masks holds one with the image's name."""
    return any(stem(label) == stem(image) for folder in masks if folder.is_dir() for label in image_files(folder))


def _class_folder(place: Path, classes: Collection[str]) -> Path | None:
    """The folder above the place that sorts images into those classes."""
    for root in place.parents[:2]:
        if sum(path.name in classes for path in _folders_in(root)) > 1:
            return root
    return None


def _folders_in(folder: Path) -> list[Path]:
    """The visible folders in it. None if it is absent or private, as those above a user's own often are."""
    if not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        return []
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith("."))


def _input_in(out: Path, given: Iterable[Path], images: Sequence[Path]) -> Path | None:
    """An input that the results would lie beside, or within."""
    written = {out, *(out / name for name in RESULT_FOLDERS)}
    for path in filter(Path.is_dir, given):
        if out in (path.resolve(), innermost(path).resolve()):
            return next((image for image in images if image.is_relative_to(path)), path)
    for image in map(container, images):
        if image.is_dir() and out.is_relative_to(image.resolve()):
            return image
        if {image.parent.resolve(), image.resolve().parent} & written:
            return image
    return None


def _image_of_the_users(out: Path) -> Path | None:
    """One of the folder's images, if it holds little but images, and no results."""
    files = image_files(out) if out.is_dir() and not holds_predictions(out) else []
    if len(files) < 2 or 2 * len(files) <= len(list(out.glob("[!.]*"))):
        return None
    with Faults().noting():  # a file that cannot be read says nothing about the folder
        volume = read(files[0])
        corner = tuple(max(length - _SAMPLE_SIDE, 0) // 2 for length in volume.shape)
        sample = volume.read(Box.of((_SAMPLE_SIDE,) * len(corner), corner).clipped(volume.shape)).squeeze()
        if sample.ndim and np.mean(sample[..., 1:] != sample[..., :-1]) > 0.5:  # a mask's neighbours are mostly equal
            return files[0]
    return None
