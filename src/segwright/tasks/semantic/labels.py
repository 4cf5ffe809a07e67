"""Masks with a class for each voxel, and the mistakes that are common in them."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from segwright.data.case import Dataset
from segwright.data.labels.scheme import LabelScheme
from segwright.data.labels.values import value_name
from segwright.data.task_labels import LabelFacts, TaskLabels, class_fractions
from segwright.errors import format_list
from segwright.logs import log
from segwright.reports.tables import format_table
from segwright.tasks.semantic.strays import find_divided_values
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_MAX_USUAL_CLASSES = 15
_MIN_MISSING_FRACTION = 0.3
_DOMINANT_FRACTION = 0.6
_OUTLIER_DISTANCE = 0.25


class ClassMasks(TaskLabels):
    """The label is a `Volume` of the user's label values. A training example's `label` contains class indices."""

    def measure(self, label: Volume) -> set[int]:
        return find_divided_values(label.array[0])

    def warn_of_mistakes(self, dataset: Dataset, scheme: LabelScheme, cases: Sequence[LabelFacts]) -> None:
        description = dataset.description
        labelled = [facts for facts in cases if set(facts.values) != {0}]
        if description.values or description.overlap or not _warn_of_false_classes(labelled):
            _warn_of_missing_classes(scheme, labelled)
        _warn_of_missing_background(scheme, class_fractions(scheme, cases))
        if len(scheme.values) == 2:
            _warn_of_inverted_labels(cases, background=scheme.values[0])

    def format_summary(self, summary: dict[str, Any]) -> str:
        rows = [
            [name, " + ".join(row["values"]), f"{row['cases']} of {summary['cases']}", f"{100 * row['share']:.3g}%"]
            for name, row in summary["classes"].items()
        ]
        return format_table([["Class", "Value", "Cases", "Share"], *rows], text_columns=2)


def _warn_of_false_classes(cases: Sequence[LabelFacts]) -> bool:
    value_sets = [set(facts.values) - {0} for facts in cases]
    counts = list(map(len, value_sets))
    occurrences = Counter(value for values in value_sets for value in values)
    remedy = "If they are one class, give --set threshold=0."
    if set(occurrences) == {1, 255} and max(counts) == 1:
        log.warning("Some labels hold 1 and others 255, so they train as two classes. %s", remedy)
        return True
    if len(occurrences) <= max(_MAX_USUAL_CLASSES, 2 * np.median(counts)):
        return False
    # Unlike object ids, the values in partial views of an atlas neither start at 1 nor occur in only one case.
    count_from_one = np.mean([max(values) < 1.25 * len(values) for values in value_sets]) > _DOMINANT_FRACTION
    if not count_from_one and np.median(list(occurrences.values())) != 1:
        return False
    message = "The labels hold %d values, most in few cases, like numbered objects. If so, give --task instances. %s"
    log.warning(message, len(occurrences), remedy)
    return True


def _warn_of_missing_classes(scheme: LabelScheme, cases: Sequence[LabelFacts]) -> None:
    missing = []
    for structure in scheme.structures:
        annotated = [facts for facts in cases if structure.is_among(facts.case.drawn)]
        absences = sum(set(structure.values).isdisjoint(facts.values) for facts in annotated)
        if 1 < absences < len(annotated) and absences >= _MIN_MISSING_FRACTION * len(annotated):
            missing.append(f"{structure.name} from {absences}")
    if missing:
        log.warning(
            "Some classes are missing from many of the %d labelled cases: %s. They train as absent there. If they are "
            "in the images but were not drawn, list the classes drawn in each case in annotated.json, beside the "
            'folders: {"CASE": ["liver", "spleen"]}.',
            len(cases),
            format_list(missing, 8),
        )


def _warn_of_missing_background(scheme: LabelScheme, fractions: Array) -> None:
    values = scheme.values
    if values[0] != 0 and scheme.ignore == 0:
        log.info("0 is ignored, so every drawn value is scored as a class, %s too.", value_name(values[0]))
    elif values[0] != 0:
        log.warning(
            "No label holds 0, the background's value, so %s is scored as a class, and raises the mean. If there is "
            "one class on a lower background, give --set threshold=VALUE; otherwise save the background as 0.",
            value_name(values[int(fractions.argmax())]),
        )
    elif len(values) == 2 and fractions[1] > _DOMINANT_FRACTION:
        message = "The value %d fills %.0f%% of the labels. If it is the background, note that only 0 is taken as such."
        log.info(message, values[1], 100 * fractions[1])


def _warn_of_inverted_labels(cases: Sequence[LabelFacts], background: int) -> None:
    cases = [facts for facts in cases if background in facts.values and len(facts.values) > 1]
    if len(cases) < 3:
        return
    totals = np.array([sum(value.voxels for value in facts.values.values()) for facts in cases])
    foreground = 1 - np.array([facts.values[background].voxels for facts in cases]) / totals
    # A large lesion may also fill most of its image, but like the other labels it leaves the border as background.
    borders = np.array([facts.rim_share for facts in cases])
    inverted = _are_complements(foreground) & _are_complements(borders)
    between = ~inverted & (np.abs(borders - np.median(borders)) > _OUTLIER_DISTANCE)  # tiles vary freely
    if inverted.sum() > between.sum():
        labels = format_list(facts.case.label for facts in compress(cases, inverted))
        message = "%s: the label may be inverted. It marks %.0f%% of its image, where the median marks %.0f%%."
        log.warning(message, labels, 100 * foreground[inverted][0], 100 * np.median(foreground))


def _are_complements(fractions: Array) -> Array:
    """Return which fractions are far from the median while their complement, 1 - fraction, is near it."""
    distances = np.abs(fractions - np.median(fractions))
    return (distances > _OUTLIER_DISTANCE) & (np.abs(1 - fractions - np.median(fractions)) < distances / 2)
