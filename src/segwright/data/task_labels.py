"""The `labels` part of a task: how its labels are found, read, checked, measured and cached."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.labels.scheme import LabelScheme, build_scheme
from segwright.data.labels.smoothing import require_few_values
from segwright.data.labels.values import unique_values
from segwright.data.layouts.annotation_files import Images, find_images
from segwright.data.splits.folds import Split
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.plugins import load_plugin
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

Resample = Callable[[Volume, Literal["classes", "nearest", "linear"]], Array]
"""Resamples a mask from the image's grid to the network's, in the given mode. The result has no channel axis."""
MapCorners = Callable[[Array], Array]
"""Maps corners, shaped (objects, 2, axes), from the image's grid to the network's."""


@dataclass(frozen=True)
class ValueFacts:
    """The measurements of one label value in one case."""

    voxels: int
    chords: Array  # its thickness: the mean run length along each axis, in voxels
    centre: Array  # its centroid along each axis, from 0 to 1


@dataclass(frozen=True)
class LabelFacts:
    """The measurements of one case's label."""

    case: Case
    values: dict[int, ValueFacts]
    rim_share: float  # the fraction of the image's in-plane border that is foreground
    details: Any  # what the task's `measure` returned


class TaskLabels:
    """Finds, reads, checks, measures and encodes the labels of one task. The defaults suit semantic masks.

    A label may be of any type. `read` returns it, and evaluation receives it as the ground truth. For one value per
    case, derive from `ImageLabels`. The methods are listed in the order in which a run calls them.
    """

    is_dense = True
    """Whether the labels are dense masks. Only dense labels are compared with the image's edges, and can be merged."""
    numbers_objects = False
    """Whether the values in a mask are the ids of objects, and not classes."""
    can_be_chunked = True
    """Whether the label can be cropped with the image, so that a large image can be read in chunks."""

    def find(self, data: Path, target: str | None, faults: Faults) -> Dataset | None:
        """Return the cases in a data folder, or None to search the standard layouts for masks.

        `target` is the value of the setting `target`. Errors in single cases are added to `faults`.
        """
        return None

    def describe(self, dataset: Dataset) -> Description:
        """Return the classes and the ignore label of the masks that `to_classes` returns."""
        return dataset.description

    def read(self, case: Case, mask: Any, description: Description) -> Any:
        """Return a case's label, from its `mask`, a `Volume` on the image's grid, or else from `case.annotation`."""
        return mask

    def to_mask(self, label: Any, image: Volume, description: Description) -> Volume:
        """Return the label rasterised on the image's grid. Non-zero voxels are the foreground for patch sampling."""
        return label

    def to_classes(self, mask: Volume) -> Volume:
        """Return the `to_mask` result with one value per class. The planner measures its classes."""
        return mask

    def measure(self, label: Any) -> Any:
        """Return any further measurements of one label. The fingerprint keeps them as each case's `details`."""
        return None

    def make_scheme(self, dataset: Dataset, cases: Sequence[LabelFacts]) -> LabelScheme:
        """Return the classes that the network learns. Refuse labels from which nothing can be learnt."""
        description = dataset.description
        found = collect_values(cases) - {description.ignore}
        require_few_values(dataset.root, found)
        if len(found) < 2:
            raise InputError(
                f"{cases[0].case.label.parent}: every label is empty (all {format_list(found) or 'ignored'}), "
                "so there is nothing to learn. Check how the masks were exported, and the threshold if you set one."
            )
        empty = [facts.case.name for facts in cases if set(facts.values) == {0}]
        if empty and not description.scribbles:
            log.info("%d case(s) have an empty label, and count as negatives: %s.", len(empty), format_list(empty))
        unnamed = sorted(found - description.values - {0})
        if unnamed and description.values and description.paint is None and not description.overlap:
            message = "%s does not name the label value(s) %s. Each is a class."
            log.warning(message, description.path, format_list(unnamed))
        unused = [name for name, values in description.classes.items() if found.isdisjoint(values)]
        if unused and not description.overlap:
            log.warning("No label holds the class(es) %s, so they will not be predicted.", format_list(unused))
        return build_scheme(found, description)

    def check_split(self, split: Split, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> None:
        """Refuse a split with nothing to learn in its training cases, and warn of classes found only in validation."""
        trained = collect_values(cases, split.train)
        if len(trained - {scheme.ignore}) < 2:
            first = split.train[0]
            cause = f"every label that would train is {'of one class' if first.stratum else 'empty'} ({split.how})"
            raise InputError(f"{first.label.parent}: {cause}. Choose another fold, or --fold all.")
        found = collect_values(cases)
        unseen = [s.name for s in scheme.structures if found & set(s.values) and not trained & set(s.values)]
        if unseen:
            log.warning("Only the validation cases hold %s, so only --fold all can learn it.", format_list(unseen))

    def warn_of_mistakes(self, dataset: Dataset, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> None:
        """Log a warning for each sign that the labels are not what the user meant."""

    def encode_mask(self, mask: Volume, scheme: LabelScheme, resample: Resample) -> tuple[Array, Array]:
        """Return a training example's `label`, and the map of class indices that guides patch sampling."""
        indices = mask.holding(scheme.to_classes(mask.array))
        classes = resample(indices, "classes")
        if scheme.ignore is not None and np.mean(indices.array == scheme.ignored_index) > 0.5:
            classes = _restore_strokes(classes, indices, scheme.ignored_index, resample)
        return classes, classes

    def encode_annotations(self, label: Any, scheme: LabelScheme, to_network: MapCorners) -> Array | None:
        """Return a training example's `annotations`: a table of numbers, for targets that a mask cannot represent."""
        return None

    def summarise(self, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> dict[str, Any]:
        """Return plain data to add to the summary of `check`."""
        return {}

    def format_summary(self, summary: dict[str, Any]) -> str:
        """Return what `check` prints about the labels, given its whole summary."""
        return ""

    def find_images(self, path: Path) -> Images:
        """Return the images in a data folder, or beside a label file, for the figures of an evaluation."""
        return find_images(path, Faults())


def _restore_strokes(resampled: Array, indices: Volume, ignored: int, resample: Resample) -> Array:
    """Return sparse labels on a coarser grid with the thin strokes that the undrawn voxels have outvoted."""
    coarsening = max(np.divide(sorted(indices.shape), sorted(resampled.shape)))
    best = np.where(resampled == ignored, 0.5 / coarsening, np.inf)
    for index in set(unique_values(indices.array)) - {ignored} if coarsening > 1 else ():
        coverage = resample(indices.holding(indices.array == index), "linear")
        resampled = np.where(coverage > best, index, resampled)
        best = np.maximum(best, coverage)
    return resampled


def find_labels(task: str) -> TaskLabels:
    """Return the `labels` part of the task of that name."""
    return load_plugin("tasks", task).labels


def collect_values(cases: Sequence[LabelFacts], among: Collection[Case] | None = None) -> set[int]:
    """Return the label values that occur in the measured cases, or only in the cases in `among`."""
    chosen = {facts.case for facts in cases} if among is None else set(among)
    return {value for facts in cases if facts.case in chosen for value in facts.values}


def class_fractions(scheme: LabelScheme, cases: Sequence[LabelFacts]) -> Array:
    """Return the fraction of non-ignored voxels that has each of the scheme's values."""
    counts = np.array([sum(facts.values[v].voxels for facts in cases if v in facts.values) for v in scheme.values])
    return counts / counts.sum()
