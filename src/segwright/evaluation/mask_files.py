"""Pair the files of predicted and true masks by name, and find their images and patients."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from segwright.data.case import Case, Dataset
from segwright.data.description import Description, name_key, read_description
from segwright.data.images.stacks import is_picture_stack, is_stack
from segwright.data.label_record import LabelRecord
from segwright.data.labels.named_masks import (
    add_ignore_label,
    add_kinds_and_colours,
    detect_object_masks,
    list_class_names,
    needs_grid,
    number_named_classes,
)
from segwright.data.labels.selection import check_selection, select_classes
from segwright.data.labels.structure_grids import find_referenced_image
from segwright.data.layouts.case_table import has_label_paths, is_table
from segwright.data.layouts.datasets import (
    add_valid_masks,
    find_cases,
    find_image_and_label_folders,
    holds_cases,
    list_labels,
    needs_references,
)
from segwright.data.layouts.label_files import find_loose_labels, name_outlines
from segwright.data.layouts.mask_detection import rename_after_images
from segwright.data.naming import index_by_stem, list_entries, split_channel
from segwright.data.splits.patients import group_by_patient
from segwright.data.table import read_groups
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError, format_list
from segwright.evaluation.evaluator import Request
from segwright.logs import log, silence_log
from segwright.predictions.earlier_results import is_auxiliary
from segwright.storage.origins import last_origin
from segwright.volumes.formats.names import (
    container,
    exists,
    image_files,
    is_collection,
    is_dicom,
    outline_files,
    outline_format,
    stem,
    subfolders,
)
from segwright.volumes.reading import read_label
from segwright.volumes.structure_sets import is_structure_set


class MaskFiles(NamedTuple):
    """Each case's predicted and true file, what their values mean, and the cases that lack one of the two."""

    pairs: dict[str, tuple[Path, Path]]
    description: Description
    missing: Sequence[str] = ()
    without_truth: Sequence[str] = ()
    dataset: Dataset | None = None  # if the truth is a data set with a layout of its own


def pair_masks(request: Request) -> MaskFiles:
    """Return the files to score."""
    predictions = request.predictions
    truth = request.truth
    task = request.given.task or request.known.task
    if not exists(truth):
        raise InputError(f"{truth}: does not exist. Give the true masks: a file, a folder or a data folder.")
    if not exists(predictions):
        raise InputError(f"{predictions}: does not exist. Give a predicted mask, or a folder of them.")
    is_folder = is_collection(predictions) and not last_origin(predictions)
    folders = (predictions, *request.other_folds)
    files = [file for each in folders for file in _list_masks(each)] if is_folder else [predictions]
    predicted = index_by_stem(file for file in files if outline_format(file) != "coco")
    for file in files:
        predicted |= name_outlines(file) if outline_format(file) == "coco" else {}
    is_folder = is_folder or len(predicted) > 1
    selection = request.given.structures or request.known.structures
    true, description, dataset = _find_true_masks(truth, predicted, selection)
    if not selection and (task is None or find_labels(task).numbers_objects):
        description = detect_object_masks(description, {true[key]: predicted[key] for key in predicted if key in true})
    description = _name_classes(
        request, add_ignore_label(description, true.values()), true.values(), predicted.values()
    )
    is_one_truth = list(true.values()) == [truth]
    if is_one_truth and not is_folder:
        return _add_grids(request, MaskFiles({stem(truth): (predictions, truth)}, description))
    pairs = {}
    without_truth = []
    for name, path in predicted.items():
        base, channel = split_channel(name)  # either side may carry the suffix of a first channel
        others = [other for other in (f"{name}_0000", base if channel == 0 else "") if other not in predicted]
        match = next((other for other in (name, *others) if other in true), None)
        if match:
            pairs[match] = (path, true[match])
        else:
            without_truth.append(path)
    unexpected = [path.name for path in without_truth if not (dataset and stem(path) in dataset.unlabelled)]
    if not pairs or (unexpected and not is_one_truth):
        names = format_list(unexpected or (path.name for path in without_truth))
        raise InputError(f"{truth}: holds no true mask for {names}. A prediction and its truth share a name.")
    missing = [name for name in true if is_folder and name not in pairs]
    return _add_grids(request, MaskFiles(pairs, description, missing, [path.name for path in without_truth], dataset))


