"""Pair predicted and true masks by name, find their images, and read each pair onto one grid."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.description import Description, name_key, read_description
from segwright.data.images.grids import is_slicer_segmentation, match_grid
from segwright.data.images.loading import read_image
from segwright.data.images.stacks import is_picture_stack, is_stack
from segwright.data.label_record import FILE_NAME, LabelRecord
from segwright.data.labels.cropping import uncrop_pair
from segwright.data.labels.files import (
    OverlapFound,
    enable_overlap,
    read_label_file,
    read_label_header,
    require_no_movie,
)
from segwright.data.labels.mattes import OPAQUE, read_matte
from segwright.data.labels.named_masks import detect_object_masks, number_named_classes
from segwright.data.labels.slice_masks import order_by_dicom_slices
from segwright.data.labels.smoothing import require_sharp
from segwright.data.labels.values import renumber_values, unique_values
from segwright.data.layouts.case_folders import find_case_folders
from segwright.data.layouts.case_table import has_image_column, has_label_paths, is_table
from segwright.data.layouts.datasets import add_valid_masks, find_dataset, find_image_and_label_folders, list_labels
from segwright.data.naming import index_by_stem, list_entries, split_channel
from segwright.data.task_guess import guess_from_masks
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError, format_list
from segwright.evaluation.evaluator import Pair, Request
from segwright.logs import log
from segwright.predictions.earlier_results import BACKUP_PREFIX
from segwright.volumes.formats.names import container, exists, image_files, is_collection, stem, subfolders
from segwright.volumes.reading import read_label
from segwright.volumes.volume import Volume

_THRESHOLD_HINT = "--threshold VALUE"
_LOGGED_RULES = {"ignore", "threshold", "soft_labels", "spacing", "trust_grid", "background"}
_MIN_GREY_THRESHOLD = 2  # below this threshold, a mask of 0 and 1 may just lack the higher classes
_VALID_MASK_IGNORE = -1


class MaskPairs:
    """The files of predicted and true masks, and how to read them."""

    def __init__(self, request: Request) -> None:
        self.request = request
        given = request.given
        known = request.known
        self.paths, description, self.missing, self.without_truth = _pair_masks(request)
        predictions, truths = zip(*self.paths.values(), strict=True)
        self.rules = rules = _merge_rules(given, known, description)
        self.remedy = None if rules.trust_grid else "--trust-grid"  # suggested when grids differ
        self.spacing = _find_spacing(self.paths.values(), rules.spacing, is_given=bool(given.spacing))
        inherited = rules.model_dump(exclude_defaults=True, include=_LOGGED_RULES - given.model_fields_set)
        if inherited:
            log.info("As the model was trained: %s.", format_list((f"{key} {inherited[key]}" for key in inherited), 8))
        self.description = _apply_rules(rules, description, request.predictions)
        if not rules.overlap and not rules.soft_labels:
            for path in truths:
                require_no_movie(None, path, self.description)
        self.task = rules.task  # if None, it is inferred from the masks below
        if rules.threshold is None and not rules.soft_labels:
            try:
                labels = [(path, None) for path in truths]
                guess = guess_from_masks(labels, self.description, self.task, predictions=predictions)
                self.description, self.task = guess
            except OverlapFound:
                self.description = enable_overlap(self.description)
                self.task = None
        threshold = rules.threshold or 0  # it must not erase masks of 0 and 1
        self.prediction_threshold = self.truth_threshold = rules.threshold
        if threshold >= 1 and _are_binary(predictions):
            if known.threshold is None:
                log.warning("The predictions hold only 0 and 1, so their 1 is taken as the class above the threshold.")
            self.prediction_threshold = 0
        if threshold == known.threshold and threshold >= _MIN_GREY_THRESHOLD and _are_binary(truths):
            log.info("The true masks hold only 0 and 1, so they need no threshold.")
            self.truth_threshold = 0
        self._dicom_series = _find_slice_images(self.paths, request.truth)  # these order folders of slices

    def align(self, name: str, predicted: Volume, truth: Volume) -> tuple[Volume, Volume]:
        """Return a case's predicted and true mask on one grid."""
        paths = predicted_path, truth_path = self.paths[name]
        remedy = self.remedy
        series = self._dicom_series
        predicted = order_by_dicom_slices(predicted, predicted_path, series.get(predicted_path), trust_grid=remedy)
        truth = order_by_dicom_slices(truth, truth_path, series.get(truth_path), trust_grid=remedy)
        if remedy or predicted.shape != truth.shape:
            predicted, truth = uncrop_pair(predicted, truth, paths)
        if truth.unit != "mm" and predicted.unit == "mm":
            truth = match_grid(truth, predicted, (truth_path, predicted_path), trust_grid=remedy)
        if self.spacing and truth.unit != "mm":
            dims = len(truth.shape)
            if len(self.spacing) not in (1, dims):
                raise InputError(f"{truth_path}: is {dims}D, but the spacing has {len(self.spacing)} numbers.")
            truth = Volume.from_spacing(truth.in_order("zyx").array, list(self.spacing) * (dims // len(self.spacing)))
        return match_grid(predicted, truth, paths, trust_grid=remedy), truth

    def read_classes(self, name: str) -> tuple[Volume, Volume]:
        """Return a case's two masks in the ground truth's label values, on one grid. Refuses smoothed masks."""
        predicted_path, truth_path = self.paths[name]
        if self.description.predicted and not is_slicer_segmentation(read_label_header(predicted_path)):
            predicted = self._read_by_class_names(predicted_path)
        else:
            predicted = self.read_prediction(predicted_path)
        truth = self.read_truth(truth_path)
        true_values = unique_values(truth.array)
        known = true_values if self.description.overlap else self.description.values
        require_sharp(truth.array[0], known, truth_path, remedy=_THRESHOLD_HINT, are_classes=True)
        # Specks of many classes are a poor prediction, not a wrong file. Only single-class masks count as smoothed.
        values = unique_values(predicted.array)
        declared = known if len(true_values) == 2 and values[-1] == true_values[-1] else values
        require_sharp(predicted.array[0], declared, predicted_path, remedy=_THRESHOLD_HINT, are_classes=True)
        return self.align(name, predicted, truth)

    def read_prediction(self, path: Path) -> Volume:
        """Return a predicted mask, after any threshold."""
        return read_label_file(path, self.description, threshold=self.prediction_threshold, remedy=_THRESHOLD_HINT)

    def read_truth(self, path: Path) -> Volume:
        """Return a true mask, after any threshold. A soft label is thresholded at one half."""
        if self.description.soft:
            matte = read_matte(path)
            return matte.holding((matte.array > OPAQUE / 2).view(np.uint8))
        return read_label_file(path, self.description, threshold=self.truth_threshold, remedy=_THRESHOLD_HINT)

    def add_image(self, name: str, predicted: Volume, truth: Volume) -> Pair:
        """Return a case's masks with its image on their grid, or with no image if it cannot be loaded."""
        files = self._images.get(name)
        try:
            if not files:
                raise InputError("Give the folder of the images with --images.")
            image = match_grid(read_image(files), truth, (files[0], self.paths[name][1]), trust_grid=self.remedy)
        except InputError as error:
            log.warning("%s", f"The report shows masks without their image. {error}")
            image = None
        return Pair(predicted, truth, image)

    @cached_property
    def _images(self) -> dict[str, tuple[Path, ...]]:
        return _find_images(self.request.truth, self.paths, self.request.images)

    def _read_by_class_names(self, path: Path) -> Volume:
        """Return a prediction in the ground truth's label values, dropping classes that the ground truth lacks."""
        truth = self.description
        mask = read_label_file(path, replace(truth, classes=truth.predicted), threshold=None)
        true_values = {name_key(name): values[0] for name, values in truth.classes.items()}
        table = {values[0]: true_values.get(name_key(name), 0) for name, values in truth.predicted.items()}
        if truth.overlap:
            bits = [1 << sorted(truth.values).index(table[value]) if table[value] else 0 for value in sorted(table)]
            table = {v: sum({bit for n, bit in enumerate(bits) if v >> n & 1}) for v in unique_values(mask.array)}
        return mask.holding(renumber_values(mask.array, table | {0: 0}, path))


def _are_binary(paths: Iterable[Path]) -> bool:
    return all(np.isin(read_label_header(path).array, (0, 1)).all() for path in paths)


def _find_spacing(pairs: Collection[tuple[Path, Path]], spacing: Sequence[float], *, is_given: bool) -> Sequence[float]:
    """Return the voxel size in mm for files that have none. Refuses masks that would be scored in different units."""
    if spacing and not is_given:
        return spacing
    sizes = {path: _read_voxel_size(path) for pair in pairs for path in pair}
    predictions, truths = zip(*pairs, strict=True)
    unsized = [(predicted, truth) for predicted, truth in pairs if not (sizes[predicted] or sizes[truth])]
    if spacing and not unsized:
        raise InputError(f"{truths[0]}: has a voxel size already, as all these masks do. Leave the spacing out.")
    if spacing or len(unsized) in (0, len(pairs)):
        return spacing
    known_sizes = {sizes[path] for path in predictions if sizes[path]}
    if len(known_sizes) != 1 or any(sizes[path] for path in truths):
        predicted, truth = unsized[0]
        raise InputError(
            f"{predicted}: states no voxel size, but other masks do, and its truth {truth} states none either. "
            "Give one with --spacing."
        )
    names = format_list(predicted for predicted, _ in unsized)  # an editor may have dropped the spacing
    log.warning("No voxel size is stated for %s. That of the other predictions is assumed.", names)
    return known_sizes.pop()


def _read_voxel_size(path: Path) -> tuple[float, ...]:
    """Return the (z, y, x) size in mm, or () if the file has none."""
    header = read_label_header(path)
    return tuple(header.spacing[:: 1 if header.order == "zyx" else -1]) if header.unit == "mm" else ()


def _merge_rules(given: LabelRecord, known: LabelRecord, truth: Description) -> LabelRecord:
    """Return the model's `known` rules that suit this ground truth, overridden by the rules `given` by the user."""
    unsuited: dict[str, Any] = {}
    if truth.ignore not in (None, _VALID_MASK_IGNORE) or known.ignore in truth.named.values():
        unsuited["ignore"] = None
    if truth.classes:
        unsuited |= {"regions": {}, "regions_class_order": ()}
    if given.threshold is not None and given.threshold != known.threshold:
        unsuited |= {"task": None, "soft_labels": False, "regions": {}, "regions_class_order": (), "overlap": None}
    return known.model_copy(update=unsuited | given.model_dump(exclude_unset=True))


def _apply_rules(rules: LabelRecord, truth: Description, predictions: Path) -> Description:
    """Return the ground truth's description with the rules applied, in the same order as in training."""
    if rules.regions:
        truth = replace(truth, path=predictions / FILE_NAME, classes=rules.regions, paint=rules.regions_class_order)
    if rules.ignore is not None:
        classes = {name: values for name, values in truth.classes.items() if values != (rules.ignore,)}
        truth = replace(truth, ignore=rules.ignore, classes=classes)
    if rules.overlap is not None:
        truth = enable_overlap(truth) if rules.overlap else replace(truth, overlap=False)
    if not rules.partial_labels:
        truth = replace(truth, drawn={})
    if rules.threshold is not None or rules.soft_labels:
        truth = replace(truth.merge_classes(), soft=rules.soft_labels)
    return truth


def _pair_masks(request: Request) -> tuple[dict[str, tuple[Path, Path]], Description, list[str], list[str]]:
    """Return each case's two files, the labels' description, the unpaired true cases and the unpaired predictions."""
    predictions = request.predictions
    truth = request.truth
    task = request.given.task or request.known.task
    if not exists(truth):
        raise InputError(f"{truth}: does not exist. Give the true masks: a file, a folder or a data folder.")
    if not exists(predictions):
        raise InputError(f"{predictions}: does not exist. Give a predicted mask, or a folder of them.")
    is_folder = is_collection(predictions)
    files = [predictions]
    if is_folder:
        is_backup = re.compile(rf"{BACKUP_PREFIX}\d+").fullmatch  # made by `predict --overwrite`
        files = image_files(predictions) or [path for path in list_entries(predictions) if not is_backup(path.name)]
    if not files:
        raise InputError(f"{predictions}: holds only backups of masks. Predict again, or give a backup's folder.")
    predicted = index_by_stem(files)
    may_be_objects = task is None or find_labels(task).numbers_objects
    true, description = _find_true_masks(truth, predicted, may_be_objects)
    if may_be_objects:
        description = detect_object_masks(description, {true[key]: predicted[key] for key in predicted if key in true})
    description = _name_classes(description, true.values(), predicted.values())
    is_one_truth = list(true.values()) == [truth]
    if is_one_truth and not is_folder:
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
        names = format_list(without_truth)
        raise InputError(f"{truth}: holds no true mask for {names}. A prediction and its truth share a name.")
    return pairs, description, [name for name in true if is_folder and name not in pairs], without_truth


def _find_images(truth: Path, cases: Collection[str], images: Path | None) -> dict[str, tuple[Path, ...]]:
    """Return the image files of each case that has any, from `images` or else from the ground truth's data set."""
    if images is None:
        if is_table(truth) or (is_collection(truth) and (find_image_and_label_folders(truth) or _is_dataset(truth))):
            with Faults().collect():
                return {name: case.images for name, case in find_dataset(truth, Faults()).cases.items()}
        labels = (truth if is_collection(truth) else container(truth).parent).absolute()
        wanted = re.sub("^(labels|masks)", "images", labels.name.lower())
        siblings = [path for path in subfolders(labels.parent) if path.name.lower() == wanted and path != labels]
        if not siblings:
            return {}
        images = siblings[0]
    if not is_collection(images):
        return dict.fromkeys(cases, (images,)) if len(cases) == 1 else {}
    found = index_by_stem(list_entries(images), [])
    return {name: (found[key],) for name in cases for key in (f"{name}_0000", name) if key in found}


def _find_slice_images(pairs: Mapping[str, tuple[Path, Path]], truth: Path) -> dict[Path, Path]:
    """Return the image of each predicted or true mask that is a folder of 2D slices, if the data set has it."""
    stacks = {path: name for name, pair in pairs.items() for path in pair if is_picture_stack(path)}
    images = _find_images(truth, set(stacks.values()), None) if stacks else {}
    lone = {path: pairs[name] for path, name in stacks.items() if name not in images}
    unknown = [path for path in lone if any(not mask.is_dir() and read_label(mask).placed for mask in lone[path])]
    if unknown:
        log.warning(
            "%s: no image lies beside these slice masks, so they are taken to run in the order of the volume's slices. "
            "If they are for a DICOM series, which may run in another order, give its data folder as the truth.",
            format_list(unknown),
        )
    return {path: images[name][0] for path, name in stacks.items() if name in images}


def _find_true_masks(truth: Path, predicted: Collection[str], objects: bool) -> tuple[dict[str, Path], Description]:
    """Return the true masks by case, and their description from any `dataset.json` in or beside their folder."""
    folders = is_collection(truth) and not has_label_paths(truth / "cases.csv") and find_image_and_label_folders(truth)
    if folders:
        truth = folders[1]
    elif is_table(truth) or (is_collection(truth) and _is_dataset(truth)):
        dataset = find_dataset(truth, object_masks=objects)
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
    """Return the description with the predictions' classes matched by name to any named ground-truth classes."""
    errors = Faults()
    description = number_named_classes(description, true, errors)
    errors.refuse()
    recorded = LabelRecord.read(container(next(iter(predicted))).parent).labels
    if description.paint is None and not {*map(name_key, description.classes)}.isdisjoint(map(name_key, recorded)):
        description = replace(description, predicted={name: (value,) for name, value in recorded.items()})
    description = number_named_classes(description, predicted, errors)
    errors.refuse()
    if description.named:
        named = (f"{name} is {value}" for name, value in description.named.items())
        log.info("Classes by name: %s.", format_list(named, 8))
    return description


def _is_dataset(folder: Path) -> bool:
    return not image_files(folder) and bool(
        has_image_column(folder / "cases.csv") or read_description(folder).files or find_case_folders(folder)
    )
