"""Read each predicted and true mask the way that the model read its labels, and bring them onto one grid."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.description import Description, name_key
from segwright.data.images.grids import is_slicer_segmentation, match_grid
from segwright.data.images.loading import read_image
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
from segwright.data.labels.missing import infer_drawn_classes
from segwright.data.labels.named_masks import needs_grid, read_class_names
from segwright.data.labels.slice_masks import order_by_dicom_slices
from segwright.data.labels.smoothing import require_sharp
from segwright.data.labels.values import renumber_values, unique_values
from segwright.data.task_guess import guess_from_masks
from segwright.data.task_labels import find_labels
from segwright.errors import InputError, format_list
from segwright.evaluation.evaluator import Pair, Request
from segwright.evaluation.mask_files import find_images, find_patients, find_slice_images, pair_masks
from segwright.logs import log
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
        self._files = files = pair_masks(request)
        self.paths = files.pairs
        self.missing = files.missing
        self.without_truth = files.without_truth
        description = files.description
        predictions, truths = zip(*self.paths.values(), strict=True)
        self.rules = rules = _merge_rules(given, known, description)
        self.remedy = None if rules.trust_grid else "--trust-grid"  # suggested when grids differ
        grids = [(description.grids.get(a, a), description.grids.get(b, b)) for a, b in self.paths.values()]
        self.spacing = _find_spacing(grids, rules.spacing, is_given=bool(given.spacing))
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
        elif self.task and find_labels(self.task).numbers_objects:
            self.description = replace(self.description, outlined_objects=True)
        if rules.partial_labels and not (self.task and find_labels(self.task).numbers_objects):
            self.description = self._decide_on_missing_structures()
        threshold = rules.threshold or 0  # it must not erase masks of 0 and 1
        self.prediction_threshold = self.truth_threshold = rules.threshold
        if threshold >= 1 and _are_binary(predictions):
            if known.threshold is None:
                log.warning("The predictions hold only 0 and 1, so their 1 is taken as the class above the threshold.")
            self.prediction_threshold = 0
        if threshold == known.threshold and threshold >= _MIN_GREY_THRESHOLD and _are_binary(truths):
            log.info("The true masks hold only 0 and 1, so they need no threshold.")
            self.truth_threshold = 0
        self._dicom_series = find_slice_images(self.paths, request.truth)  # these order folders of slices

    def _decide_on_missing_structures(self) -> Description:
        if self.rules.threshold is not None or self.rules.soft_labels:
            return self.description
        return infer_drawn_classes(self.description, {name: truth for name, (_, truth) in self.paths.items()})

    def find_patients(self) -> dict[str, str]:
        """Return each scored case's patient, as a run or else the truth's data set gives them, if any has several."""
        patients = self.request.patients or find_patients(self.request.truth, self._files)
        patients = {name: patients.get(name, name) for name in self.paths}
        return patients if len(set(patients.values())) < len(patients) else {}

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
        names_classes = read_class_names(predicted_path) or needs_grid(predicted_path)
        if self.description.predicted and not (
            names_classes or is_slicer_segmentation(read_label_header(predicted_path))
        ):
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
        return find_images(self.request.truth, self.paths, self.request.images)

    def _read_by_class_names(self, path: Path) -> Volume:
        """Return a prediction in the ground truth's label values, dropping classes that the ground truth lacks."""
        truth = self.description
        mask = read_label_file(path, replace(truth, classes=truth.predicted, renumbered=None), threshold=None)
        true_values = {name_key(name): values[0] for name, values in truth.classes.items()}
        table = {values[0]: true_values.get(name_key(name), 0) for name, values in truth.predicted.items()}
        if truth.overlap:
            bits = [1 << sorted(truth.values).index(table[value]) if table[value] else 0 for value in sorted(table)]
            table = {v: sum({bit for n, bit in enumerate(bits) if v >> n & 1}) for v in unique_values(mask.array)}
        return mask.holding(renumber_values(mask.array, table | {0: 0}, path))


def _are_binary(paths: Iterable[Path]) -> bool:
    return all(needs_grid(path) or np.isin(read_label_header(path).array, (0, 1)).all() for path in paths)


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
        truth = truth.ignoring(rules.ignore)
    if rules.overlap is not None:
        truth = enable_overlap(truth) if rules.overlap else replace(truth, overlap=False)
    if not rules.partial_labels:
        truth = replace(truth, drawn={})
    if rules.threshold is not None or rules.soft_labels:
        truth = replace(truth.merge_classes(), soft=rules.soft_labels)
    return truth