def _list_masks(folder: Path) -> list[Path]:
    """Return a folder's masks. Of a case that Segwright wrote in several formats, the most exact is taken."""
    entries = [*image_files(folder), *filter(last_origin, subfolders(folder))]
    entries += [path for path in outline_files(folder) if last_origin(path) or not entries]
    entries = entries or [path for path in list_entries(folder) if not is_auxiliary(path)]
    if not entries:
        raise InputError(f"{folder}: holds only backups of masks. Predict again, or give a backup's folder.")

    def rank(path: Path) -> int:
        if outline_format(path):
            return 4 + ("geojson", "imagej", "coco", "labelme").index(outline_format(path))
        return 3 if path.name.endswith(".rtstruct.dcm") else 2 * is_structure_set(path) + is_collection(path)

    best = {stem(path): rank(path) for path in sorted(entries, key=rank, reverse=True)}
    return [path for path in entries if rank(path) == best[stem(path)] or not last_origin(path)]


def _add_grids(request: Request, files: MaskFiles) -> MaskFiles:
    """Return the files with a grid for each label of contours or outlines: its image, or else the other mask's."""
    names = [name for name, pair in files.pairs.items() if any(map(needs_grid, pair))]
    images = find_images(request.truth, names, request.images) if names else {}
    grids: dict[Path, Path] = {}
    for name in names:
        pair = files.pairs[name]
        candidates = images.get(name) or [_find_grid_file(path) for path in pair if not needs_grid(path)]
        if not candidates:
            raise InputError(
                f"{pair[1]}: has no grid without its image or series. Give a truth that holds both, or --images."
            )
        grids |= {path: find_referenced_image(path, candidates) for path in filter(needs_grid, pair)}
    return files._replace(description=replace(files.description, grids=grids))


def _find_grid_file(mask: Path) -> Path:
    return image_files(mask)[0] if is_collection(mask) and not is_stack(mask) else mask


def find_patients(truth: Path, files: MaskFiles) -> dict[str, str]:
    """Return the patient of each true case, as training would find them, or {} if each case is its own."""
    with silence_log(True), Faults().collect():
        dataset = files.dataset
        if dataset is None:
            is_root = is_collection(truth) and find_image_and_label_folders(truth)
            root = truth if is_root else (truth if is_collection(truth) else container(truth).parent).absolute().parent
            images = find_images(truth, files.pairs, None)
            cases = {name: Case(name, images.get(name, (path,)), path) for name, (_, path) in files.pairs.items()}
            dataset = Dataset(root, cases, files.description, read_groups(root / "cases.csv", cases))
        return group_by_patient(dataset, truth).groups
    return {}


def find_images(truth: Path, cases: Collection[str], images: Path | None) -> dict[str, tuple[Path, ...]]:
    """Return the image files of each case that has any, from `images` or else from the ground truth's data set."""
    if images is None:
        if (
            is_table(truth)
            or _is_coco_dataset(truth)
            or (is_collection(truth) and (find_image_and_label_folders(truth) or _is_dataset(truth)))
        ):
            with silence_log(True), Faults().collect():
                return {name: case.images for name, case in find_cases(truth, Faults()).cases.items()}
        labels = (truth if is_collection(truth) else container(truth).parent).absolute()
        wanted = re.sub("^(labels|masks|annotations|rois)", "images", labels.name.lower())
        siblings = [path for path in subfolders(labels.parent) if path.name.lower() == wanted and path != labels]
        if not siblings:
            return {}
        images = siblings[0]
    if not is_collection(images):
        return dict.fromkeys(cases, (images,)) if len(cases) == 1 else {}
    found = index_by_stem(list_entries(images), [])
    return {name: (found[key],) for name in cases for key in (f"{name}_0000", name) if key in found}


def find_slice_images(pairs: Mapping[str, tuple[Path, Path]], truth: Path) -> dict[Path, Path]:
    """Return the image of each predicted or true mask that is a folder of 2D slices, if the data set has it."""
    stacks = {path: name for name, pair in pairs.items() for path in pair if is_picture_stack(path)}
    images = find_images(truth, set(stacks.values()), None) if stacks else {}
    lone = {path: pairs[name] for path, name in stacks.items() if name not in images}
    unknown = [path for path in lone if any(not mask.is_dir() and read_label(mask).placed for mask in lone[path])]
    if unknown:
        log.warning(
            "%s: no image lies beside these slice masks, so they are taken to run in the order of the volume's slices. "
            "If they are for a DICOM series, which may run in another order, give its data folder as the truth.",
            format_list(unknown),
        )
    return {path: images[name][0] for path, name in stacks.items() if name in images}


