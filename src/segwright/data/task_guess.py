"""Guess the task from the labels, where the user has not named it. Training and evaluation both ask here."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segwright.data.annotations import are_single_voxels
from segwright.data.case import Dataset
from segwright.data.description import Description
from segwright.data.labels import conventions
from segwright.data.labels.objects_or_classes import may_number_objects, numbers_objects
from segwright.data.layouts.annotation_files import build_dataset, find_annotations, lists_masks, number_classes
from segwright.data.layouts.class_folders import find_class_folders, require_meant_as_classes
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError
from segwright.plugins import list_plugins
from segwright.volumes.ids import count_voxels, label_components

_MOST_DOT_SHARE = 0.02
_LEAST_LONE_DOT_SHARE = 0.8


def check_task_name(task: str | None) -> str | None:
    """Return the name under which the task is installed, or None if the labels are to decide."""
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
        found = find_annotations(data, faults, refuse_outlines=True)
        if found:
            dataset = build_dataset(data, found, faults)
            return (number_classes(dataset, data), "detect") if found.are_boxes else (dataset, "count")
        folders = find_class_folders(data)
        if not folders or lists_masks(data):
            return None, None
        require_meant_as_classes(data, folders)
    return find_labels("classify").find(data, target, faults), "classify"


def guess_from_masks(
    labels: conventions.LabelParts, description: Description, task: str | None, *, predictions: Sequence[Path] = ()
) -> tuple[Description, str]:
    """Return the description by which to read these masks, or boxes in them, and the task if none is given.

    Masks that seem to leave parts undrawn without saying so are refused. `predictions` are masks that will be scored
    against them, and so must be read alike. With those, the task is never to count.
    """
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
    return description, task


def _are_dot_images(sample: Sequence[conventions.SampledLabel], description: Description) -> bool:
    if description.ignore is not None or description.classes or not may_number_objects(description):
        return False
    masks = [label.volume.array[0] for label in sample]
    if not masks or any(np.count_nonzero(mask) > _MOST_DOT_SHARE * mask.size for mask in masks):
        return False
    voxels = np.concatenate([count_voxels(label_components(mask != 0))[1:] for mask in masks])
    return len(voxels) >= 5 and np.mean(voxels == 1) > _LEAST_LONE_DOT_SHARE and are_single_voxels(voxels)
