"""Pair each predicted mask with its true mask by name, and find the images that belong to them."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from segwright.data.description import Description, name_key, read_description
from segwright.data.images.stacks import is_picture_stack, is_stack
from segwright.data.label_record import LabelRecord
from segwright.data.labels.named_masks import detect_object_masks, number_named_classes
from segwright.data.layouts.case_folders import find_case_folders
from segwright.data.layouts.case_table import has_image_column, has_label_paths, is_table
from segwright.data.layouts.datasets import add_valid_masks, find_dataset, find_image_and_label_folders, list_labels
from segwright.data.naming import index_by_stem, list_entries, split_channel
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError, format_list
from segwright.predictions.earlier_results import BACKUP_PREFIX
from segwright.volumes.formats.names import container, exists, image_files, is_collection, stem, subfolders
from segwright.volumes.reading import read_label

log = logging.getLogger(__name__)


def pair_masks(
    predictions: Path, truth: Path, task: str | None
) -> tuple[dict[str, tuple[Path, Path]], Description, list[str], list[str]]:
    """Return each case's two files, the labels' description, the unpaired true cases and the unpaired predictions."""
    if not exists(truth):
        raise InputError(f"{truth}: does not exist. Give the true masks: a file, a folder or a data folder.")
    if not exists(predictions):
        raise InputError(f"{predictions}: does not exist. Give a predicted mask, or a folder of them.")
    is_many = is_collection(predictions)
    predicted = index_by_stem(_find_predicted_masks(predictions) if is_many else [predictions])
    true, description = _find_true_masks(truth, predicted, task)
    if task is None or find_labels(task).numbers_objects:
        description = detect_object_masks(
            description, {true[name]: predicted[name] for name in predicted if name in true}
        )
    description = _name_classes(description, true.values(), predicted.values())
    is_one_truth = list(true.values()) == [truth]
    if is_one_truth and not is_many:
        return {stem(truth): (predictions, truth)}, description, [], []
    pairs = {}
    without_truth = []
    for name, path in predicted.items():
        base, channel = split_channel(name)  # either side may carry the suffix of a first channel
        others = [other for other in (f"{name}_0000", base if channel == 0 else "") if other not in predicted]
        match = next((other for other in (name, *others) if other in true), None)
        if match:
            pairs[match] = (path, true[match])
        else:
            without_truth.append(path.name)
    if not pairs or (without_truth and not is_one_truth):
        raise InputError(
            f"{truth}: holds no true mask for {format_list(without_truth)}. A prediction and its truth share a name."
        )
    return pairs, description, [name for name in true if is_many and name not in pairs], without_truth


def find_images(truth: Path, cases: Collection[str], images: Path | None) -> dict[str, tuple[Path, ...]]:
    """Return the image files of those cases that have some: in `images`, or else in the ground truth's data set."""
    if images is None:
        if is_table(truth) or (is_collection(truth) and (find_image_and_label_folders(truth) or _is_dataset(truth))):
            with Faults().collect():
                return {name: case.images for name, case in find_dataset(truth, Faults()).cases.items()}
        labels = (truth if is_collection(truth) else container(truth).parent).absolute()
        wanted = re.sub("^(labels|masks)", "images", labels.name.lower())
        beside = [path for path in subfolders(labels.parent) if path.name.lower() == wanted and path != labels]
        if not beside:
            return {}
        images = beside[0]
    if not is_collection(images):
        return dict.fromkeys(cases, (images,)) if len(cases) == 1 else {}
    found = index_by_stem(list_entries(images), [])
    return {name: (found[key],) for name in cases for key in (f"{name}_0000", name) if key in found}


def find_slice_images(pairs: Mapping[str, tuple[Path, Path]], truth: Path) -> dict[Path, Path]:
    """Return the image of each predicted or true mask that is a folder of pictures, where the data set shows it."""
    stacks = {path: name for name, pair in pairs.items() for path in pair if is_picture_stack(path)}
    images = find_images(truth, set(stacks.values()), None) if stacks else {}
    unknown = [path for path, name in stacks.items() if name not in images and any(map(_has_position, pairs[name]))]
    if unknown:
        log.warning(
            "%s: no image lies beside these slice masks, so they are taken to run in the order of the volume's slices. "
            "If they are for a DICOM series, which may run in another order, give its data folder as the truth.",
            format_list(unknown),
        )
    return {path: images[name][0] for path, name in stacks.items() if name in images}


def _has_position(mask: Path) -> bool:
    return not mask.is_dir() and read_label(mask).placed


def _find_predicted_masks(folder: Path) -> list[Path]:
    """The results that `predict --overwrite` has moved aside are no cases."""
    is_backup = re.compile(rf"{BACKUP_PREFIX}\d+").fullmatch
    paths = image_files(folder) or [path for path in list_entries(folder) if not is_backup(path.name)]
    if not paths:
        raise InputError(f"{folder}: holds no masks but earlier ones. Predict again, or give the folder of those.")
    return paths


def _find_true_masks(truth: Path, predicted: Collection[str], task: str | None) -> tuple[dict[str, Path], Description]:
    """The names of the classes come from a `dataset.json` in the labels' folder or beside it."""
    folders = is_collection(truth) and not has_label_paths(truth / "cases.csv") and find_image_and_label_folders(truth)
    if folders:
        truth = folders[1]
    elif is_table(truth) or (is_collection(truth) and _is_dataset(truth)):
        dataset = find_dataset(truth, object_masks=not task or find_labels(task).numbers_objects)
        masks = {name: case.label for name, case in dataset.cases.items()}
        return masks, read_description(dataset.root).add_valid_masks(dataset.description.valid)
    masks = list_labels(truth) if is_collection(truth) else {stem(truth): truth}
    if stem(truth) in predicted and stem(truth) not in masks and is_stack(truth):
        masks = {stem(truth): truth}
    folder = truth if is_collection(truth) else container(truth).parent
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (links stay unresolved)
    description = read_description(folder if (folder / "dataset.json").exists() else folder.parent)
    return masks, add_valid_masks(description, folder.parent, masks, strict=False)


def _name_classes(description: Description, true: Collection[Path], predicted: Collection[Path]) -> Description:
    """Where the ground truth names its classes, they are matched by name with those that the predictions state."""
    faults = Faults()
    description = number_named_classes(description, true, faults)
    faults.refuse()
    stated = LabelRecord.read(container(next(iter(predicted))).parent).labels
    if description.paint is None and not {*map(name_key, description.classes)}.isdisjoint(map(name_key, stated)):
        description = replace(description, predicted={name: (value,) for name, value in stated.items()})
    description = number_named_classes(description, predicted, faults)
    faults.refuse()
    if description.named:
        named = (f"{name} is {value}" for name, value in description.named.items())
        log.info("Classes by name: %s.", format_list(named, 8))
    return description


def _is_dataset(folder: Path) -> bool:
    if image_files(folder):
        return False
    is_listed = has_image_column(folder / "cases.csv") or read_description(folder).files
    return bool(is_listed or find_case_folders(folder))
