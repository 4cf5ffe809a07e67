"""Decide whether the values in masks number objects or name classes.

Classes keep their values and their places from case to case. Objects are whole, alike, and numbered afresh in each.
Where one label is all there is, only its own look and its voxel size can tell.
"""

import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np

from segwright.data.description import MAX_CLASSES, Description
from segwright.data.label_sample import SampledLabel
from segwright.data.objects import FILLED
from segwright.data.regions import MOST_IN_A_ROW, Regions, are_counted, keep_their_places
from segwright.errors import InputError

_FEWEST_VALUES = 4
_SEVERAL = 8
_MANY = 20
_WHOLE = 0.8
log = logging.getLogger(__name__)

_Verdict = tuple[Literal["objects", "classes", "unclear"], str]
"""A decision, and its reason for the user."""


def may_number_objects(description: Description) -> bool:
    """Return whether the values may be ids of objects. Where several have names, they are classes."""
    return not (len(description.classes) > 1 or description.named or description.drawn or description.overlap)


def numbers_objects(sample: Sequence[SampledLabel], description: Description) -> bool:
    """Return whether the labels number objects, and log why. Labels that may be either are refused."""
    if description.object_masks or not may_number_objects(description):
        return description.object_masks
    ignore = description.ignore
    value_sets = [label.values - {0, ignore} for label in sample]
    count = max(map(len, value_sets), default=0)
    measured = [Regions.of(s.volume, ignore) for s in sample if len(s.values - {0, ignore}) >= _FEWEST_VALUES]
    labels = [regions for regions in measured if len(regions) >= _FEWEST_VALUES]
    if not labels:
        return False
    kind, reason = _judge(labels, [values for values in value_sets if values])
    if kind == "unclear":
        path = max(sample, key=lambda label: len(label.values)).path
        raise InputError(
            f"{path}: its {count} values may be classes or numbered objects: {reason}. Give --task semantic if a value "
            "means the same in every image, and otherwise --task instances."
        )
    if kind == "objects":
        log.info("The labels' values are taken for objects: %s. If they are classes, give --task semantic.", reason)
    elif count >= _SEVERAL:
        log.info("The labels' values are taken for classes: %s. If they number objects, give --task instances.", reason)
    return kind == "objects"


def _judge(labels: Sequence[Regions], value_sets: Sequence[frozenset[int]]) -> _Verdict:
    fullest = max(labels, key=len)
    whole = np.average([regions.whole for regions in labels], weights=list(map(len, labels)))
    if whole < (0.5 if fullest.filled > FILLED or len(fullest) > MOST_IN_A_ROW else _WHOLE):
        return "classes", "many lie in several pieces"
    if len(fullest) > MAX_CLASSES:
        return "objects", "there are thousands"
    if 2 * sum(regions.are_a_row for regions in labels) > len(labels):
        return "classes", "they follow each other in a row, as teeth and vertebrae do"
    if len(value_sets) == 1:
        return _judge_one_label(fullest)
    are_the_same = min(map(len, value_sets)) >= 0.95 * len(frozenset().union(*value_sets))
    if keep_their_places(labels):
        return _judge_recurring(fullest, are_the_same=are_the_same)
    if are_the_same:
        return _judge_same_values(fullest, len(value_sets))
    return _judge_changing_values(labels, value_sets)


