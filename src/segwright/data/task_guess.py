"""Infer the task from the labels if the user has not specified it, for both training and evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.annotations import are_single_voxels
from segwright.data.case import Dataset
from segwright.data.description import Description
from segwright.data.labels import conventions, outlines
from segwright.data.labels.objects_or_classes import may_number_objects, numbers_objects
from segwright.data.layouts.annotation_files import assign_class_values, build_dataset, find_annotations
from segwright.data.layouts.class_folders import find_class_folders, require_meant_as_classes
from segwright.data.layouts.datasets import holds_cases
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError
from segwright.logs import log
from segwright.plugins import list_plugins
from segwright.volumes.formats.names import outline_format
from segwright.volumes.ids import count_voxels, label_components

_MAX_UNRECORDED_CLASSES = 3  # the predictions of a model with more classes record their task
_MAX_DOT_FRACTION = 0.02
_MIN_SINGLE_VOXEL_FRACTION = 0.8


def check_task_name(task: str | None) -> str | None:
    """Return the task's installed name, or None if the task is to be inferred from the labels."""
    if task is None:
        return None
    name = task.strip().lower().replace("-", "_")
    name = "instances" if name == "instance" else name
    if name not in list_plugins("tasks"):
        raise InputError(f"The task '{task}' is not available. Give one of {', '.join(list_plugins('tasks'))}.")
    return name


def guess_from_files(data: Path, target: str | None, faults: Faults) -> tuple[Dataset | None, str | None]:
    """Return the cases and their task if the labels are points, boxes or classes. Both are None for masks."""
    if not target:
        annotations = find_annotations(data, faults, refuse_outlines=True)
        if annotations:
            dataset = build_dataset(data, annotations, faults)
            return (assign_class_values(dataset, data), "detect") if annotations.are_boxes else (dataset, "count")
        folders = find_class_folders(data)
        if not folders or holds_cases(data):
            return None, None
        require_meant_as_classes(data, folders)
    return find_labels("classify").find(data, target, faults), "classify"


def guess_from_masks(
    labels: conventions.LabelParts, description: Description, task: str | None, *, predictions: Sequence[Path] = ()
) -> tuple[Description, str]:
    """Return the description for reading these masks, and the task, which is inferred if `task` is None.

    Masks that seem to have undeclared unannotated regions are refused. `predictions` will be scored against the masks,
    and so must be read the same way. If there are predictions, the inferred task is never `count`.
    """
    outlined = list(dict.fromkeys(path for path, _ in labels if outline_format(path)))
    if task is None and description.scribbles:
        task = "instances" if description.scribbles.are_objects else "semantic"
    if task is None and outlined:
        task = _guess_from_outlines(outlined, description, predictions)
    outlined += filter(outline_format, predictions)
    if task is None and description.named and description.renumbered is None and outlines.are_objects(outlined):
        task = "instances"  # the names are those of the predicted objects' classes
    if outlined and task and find_labels(task).numbers_objects:
        description = replace(description, outlined_objects=True, named={}, overlap=False)
    description = conventions.detect_palettes(description, [*(path for path, _ in labels), *predictions])
    sample = conventions.sample_labels(labels, description)
    description = conventions.detect_foreground(description, sample)
    if task is None and not predictions and _are_dot_images(sample, description):
        return description, "count"
    if task is None or not find_labels(task).numbers_objects:
        conventions.require_no_scribbles(sample, description)
    if task is None:
        task = "instances" if numbers_objects(sample, description) else "semantic"
    are_classes = not find_labels(task).numbers_objects
    for label in sample:
        conventions.require_no_void(label.values, description, label.path, of_classes=are_classes)
    return replace(description, outlined_objects=bool(outlined) and not are_classes), task


def _guess_from_outlines(labels: Sequence[Path], description: Description, predictions: Sequence[Path]) -> str:
    is_for_classes = description.renumbered is not None or description.overlap or description.paint or description.drawn
    if (
        not is_for_classes
        and outlines.are_objects(labels)
        and (not predictions or _predict_objects(predictions, description))
    ):
        log.info("Each outline is taken for an object. If they are the regions of classes, give --task semantic.")
        return "instances"
    log.info("The outlines are taken for the regions of classes. If each is an object, give --task instances.")
    return "semantic"


def _predict_objects(predictions: Sequence[Path], description: Description) -> bool:
    """Return whether the predictions may hold objects. A model may have learnt the outlines of objects as classes."""
    if all(map(outline_format, predictions)):
        return outlines.are_objects(predictions)
    sample = conventions.sample_labels([(path, None) for path in predictions], description)
    return any(len(label.values - {0}) > _MAX_UNRECORDED_CLASSES for label in sample)


def _are_dot_images(sample: Sequence[conventions.SampledLabel], description: Description) -> bool:
    if description.ignore is not None or description.classes or not may_number_objects(description):
        return False
    masks = [label.volume.array[0] for label in sample]
    if not masks or any(np.count_nonzero(mask) > _MAX_DOT_FRACTION * mask.size for mask in masks):
        return False
    voxels = np.concatenate([count_voxels(label_components(mask != 0))[1:] for mask in masks])
    return len(voxels) >= 5 and np.mean(voxels == 1) > _MIN_SINGLE_VOXEL_FRACTION and are_single_voxels(voxels)
