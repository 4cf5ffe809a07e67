"""The forms that `--format` gives a mask: outlines, an RTSTRUCT, a DICOM-SEG, or a NIfTI file for each class."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from segwright.data.labels.anatomy import is_lesion, is_organ
from segwright.data.labels.scheme import Structure
from segwright.data.task_labels import find_labels
from segwright.errors import InputError, require_extra
from segwright.inference.task import TaskPrediction
from segwright.predictions.outline_export import cut_classes, cut_objects, require_outlinable, write_outlines
from segwright.reports.drawing import Legend
from segwright.storage.origins import Origin, write_with_origin
from segwright.volumes.formats import write
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read
from segwright.volumes.saving import require_replaceable
from segwright.volumes.structure_sets import write_structure_set
from segwright.volumes.structures import NamedStructure
from segwright.volumes.volume import Volume

_PER_CLASS = "nifti-per-class"
_DICOM_FORMATS = {"rtstruct": ("rtstruct", ".rtstruct.dcm"), "dicom-seg": ("dicom_seg", ".seg.dcm")}
"""The module that writes each, and its files' extension."""
_OUTLINE_FORMATS = {"geojson": ("geojson", ".geojson"), "rois": ("imagej", ".zip"), "coco": ("coco", ".coco.json")}
FORMATS = (*_OUTLINE_FORMATS, *_DICOM_FORMATS, _PER_CLASS)


def check_format(name: str, task: TaskPrediction) -> str:
    """Return the format's name in its usual spelling, or refuse one that cannot hold this task's results."""
    name = name.strip().lower().replace("_", "-")
    if name not in FORMATS:
        raise InputError(f"format cannot be '{name}'. Give one of {', '.join(FORMATS)}.")
    if not (task.outputs.classes or (name in _OUTLINE_FORMATS and _predicts_objects(task))):
        content = "classes or objects" if name in _OUTLINE_FORMATS else "classes"
        raise InputError(
            f"--format {name} is for masks of {content}, and this model's task is {task.name}. Leave it out."
        )
    if name == "rois":
        require_extra("imagej", "--format rois", "roifile")
    if name == "dicom-seg":
        require_extra("dicom", "--format dicom-seg", "highdicom")
    if name == _PER_CLASS:
        _name_files(task.class_names)
    return name


def find_extension(name: str, image: Path) -> str:
    """Return what follows the case's name in a result of that format. A folder has nothing."""
    if name == _PER_CLASS:
        return ""
    if name in _OUTLINE_FORMATS:
        require_outlinable(_OUTLINE_FORMATS[name][0], read(image), image)
        return _OUTLINE_FORMATS[name][1]
    if format_name(image) != "dicom":
        raise InputError(
            f"{image}: is not DICOM, so no {name} can refer to it. Give its series, or leave --format out."
        )
    return _DICOM_FORMATS[name][1]


def save_in_format(
    name: str, mask: Volume, image: Path, task: TaskPrediction, path: Path, origin: Origin, classes: Mapping[int, str]
) -> None:
    """Write a mask of label values, which lies on the grid of `image`. `classes` has the class of each object's id.

    The DICOM objects and the folder get every class, even an empty one.
    """
    require_replaceable(path, "a mask")
    masks = (structure.within(mask.array[0]) for structure in task.labels.structures)
    with write_with_origin(path, origin, several_files=name == _PER_CLASS) as temporary:
        if name in _OUTLINE_FORMATS:
            _save_outlines(_OUTLINE_FORMATS[name][0], mask, image, task, temporary, classes)
        elif name == _PER_CLASS:
            for file, inside in zip(_name_files(task.class_names), masks, strict=True):
                write(mask.holding(inside[None].view(np.uint8)), temporary / file)
        else:
            write_structure_set(temporary, _DICOM_FORMATS[name][0], image, mask, _describe_structures(task), masks)


def _predicts_objects(task: TaskPrediction) -> bool:
    return task.writes_masks and find_labels(task.name).numbers_objects


def _save_outlines(
    kind: str, mask: Volume, image: Path, task: TaskPrediction, path: Path, classes: Mapping[int, str]
) -> None:
    if _predicts_objects(task):
        patches = cut_objects(mask, classes)
        colours = Legend([Structure(name=name, values=(1,)) for name in sorted(set(classes.values()))]).colours
    else:
        patches = cut_classes(mask, task.labels.structures)
        colours = _choose_colours(task)
    write_outlines(kind, path, patches, colours, mask, image)


def _name_files(classes: Sequence[str]) -> list[str]:
    files = [re.sub(r'[/\\:*?"<>|\x00-\x1f]|^\.', "_", name)[:50] + ".nii.gz" for name in classes]
    if len(set(map(str.casefold, files))) < len(files):
        raise InputError(f"Two of this model's classes would have one file's name, so --format {_PER_CLASS} cannot be.")
    return files


def _choose_colours(task: TaskPrediction) -> dict[str, str]:
    palette = task.plan.pictures.palette if task.plan else ()
    colours = Legend(task.labels.structures, palette).colours
    if task.data and not palette:
        colours |= task.data.colours
    return colours


def _describe_structures(task: TaskPrediction) -> list[NamedStructure]:
    colours = _choose_colours(task)
    return [
        NamedStructure(name, "lesion" if is_lesion(name) else "organ" if is_organ(name) else "", colours[name])
        for name in task.class_names
    ]
