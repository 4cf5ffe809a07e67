"""The task that some masks are for, and the conventions that they share. Training and evaluation both ask here."""

from collections.abc import Sequence
from pathlib import Path

from segwright.data.conventions import with_one_foreground, with_palettes
from segwright.data.description import Description
from segwright.data.label_sample import SampledLabel, sample_labels
from segwright.data.marks import are_dots
from segwright.data.objects_or_classes import may_number_objects, numbers_objects
from segwright.data.task_names import TaskName
from segwright.data.undrawn import require_no_scribbles, require_no_void
from segwright.volumes.box import Box


def as_the_masks_show(
    labels: Sequence[tuple[Path, Box | None]],
    description: Description,
    task: TaskName | None,
    *,
    predictions: Sequence[Path] = (),
) -> tuple[Description, TaskName]:
    """Return the description by which to read those labels, or boxes in them, and the task if none is given.

    Refuses labels that seem to leave parts undrawn without saying so. `predictions` are masks that will be scored
    against them, and so must be read alike. With those, the task is never to count.
    """
    description = with_palettes(description, [*(path for path, _ in labels), *predictions])
    sample = sample_labels(labels, description)
    description = with_one_foreground(description, sample)
    if task is None and not predictions and _are_dot_images(sample, description):
        return description, "count"
    if task in (None, "semantic"):
        require_no_scribbles(sample, description)
    if task is None:
        task = "instances" if numbers_objects(sample, description) else "semantic"
    for label in sample:
        require_no_void(label.values, description, label.path, of_classes=task == "semantic")
    return description, task


def _are_dot_images(sample: Sequence[SampledLabel], description: Description) -> bool:
    if description.ignore is not None or description.classes or not may_number_objects(description):
        return False
    return are_dots([label.volume.array[0] for label in sample])
