"""Predicted and true masks, read in pairs onto one grid, and scored."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from segwright.data.cropped_labels import uncropped_pair
from segwright.data.description import Description, name_key
from segwright.data.grids import is_cropped_to_content, match_grid
from segwright.data.label_files import label_outline, read_label_file
from segwright.data.label_record import LabelRecord
from segwright.data.labels import BACKGROUND, Structure, structures_of
from segwright.data.masks import renumbered, unique_values
from segwright.data.mattes import OPAQUE, read_matte
from segwright.data.movies import require_no_movie
from segwright.data.objects import as_objects
from segwright.data.overlap import OverlapFound, with_overlap
from segwright.data.slice_masks import on_dicom_slices
from segwright.data.smoothing import require_classes, require_sharp
from segwright.data.task_guess import guess_from_masks
from segwright.errors import InputError, format_list
from segwright.evaluation.label_rules import described_by, label_rules
from segwright.evaluation.missing import masks_as_failures, missing_facts
from segwright.evaluation.origin import trained_on, training_facts
from segwright.evaluation.pairing import find_slice_images, pair_masks
from segwright.metrics.scores import Scores, absent, score_case, score_instances, summarise
from segwright.reports.palette import Legend
from segwright.volumes.saving import was_edited
from segwright.volumes.volume import Volume

_THRESHOLD = "--threshold VALUE"
_SHOWN_RULES = {"ignore", "threshold", "soft_labels", "spacing", "trust_grid", "background"}
_NO_CLASS_VALUE = 2  # under a lower threshold, a truth of 0 and 1 may just lack the classes above it
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    scores: Scores
    structures: Sequence[Structure]
    pairs: dict[str, tuple[Path, Path]]
    reader: "PairReader"

    @property
    def legend(self) -> Legend:
        if "objects" in self.scores:
            return Legend.of_objects(self.structures)
        return Legend.of([s for s in self.structures if any(s.values)], ignore=self.reader.description.ignore)


def score_masks(
    predictions: Path,
    truth: Path,
    *,
    given: LabelRecord,
    known: LabelRecord,
    tolerance: float | None,
    fold: Collection[str] | None,
) -> Scored:
    """Score the masks as the user has `given`, and for the rest as their model is `known` to have been scored."""
    pairs, description, missing, without_truth = pair_masks(predictions, truth, given.task or known.task)
    rules = label_rules(given, known, description)
    spacing = rules.spacing or _spacing_of_the_others(list(pairs.values()))
    if given.spacing or not spacing:
        _require_one_unit(list(pairs.values()), given.spacing)
    if stated := rules.model_dump(exclude_defaults=True, include=_SHOWN_RULES - given.model_fields_set):
        log.info("As the model was trained: %s.", format_list((f"{key} {value}" for key, value in stated.items()), 8))
    reader = PairReader(
        described_by(rules, description, predictions),
        spacing,
        _thresholds(list(pairs.values()), rules, known),
        rules.trust_grid,
        images=find_slice_images(pairs, truth),
    )
    if not rules.overlap and not rules.soft_labels:
        for _, path in pairs.values():
            require_no_movie(None, path, reader.description)
    scored = _scored_for_task(pairs, reader, rules, tolerance)
    facts = missing_facts(missing, fold, partial(masks_as_failures, scored.scores))
    facts |= training_facts([name for name, (predicted, _) in pairs.items() if trained_on(predicted)])
    if edited := [name for name, (predicted, _) in pairs.items() if was_edited(predicted)]:
        facts["edited"] = edited
    if without_truth:
        facts["without_truth"] = without_truth
    if used := rules.model_dump(mode="json", exclude_defaults=True, exclude={"labels"}):
        facts["settings"] = used
    return replace(scored, scores=scored.scores | facts)


def _scored_for_task(
    pairs: dict[str, tuple[Path, Path]], reader: "PairReader", rules: LabelRecord, tolerance: float | None
) -> Scored:
    description = reader.description
    task = rules.task
    try:
        if rules.threshold is None and not rules.soft_labels:
            truths = [(path, None) for _, path in pairs.values()]
            predictions = [path for path, _ in pairs.values()]
            description, task = guess_from_masks(truths, description, task, predictions=predictions)
            reader = replace(reader, description=description)
        if task == "instances":
            return _scored_objects(
                pairs, replace(reader, description=replace(description, overlap=False), objects=True), tolerance
            )
        return _scored(pairs, reader, tolerance, rules.background)
    except OverlapFound:
        return _scored(pairs, replace(reader, description=with_overlap(description)), tolerance, rules.background)


def _scored(
    pairs: dict[str, tuple[Path, Path]], reader: "PairReader", tolerance: float | None, background: bool
) -> Scored:
    description = reader.description
    cases: dict[str, Scores] = {}
    found: tuple[set[int], set[int]] = (set(), set())
    for name, paths in pairs.items():
        masks = reader.read(*paths)
        values = [set(unique_values(mask.array)) for mask in masks]
        structures = _structures(values[0] | values[1], description, background)
        cases[name] = score_case(
            *masks, structures, ignore=description.ignore, tolerance=tolerance, drawn=description.drawn.get(name)
        )
        found = (found[0] | values[0], found[1] | values[1])

    ours, theirs = (sorted(values - {0, description.ignore}) for values in found)
    if ours and theirs and not set(ours) & set(theirs):
        log.warning(
            "The predictions hold %s and the truth %s, so nothing matches. If both are one class, give --threshold 0.",
            *(format_list(ours), format_list(theirs)),
        )
    structures = _structures(found[0] | found[1], description, background)
    for case in cases.values():
        case["classes"] = {s.name: case["classes"].get(s.name) or absent() for s in structures}
    return Scored(summarise(cases), structures, pairs, reader)


def _scored_objects(pairs: dict[str, tuple[Path, Path]], reader: "PairReader", tolerance: float | None) -> Scored:
    (structure,) = structures = structures_of({1}, reader.description.of_objects())
    cases = {
        name: score_instances(*reader.read(*paths), structure.name, tolerance=tolerance)
        for name, paths in pairs.items()
    }
    return Scored(summarise(cases), structures, pairs, reader)


def _structures(found: set[int], description: Description, background: bool) -> tuple[Structure, ...]:
    return (BACKGROUND,) * background + structures_of(found, description)


def _thresholds(
    pairs: Sequence[tuple[Path, Path]], rules: LabelRecord, known: LabelRecord
) -> tuple[float | None, float | None]:
    """Return the threshold of the predictions, and that of the truth. It must not erase masks of 0 and 1."""
    threshold = rules.threshold
    if threshold is None:
        return None, None
    predictions, truths = zip(*pairs, strict=True)
    of_truth = threshold
    if threshold == known.threshold and threshold >= _NO_CLASS_VALUE and _are_binary(truths):
        log.info("The true masks hold only 0 and 1, so they need no threshold.")
        of_truth = 0
    if known.threshold is not None and rules.task == "instances":
        return None, of_truth
    if threshold < 1 or not _are_binary(predictions):
        return threshold, of_truth
    if known.threshold is None:
        log.warning("The predictions hold only 0 and 1, so their 1 is taken as the class above the threshold.")
    return 0, of_truth


def _are_binary(paths: Sequence[Path]) -> bool:
    return all(np.isin(label_outline(path).array, (0, 1)).all() for path in paths)


def _spacing_of_the_others(pairs: Sequence[tuple[Path, Path]]) -> tuple[float, ...]:
    """Return the one voxel size of the predictions, where an editor has dropped it from some and no truth has any."""
    stated = []
    silent = []
    for predicted, truth in pairs:
        if label_outline(truth).unit == "mm":
            return ()
        outline = label_outline(predicted)
        if outline.unit == "mm":
            stated.append(tuple(outline.spacing[:: 1 if outline.order == "zyx" else -1]))
        else:
            silent.append(predicted)
    if not silent or len(set(stated)) != 1:
        return ()
    log.warning("No voxel size is stated for %s. That of the other predictions is assumed.", format_list(silent))
    return stated[0]


def _require_one_unit(pairs: Sequence[tuple[Path, Path]], spacing: Sequence[float]) -> None:
    silent = [pair for pair in pairs if all(label_outline(path).unit != "mm" for path in pair)]
    if spacing and not silent:
        raise InputError(f"{pairs[0][1]}: has a voxel size already, as all these masks do. Leave the spacing out.")
    if not spacing and 0 < len(silent) < len(pairs):
        predicted, truth = silent[0]
        raise InputError(
            f"{predicted}: states no voxel size, but other masks do, and its truth {truth} states none either. "
            "Give one with --spacing."
        )


@dataclass(frozen=True)
class PairReader:
    description: Description
    spacing: Sequence[float]
    thresholds: tuple[float | None, float | None]
    trust_grid: bool
    objects: bool = False
    images: Mapping[Path, Path] = field(default_factory=dict)
    """Of the masks that are folders of slices, which a DICOM series puts in order."""

    def read(self, predicted_path: Path, truth_path: Path) -> tuple[Volume, Volume]:
        """Both masks on one grid."""
        predicted = self._prediction(predicted_path)
        truth = self._truth(truth_path)
        if self.objects:
            require_sharp(truth.array[0], self.description.values, truth_path)
            predicted = predicted.holding(as_objects(predicted.array[0], None)[None])
            truth = truth.holding(as_objects(truth.array[0], self.description.ignore)[None])
        else:
            self._require_classes(predicted, truth, predicted_path, truth_path)

        remedy = None if self.trust_grid else "--trust-grid"
        predicted = on_dicom_slices(predicted, predicted_path, self.images.get(predicted_path), trust_grid=remedy)
        truth = on_dicom_slices(truth, truth_path, self.images.get(truth_path), trust_grid=remedy)
        if remedy or predicted.shape != truth.shape:
            predicted, truth = uncropped_pair(predicted, truth, (predicted_path, truth_path))
        if truth.unit != "mm" and predicted.unit == "mm":
            truth = match_grid(truth, predicted, (truth_path, predicted_path), trust_grid=remedy)
        if self.spacing and truth.unit != "mm":
            dims = len(truth.shape)
            if len(self.spacing) not in (1, dims):
                raise InputError(f"{truth_path}: is {dims}D, but the spacing has {len(self.spacing)} numbers.")
            truth = Volume.from_spacing(truth.in_order("zyx").array, list(self.spacing) * (dims // len(self.spacing)))
        return match_grid(predicted, truth, (predicted_path, truth_path), trust_grid=remedy), truth

    def _truth(self, path: Path) -> Volume:
        if self.description.soft:
            matte = read_matte(path)
            return matte.holding((matte.array > OPAQUE / 2).view(np.uint8))
        return read_label_file(path, self.description, threshold=self.thresholds[1], remedy=_THRESHOLD)

    def _require_classes(self, predicted: Volume, truth: Volume, predicted_path: Path, truth_path: Path) -> None:
        known = unique_values(truth.array) if self.description.overlap else self.description.values
        require_classes(truth.array[0], known, truth_path, remedy=_THRESHOLD)
        # Specks of many classes make a poor prediction, not a wrong file. Only one of a single class can be smoothed.
        ours, theirs = unique_values(predicted.array), unique_values(truth.array)
        declared = known if len(theirs) == 2 and ours[-1] == theirs[-1] else ours
        require_classes(predicted.array[0], declared, predicted_path, remedy=_THRESHOLD)

    def _prediction(self, path: Path) -> Volume:
        """In the truth's values. A class that the truth does not name was not drawn there, and is left out."""
        truth = self.description
        if self.objects or not truth.predicted or is_cropped_to_content(label_outline(path)):
            return read_label_file(path, truth, threshold=self.thresholds[0], remedy=_THRESHOLD)
        own = replace(truth, classes=truth.predicted)
        mask = read_label_file(path, own, threshold=None)
        theirs = {name_key(name): values[0] for name, values in truth.classes.items()}
        table = {values[0]: theirs.get(name_key(name), 0) for name, values in own.classes.items()}
        if truth.overlap:
            bits = [1 << sorted(truth.values).index(table[value]) if table[value] else 0 for value in sorted(table)]
            table = {v: sum({bit for n, bit in enumerate(bits) if v >> n & 1}) for v in unique_values(mask.array)}
        return mask.holding(renumbered(mask.array, table | {0: 0}, path))
