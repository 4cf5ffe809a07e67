"""Opening a data set: its cases, whether they are read in chunks, and which task their labels are for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segwright.data.case import Dataset
from segwright.data.channel_files import with_ordered_files
from segwright.data.chunks import Chunks, in_chunks, is_large
from segwright.data.layout import find_dataset
from segwright.data.loading import sound_headers
from segwright.data.marked_layout import find_marked
from segwright.data.merging import merged
from segwright.data.overlap import with_overlap
from segwright.data.stacks import require_true_stacks
from segwright.data.task_guess import as_the_masks_show
from segwright.data.task_names import TABLE_TASKS
from segwright.errors import Faults, InputError
from segwright.interop.pytc.files import Files
from segwright.planning.choices import per_axis
from segwright.planning.settings import Settings, nest_settings
from segwright.planning.survey import CaseReader


@dataclass(frozen=True)
class Opened:
    dataset: Dataset
    """The cases whose names and headers are in order."""
    dims: int
    reader: CaseReader
    chunks: Chunks


def open_data(
    data: Sequence[Path], settings: Settings, faults: Faults, files: Files | None = None, *, keep: bool = True
) -> Opened:
    """`files` are those that a configuration names, in place of the folder's own layout."""
    dataset, task = _found(data, settings, faults, files)
    if settings.get("orders_files", True):
        dataset = replace(dataset, cases=with_ordered_files(dataset.cases, dataset.description.channel_names))
    sound, dims = sound_headers(dataset.cases.values(), faults)
    require_true_stacks(sound, is_settled=bool(settings.get("spacing") or files) or "learnt_values" in settings)
    cases = {case.name: case for case in sorted(sound, key=lambda case: case.name)}
    given = nest_settings(per_axis({k: v for k, v in settings.items() if k.startswith("chunks.")}, dims)).get(
        "chunks", {}
    )
    chunks = Chunks(
        **{"enabled": bool(given.get("grid")) or (task != "classify" and any(map(is_large, sound)))} | given
    )
    description, threshold = dataset.description, settings.get("threshold")
    if description.soft and description.ignore is not None:
        raise InputError(f"{dataset.root}: has an ignore label or valid masks, which soft_labels cannot go with.")
    has_masks = all(case.masks for case in sound) and not dataset.parts  # merged sets name all their values
    if has_masks and threshold is None and not description.soft:
        parts = in_chunks(list(cases.values()), chunks, training=False) if chunks.enabled else cases.values()
        description = replace(description, learnt=frozenset(settings.get("learnt_values", ())))
        description, task = as_the_masks_show([(part.label, part.box) for part in parts], description, task)
    reader = CaseReader(
        threshold=threshold, trust_grid=settings.get("trust_grid", False), description=description, keeps=keep
    )
    reader.task = task or "semantic"
    if task == "instances":
        description = description.of_objects()
    elif task == "count":
        if description.ignore is not None:
            raise InputError(f"{dataset.root}: has an ignore label or valid masks, and a count is of whole images.")
        description = replace(description.with_one_class(), classes={"objects": (1,)})
    return Opened(replace(dataset, cases=cases, description=description), dims, reader, chunks)


def _found(data: Sequence[Path], settings: Settings, faults: Faults, files: Files | None) -> tuple[Dataset, Any]:
    """With the task, if the settings or the kind of the files tell it."""
    task, target = settings.get("task"), settings.get("target")
    if len(data) > 1 and (target or task in TABLE_TASKS or settings.get("soft_labels")):
        raise InputError("Only data sets of hard masks can be merged. Put these cases in one folder.")
    if len(data) == 1 and not files and (marked := find_marked(data[0], task, target, faults)):
        return marked
    learnt = settings.get("learnt_names", ())
    parts = [files.dataset(path) if files else find_dataset(path, faults, task=task, learnt=learnt) for path in data]
    return _as_set(parts, settings), task


def _as_set(parts: Sequence[Dataset], settings: Settings) -> Dataset:
    threshold, of_objects = settings.get("threshold"), settings.get("task") in ("instances", "count")
    if len(parts) > 1 and (
        given := [key for key in ("threshold", "ignore", "overlap") if settings.get(key) not in (None, False)]
    ):
        raise InputError(
            f"{given[0]} cannot be set for several data sets. Their masks cannot overlap, "
            "and each names its ignore label in its dataset.json."
        )
    dataset = merged(parts) if len(parts) > 1 else parts[0]
    description = dataset.description
    if (ignore := settings.get("ignore")) is not None:
        classes = {name: values for name, values in description.classes.items() if values != (ignore,)}
        description = replace(description, ignore=ignore, classes=classes)
    if of_objects and (settings.get("overlap") or description.paint):
        raise InputError("Objects cannot overlap, or form regions. Give labels with one id for each object.")
    if (overlap := False if of_objects else settings.get("overlap")) is not None:
        description = with_overlap(description) if overlap else replace(description, overlap=False)
    if is_soft := settings.get("soft_labels", False):
        description = replace(description, soft=True)
    description = description.with_one_class() if threshold is not None or is_soft else description
    if threshold is not None or of_objects or is_soft or settings.get("partial_labels") is False:
        dataset = _all_drawn(dataset)
    return replace(dataset, description=description)


def _all_drawn(dataset: Dataset) -> Dataset:
    cases = {name: replace(case, drawn=None) for name, case in dataset.cases.items()}
    return replace(dataset, cases=cases, parts=tuple(map(_all_drawn, dataset.parts)))