def _find_true_masks(
    truth: Path, predicted: Collection[str], selection: Sequence[str]
) -> tuple[dict[str, Path], Description, Dataset | None]:
    """Return the true masks by case, what any `dataset.json` in or beside their folder says, and their data set."""
    folders = is_collection(truth) and not has_label_paths(truth / "cases.csv") and find_image_and_label_folders(truth)
    if folders and not needs_references(*folders):
        truth = folders[1]
    elif folders or is_table(truth) or (is_collection(truth) and _is_dataset(truth)):
        faults = Faults()
        dataset = find_cases(truth, faults, selection)
        faults.refuse()
        for error in dataset.left_out:
            log.warning("%s Its case is left out.", error)
        masks = {name: case.label for name, case in dataset.cases.items()}
        return masks, add_valid_masks(dataset.description, dataset.root, masks), dataset
    masks = rename_after_images(list_labels(truth), predicted) if is_collection(truth) else name_outlines(truth)
    if stem(truth) in predicted and stem(truth) not in masks and is_stack(truth):
        masks = {stem(truth): truth}
    folder = truth if is_collection(truth) else container(truth).parent
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (links stay unresolved)
    is_described = any((folder / name).exists() for name in ("dataset.json", "annotated.json"))
    description = read_description(folder if is_described else folder.parent)
    return masks, add_valid_masks(description, folder.parent, masks, strict=False), None


def _name_classes(
    request: Request, description: Description, true: Collection[Path], predicted: Collection[Path]
) -> Description:
    """Return the description with the predictions' classes matched by name to any named ground-truth classes."""
    errors = Faults()
    recorded = LabelRecord.read(container(next(iter(predicted))).parent).labels
    selection = request.given.structures or request.known.structures
    if request.given.structures:
        check_selection(selection, list(dict.fromkeys([*description.classes, *list_class_names(true)])))
    if selection:
        description = select_classes(description, selection, list_class_names([*true, *predicted]))
    else:
        spellings = {name_key(name): name for name in recorded}.values()
        description = number_named_classes(description, true, errors, spellings)
    errors.refuse()
    description = add_kinds_and_colours(description, true)
    if description.paint is None and not {*map(name_key, description.classes)}.isdisjoint(map(name_key, recorded)):
        description = replace(description, predicted={name: (value,) for name, value in recorded.items()})
    if not selection:
        description = _name_predicted_classes(description, predicted, recorded)
    if description.named:
        named = (f"{name} is {value}" for name, value in description.named.items() if value)
        log.info("Classes by name: %s.", format_list(named, 8))
    return description


def _name_predicted_classes(truth: Description, predicted: Collection[Path], recorded: Collection[str]) -> Description:
    """Return the description with a value for each name in the predictions. A number is its own value.

    A class of the model's that the truth does not name is skipped, as it is in a mask of values.
    """
    names = [name for name in list_class_names(predicted) if name.isdecimal() and name not in truth.classes]
    unnamed = {name: (int(name),) for name in names if int(name) not in truth.values}
    errors = Faults()
    description = number_named_classes(replace(truth, classes=truth.classes | unnamed), predicted, errors)
    errors.refuse()
    true_keys = set(map(name_key, truth.classes))
    skipped = {name_key(name) for name in recorded if truth.predicted} - true_keys
    classes = {name: values for name, values in description.classes.items() if name_key(name) not in skipped}
    named = {name: 0 if name_key(name) in skipped else value for name, value in description.named.items()}
    return replace(description, classes=classes, named=named)


def _is_dataset(folder: Path) -> bool:
    """Return whether the folder holds images beside the masks. Loose files are masks, unless paired or DICOM."""
    return bool(find_loose_labels(folder)) or (all(map(is_dicom, image_files(folder))) and holds_cases(folder))


def _is_coco_dataset(path: Path) -> bool:
    return path.is_file() and outline_format(path) == "coco" and bool(find_loose_labels(path))
