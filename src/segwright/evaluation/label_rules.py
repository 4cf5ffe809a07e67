"""Decide how `evaluate` reads the ground truth: as the user says, else as it describes itself, else as the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from segwright.data.description import Description
from segwright.data.label_record import FILE_NAME, LabelRecord
from segwright.data.overlap import with_overlap

_OF_VALID_MASKS = -1


def merge_rules(given: LabelRecord, known: LabelRecord, truth: Description) -> LabelRecord:
    """Return what the user has `given`, over those parts of what is `known` of the model that suit this truth."""
    unsuited: dict[str, Any] = {}
    if truth.ignore not in (None, _OF_VALID_MASKS) or known.ignore in truth.named.values():
        unsuited["ignore"] = None
    if truth.classes:
        unsuited |= {"regions": {}, "regions_class_order": ()}
    if given.threshold is not None and given.threshold != known.threshold:
        unsuited |= {"task": None, "soft_labels": False, "regions": {}, "regions_class_order": (), "overlap": None}
    return known.model_copy(update=unsuited | given.model_dump(exclude_unset=True))


def apply_rules(rules: LabelRecord, truth: Description, predictions: Path) -> Description:
    """Return the truth's description with those rules applied, in the order in which training applies its settings."""
    if rules.regions:
        truth = replace(truth, path=predictions / FILE_NAME, classes=rules.regions, paint=rules.regions_class_order)
    if rules.ignore is not None:
        classes = {name: values for name, values in truth.classes.items() if values != (rules.ignore,)}
        truth = replace(truth, ignore=rules.ignore, classes=classes)
    if rules.overlap is not None:
        truth = with_overlap(truth) if rules.overlap else replace(truth, overlap=False)
    if not rules.partial_labels:
        truth = replace(truth, drawn={})
    if rules.threshold is not None or rules.soft_labels:
        truth = replace(truth.with_one_class(), soft=rules.soft_labels)
    return truth