def _judge_one_label(regions: Regions) -> _Verdict:
    count = len(regions)
    is_counted = are_counted(regions.values)
    if count >= _MANY and regions.largest_id > 2**16 and (regions.filled > FILLED or not regions.are_packed):
        return "objects", "they are many, with very large ids"
    if count >= _MANY and regions.are_packed:
        if regions.is_anatomy:
            return "classes", "they divide up one body, at the voxel size of a scan"
        if regions.filled > FILLED or regions.largest_body < 0.9:
            return "objects", "many lie side by side all over the image"
        return "unclear", "they divide up one body, as an atlas's parcels and a colony's cells both do"
    is_volume = regions.centres.shape[1] == 3
    if (regions.is_anatomy and count < _MANY) or (is_volume and count < _SEVERAL):
        return "classes", "they are few for a scan or a volume"
    if regions.is_anatomy and is_volume and regions.are_alike and count > MOST_IN_A_ROW:
        return "unclear", "they are alike and apart, as cells are, but at the voxel size of a scan"
    if regions.are_alike and count > _FEWEST_VALUES and not regions.are_packed and (is_counted or count >= _MANY):
        return "objects", "they are alike, and each is one piece"
    if count >= _SEVERAL and regions.are_apart and (is_counted or count >= _MANY):
        return "objects", "they lie apart, and each is one piece"
    if not regions.is_anatomy and ((count >= _MANY and is_counted) or (count >= _SEVERAL and regions.largest_id > 255)):
        return "objects", "they are many, and each is one piece"
    if regions.are_alike and count >= _SEVERAL and not regions.are_packed:
        return "unclear", "they are alike, as cells are, but skip values, as the organs in one slice do"
    return "classes", "they differ in size or skip values, as organs do"


def _judge_recurring(fullest: Regions, *, are_the_same: bool) -> _Verdict:
    """Judge regions that keep their places, as do the cells that were tracked through frames or sections."""
    may_be_cells = not fullest.is_anatomy and len(fullest) >= _MANY
    if may_be_cells and fullest.filled > FILLED and not (are_the_same and are_counted(fullest.values)):
        return "objects", "many fill each image, as the cells in serial sections do"
    is_scattered = fullest.are_alike and not fullest.are_packed and not fullest.are_in_order
    if may_be_cells and is_scattered and (are_counted(fullest.values) or len(fullest) > MOST_IN_A_ROW):
        if are_the_same:
            return "unclear", "they look like cells, but each keeps its place in every image"
        return "objects", "they are many, alike and apart, as tracked cells are"
    return "classes", "each keeps its place from case to case"


def _judge_same_values(fullest: Regions, cases: int) -> _Verdict:
    """Judge regions that do not keep their places, though every case has the same values."""
    if cases == 2 and _judge_one_label(fullest)[0] == "objects":  # two images may well hold as many objects
        return "objects", "they are alike, and lie elsewhere in each case"
    if len(fullest) < _SEVERAL or (not fullest.are_alike and len(fullest) < _MANY):
        return "classes", "every case has the same few"
    if (
        fullest.is_anatomy
        and fullest.largest_id <= 2**16
        and (fullest.are_packed or not (fullest.are_alike or fullest.are_apart))
    ):
        return "unclear", "every case has the same values, but in other places"
    return "objects", "each is one piece, and lies elsewhere in each case"


def _judge_changing_values(labels: Sequence[Regions], value_sets: Sequence[frozenset[int]]) -> _Verdict:
    """Judge cases that differ in their values: objects that are counted afresh, or classes not all in view."""
    fullest = max(labels, key=len)
    are_alike = 2 * sum(regions.are_alike and not regions.are_packed for regions in labels) >= len(labels)
    are_counted_afresh = np.mean([min(values) <= 2 and are_counted(values) for values in value_sets]) > 0.8
    is_enough = len(fullest) >= _MANY if fullest.is_anatomy and not fullest.are_apart else len(fullest) >= _SEVERAL
    if are_counted_afresh and (is_enough or (are_alike and (len(labels) > 2 or not fullest.is_anatomy))):
        return "objects", "each is one piece, and each case counts its own"
    are_unique = len(frozenset().union(*value_sets)) > 0.9 * sum(map(len, value_sets))
    if are_alike and len(value_sets) > 2 and len(fullest) >= (_SEVERAL if are_unique else _MANY):
        return "objects", "they are alike, and lie elsewhere in each case"
    kinds = [_judge_one_label(regions)[0] for regions in labels]
    if 2 * kinds.count("objects") >= len(kinds):
        return "objects", "each is one piece, and they differ from case to case"
    if 2 * kinds.count("classes") < len(kinds):
        return "unclear", "they are alike, as cells are, but no case counts them from 1"
    return "classes", "they differ in size or skip values, as organs do"
