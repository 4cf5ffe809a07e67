"""Read predicted and true masks in pairs, onto one grid."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.description import Description, name_key
from segwright.data.images.grids import is_slicer_segmentation, match_grid
from segwright.data.label_record import FILE_NAME, LabelRecord
from segwright.data.labels.cropping import uncrop_pair
from segwright.data.labels.files import (
    OverlapFound,
    enable_overlap,
    read_label_file,
    read_label_header,
    require_no_movie,
)
from segwright.data.labels.slice_masks import order_by_dicom_slices
from segwright.data.labels.values import OPAQUE, read_matte, renumber_values, require_sharp, unique_values
from segwright.data.task_guess import guess_from_masks
from segwright.errors import InputError, format_list
from segwright.evaluation.evaluator import Request
from segwright.evaluation.pairing import find_slice_images, pair_masks
from segwright.volumes.volume import Volume

_THRESHOLD = "--threshold VALUE"
_SHOWN_RULES = {"ignore", "threshold", "soft_labels", "spacing", "trust_grid", "background"}
_NO_CLASS_VALUE = 2  # under a lower threshold, a truth of 0 and 1 may just lack the classes above it
_VoxelSize = Callable[[Path], tuple[float, ...]]
_OF_VALID_MASKS = -1
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MaskPairs:
    """The files of predicted and true masks, and how to read them."""

    paths: Mapping[str, tuple[Path, Path]]  # each case's prediction and ground truth
    missing: Sequence[str]  # the true cases that have no prediction
    without_truth: Sequence[str]
    rules: LabelRecord
    description: Description
    spacing: Sequence[float]  # in mm, for files that state none
    prediction_threshold: float | None
    truth_threshold: float | None
    dicom_series: Mapping[Path, Path]  # puts each mask that is a folder of slices in order

    @property
    def remedy(self) -> str | None:
        """How the user can have grids that differ accepted, or None if they have asked for that."""
        return None if self.rules.trust_grid else "--trust-grid"

    def read(self, name: str) -> tuple[Volume, Volume]:
        """Return a case's predicted and true mask on one grid."""
        paths = predicted_path, truth_path = self.paths[name]
        predicted, truth = self.read_values(*paths)
        remedy = self.remedy
        predicted = order_by_dicom_slices(
            predicted, predicted_path, self.dicom_series.get(predicted_path), trust_grid=remedy
        )
        truth = order_by_dicom_slices(truth, truth_path, self.dicom_series.get(truth_path), trust_grid=remedy)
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

    def read_values(self, predicted_path: Path, truth_path: Path) -> tuple[Volume, Volume]:
        """Return both masks in the ground truth's label values, each on its own grid. Refuses smoothed masks."""
        if self.description.predicted and not is_slicer_segmentation(read_label_header(predicted_path)):
            predicted = self._read_by_class_names(predicted_path)
        else:
            predicted = self.read_prediction(predicted_path)
        truth = self.read_truth(truth_path)
        true_values = unique_values(truth.array)
        known = true_values if self.description.overlap else self.description.values
        require_sharp(truth.array[0], known, truth_path, remedy=_THRESHOLD, are_classes=True)
        # Specks of many classes make a poor prediction, not a wrong file. Only one of a single class can be smoothed.
        values = unique_values(predicted.array)
        declared = known if len(true_values) == 2 and values[-1] == true_values[-1] else values
        require_sharp(predicted.array[0], declared, predicted_path, remedy=_THRESHOLD, are_classes=True)
        return predicted, truth

    def read_prediction(self, path: Path) -> Volume:
        """Return a predicted mask, after any threshold."""
        return read_label_file(path, self.description, threshold=self.prediction_threshold, remedy=_THRESHOLD)

    def read_truth(self, path: Path) -> Volume:
        """Return a true mask, after any threshold. A soft label is cut at one half."""
        if self.description.soft:
            matte = read_matte(path)
            return matte.holding((matte.array > OPAQUE / 2).view(np.uint8))
        return read_label_file(path, self.description, threshold=self.truth_threshold, remedy=_THRESHOLD)

    def _read_by_class_names(self, path: Path) -> Volume:
        """A class that the ground truth does not name was not drawn there, and is left out."""
        truth = self.description
        mask = read_label_file(path, replace(truth, classes=truth.predicted), threshold=None)
        true_values = {name_key(name): values[0] for name, values in truth.classes.items()}
        table = {values[0]: true_values.get(name_key(name), 0) for name, values in truth.predicted.items()}
        if truth.overlap:
            bits = [1 << sorted(truth.values).index(table[value]) if table[value] else 0 for value in sorted(table)]
            table = {v: sum({bit for n, bit in enumerate(bits) if v >> n & 1}) for v in unique_values(mask.array)}
        return mask.holding(renumber_values(mask.array, table | {0: 0}, path))


