"""Which predicted mask is scored against which true one."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from segwright.data.case_folders import case_folders_in
from segwright.data.case_table import is_table, lists_cases, lists_files
from segwright.data.description import Description, name_key, read_description
from segwright.data.label_record import LabelRecord
from segwright.data.layout import find_dataset, image_and_label_folders, labels_in, with_valid_masks
from segwright.data.named_masks import with_named_classes
from segwright.data.naming import by_stem, entries_in, split_channel
from segwright.data.object_masks import with_object_masks
from segwright.errors import Faults, InputError, format_list
from segwright.volumes.formats.names import container, exists, image_files, is_collection, stem, subfolders
from segwright.volumes.formats.slices import is_stack

log = logging.getLogger(__name__)


class Unpaired(NamedTuple):
    missing: Sequence[str] = ()
    """The true cases that have no prediction."""
    without_truth: Sequence[str] = ()


def paired_masks(
    predictions: Path, truth: Path, task: str | None = None
) -> tuple[dict[str, tuple[Path, Path]], Description, Unpaired]:
    """The prediction and the truth of each case, and the names of the classes."""
    if not exists(truth):
        raise InputError(f"{truth}: does not exist. Give the true masks: a file, a folder or a data folder.")
    if not exists(predictions):
        raise InputError(f"{predictions}: does not exist. Give a predicted mask, or a folder of them.")
    is_many = is_collection(predictions)
    ours = by_stem(_predicted_files(predictions) if is_many else [predictions])
    theirs, description = _true_masks(truth, ours, task)
    if task != "semantic":
        description = with_object_masks(description, {theirs[name]: ours[name] for name in ours if name in theirs})
    description = _numbered_as_predicted(description, theirs, ours)
    faults = Faults()
    description = with_named_classes(description, ours.values(), faults)
    faults.refuse()
    if description.named:
        log.info(
            "Classes by name: %s.", format_list((f"{name} is {value}" for name, value in description.named.items()), 8)
        )
    if not is_many and list(theirs.values()) == [truth]:
        return {stem(truth): (predictions, truth)}, description, Unpaired()
    pairs, alone = {}, []
    for name, path in ours.items():
        base, channel = split_channel(name)  # either side may carry the suffix of a first channel
        others = [other for other in (f"{name}_0000", base if channel == 0 else "") if other not in ours]
        if match := next((other for other in (name, *others) if other in theirs), None):
            pairs[match] = (path, theirs[match])
        else:
            alone.append(path.name)
    if not pairs or (alone and list(theirs.values()) != [truth]):
        raise InputError(
            f"{truth}: holds no true mask for {format_list(alone)}. A prediction and its truth share a name."
        )
    missing = [name for name in theirs if name not in pairs] if is_many else []
    return pairs, description, Unpaired(missing, alone)


def images_for(truth: Path, cases: Collection[str], images: Path | None) -> dict[str, tuple[Path, ...]]:
    """The image files of those cases that have some: in `images`, or else in the data set that the truth is part of."""
    if images is None:
        if is_table(truth) or (is_collection(truth) and (image_and_label_folders(truth) or _is_dataset(truth))):
            with Faults().noting():
                return {name: case.images for name, case in find_dataset(truth, Faults()).cases.items()}
        labels = (truth if is_collection(truth) else container(truth).parent).absolute()
        wanted = re.sub("^(labels|masks)", "images", labels.name.lower())
        beside = [path for path in subfolders(labels.parent) if path.name.lower() == wanted and path != labels]
        if not beside:
            return {}
        images = beside[0]
    if not is_collection(images):
        return dict.fromkeys(cases, (images,)) if len(cases) == 1 else {}
    found = by_stem(entries_in(images), [])
    return {name: (path,) for name in cases if (path := found.get(name) or found.get(f"{name}_0000"))}


def _predicted_files(folder: Path) -> list[Path]:
    """The results that `predict --overwrite` has moved aside are no cases."""
    paths = image_files(folder) or [path for path in entries_in(folder) if not re.fullmatch(r"earlier-\d+", path.name)]
    if not paths:
        raise InputError(f"{folder}: holds no masks but earlier ones. Predict again, or give the folder of those.")
    return paths


def _true_masks(truth: Path, predicted: dict[str, Path], task: str | None) -> tuple[dict[str, Path], Description]:
    """The names of the classes come from a `dataset.json` in the labels' folder or beside it."""
    if is_collection(truth) and not lists_cases(truth / "cases.csv") and (folders := image_and_label_folders(truth)):
        truth = folders[1]
    elif is_table(truth) or (is_collection(truth) and _is_dataset(truth)):
        dataset = find_dataset(truth, task=task)
        masks = {name: case.label for name, case in dataset.cases.items()}
        description = read_description(dataset.root).with_valid_masks(dataset.description.valid)
        return masks, description
    masks = labels_in(truth) if is_collection(truth) else {stem(truth): truth}
    if is_collection(truth) and stem(truth) in predicted.keys() - masks.keys() and is_stack(truth):
        masks = {stem(truth): truth}
    folder = truth if is_collection(truth) else container(truth).parent
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (links stay unresolved)
    description = read_description(folder if (folder / "dataset.json").exists() else folder.parent)
    description = with_valid_masks(description, folder.parent, masks, are_all=False)
    return masks, description


def _numbered_as_predicted(description: Description, masks: dict[str, Path], predicted: dict[str, Path]) -> Description:
    """Where the truth names its classes, they are matched by name with those that the predictions state."""
    faults = Faults()
    found = with_named_classes(description, masks.values(), faults)
    faults.refuse()
    record = LabelRecord.read(container(next(iter(predicted.values()))).parent)
    stated: dict[str, tuple[int, ...]] = {name: (value,) for name, value in record.labels.items()}
    is_shared = found.paint is None and not {*map(name_key, found.classes)}.isdisjoint(map(name_key, stated))
    return replace(found, predicted=stated) if is_shared else found


def _is_dataset(folder: Path) -> bool:
    if image_files(folder):
        return False
    is_listed = lists_files(folder / "cases.csv") or read_description(folder).files
    return bool(is_listed or case_folders_in(folder))