def open_pairs(request: Request) -> tuple[MaskPairs, str | None]:
    """Return the paired files, and the task that is given, that their model recorded, or that the masks show."""
    given = request.given
    paths, description, missing, without_truth = pair_masks(
        request.predictions, request.truth, given.task or request.known.task
    )
    predictions, truths = zip(*paths.values(), strict=True)
    rules = _merge_rules(given, request.known, description)
    voxel_size = cache(_voxel_size)
    spacing = rules.spacing or _infer_spacing(predictions, truths, voxel_size)
    if given.spacing or not spacing:
        _require_one_unit(paths.values(), given.spacing, voxel_size)
    stated = rules.model_dump(exclude_defaults=True, include=_SHOWN_RULES - given.model_fields_set)
    if stated:
        log.info("As the model was trained: %s.", format_list((f"{key} {value}" for key, value in stated.items()), 8))
    description = _apply_rules(rules, description, request.predictions)
    if not rules.overlap and not rules.soft_labels:
        for path in truths:
            require_no_movie(None, path, description)
    task = rules.task
    if rules.threshold is None and not rules.soft_labels:
        try:
            labels = [(path, None) for path in truths]
            description, task = guess_from_masks(labels, description, task, predictions=predictions)
        except OverlapFound:
            description = enable_overlap(description)
            task = None
    masks = MaskPairs(
        paths=paths,
        missing=missing,
        without_truth=without_truth,
        rules=rules,
        description=description,
        spacing=spacing,
        prediction_threshold=_prediction_threshold(predictions, rules.threshold, request.known),
        truth_threshold=_truth_threshold(truths, rules.threshold, request.known),
        dicom_series=find_slice_images(paths, request.truth),
    )
    return masks, task


def _prediction_threshold(paths: Iterable[Path], threshold: float | None, known: LabelRecord) -> float | None:
    """A threshold must not erase masks of 0 and 1."""
    if threshold is None or threshold < 1 or not _are_binary(paths):
        return threshold
    if known.threshold is None:
        log.warning("The predictions hold only 0 and 1, so their 1 is taken as the class above the threshold.")
    return 0


def _truth_threshold(paths: Iterable[Path], threshold: float | None, known: LabelRecord) -> float | None:
    if threshold and threshold == known.threshold and threshold >= _NO_CLASS_VALUE and _are_binary(paths):
        log.info("The true masks hold only 0 and 1, so they need no threshold.")
        return 0
    return threshold


def _are_binary(paths: Iterable[Path]) -> bool:
    return all(np.isin(read_label_header(path).array, (0, 1)).all() for path in paths)


def _voxel_size(path: Path) -> tuple[float, ...]:
    """Return the (z, y, x) size in mm, or nothing if the file states none."""
    outline = read_label_header(path)
    return tuple(outline.spacing[:: 1 if outline.order == "zyx" else -1]) if outline.unit == "mm" else ()


def _infer_spacing(predictions: Sequence[Path], truths: Sequence[Path], voxel_size: _VoxelSize) -> tuple[float, ...]:
    """Return the one voxel size of the predictions, where an editor has dropped it from some and no truth has any."""
    if any(map(voxel_size, truths)):
        return ()
    stated = set(filter(None, map(voxel_size, predictions)))
    silent = [path for path in predictions if not voxel_size(path)]
    if not silent or len(stated) != 1:
        return ()
    log.warning("No voxel size is stated for %s. That of the other predictions is assumed.", format_list(silent))
    return stated.pop()


def _require_one_unit(pairs: Collection[tuple[Path, Path]], spacing: Sequence[float], voxel_size: _VoxelSize) -> None:
    silent = [pair for pair in pairs if not any(map(voxel_size, pair))]
    if spacing and not silent:
        _, truth = next(iter(pairs))
        raise InputError(f"{truth}: has a voxel size already, as all these masks do. Leave the spacing out.")
    if not spacing and 0 < len(silent) < len(pairs):
        predicted, truth = silent[0]
        raise InputError(
            f"{predicted}: states no voxel size, but other masks do, and its truth {truth} states none either. "
            "Give one with --spacing."
        )


def _merge_rules(given: LabelRecord, known: LabelRecord, truth: Description) -> LabelRecord:
    """Return what the user has `given`, over those parts of what is `known` of the model that suit this truth."""
    unsuited: dict[str, Any] = {}
    if truth.ignore not in (None, _OF_VALID_MASKS) or known.ignore in truth.named.values():
        unsuited["ignore"] = None
    if truth.classes:
        unsuited |= {"regions": {}, "regions_class_order": ()}
    if given.threshold is not None and given.threshold != known.threshold:
        unsuited |= {"task": None, "soft_labels": False, "regions": {}, "regions_class_order": (), "overlap": None}
    return known.model_copy(update=unsuited | given.model_dump(exclude_unset=True))


def _apply_rules(rules: LabelRecord, truth: Description, predictions: Path) -> Description:
    """Return the truth's description with those rules applied, in the order in which training applies its settings."""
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
