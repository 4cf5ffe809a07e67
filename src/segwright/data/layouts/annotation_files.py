"""Find the files of points and boxes in a data folder, and pair labels that are not masks with their images."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segwright.data.annotations import BoundingBoxes, ImageLabel, Points
from segwright.data.case import Case, Dataset
from segwright.data.description import class_spellings, read_description
from segwright.data.layouts import annotation_formats as formats
from segwright.data.layouts.case_table import is_table
from segwright.data.layouts.datasets import find_image_and_label_folders
from segwright.data.naming import index_by_stem, list_entries, order_numbered_channels, split_channel
from segwright.data.table import read_groups, read_table
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import image_files, outline_format, subfolders

IMAGE_FOLDERS = ("images", "imagestr", "jpegimages")
LABEL_FOLDERS = ("labels", "labelstr", "annotations")
_TABLE_NAMES = ("points.csv", "boxes.csv", "points.tsv", "boxes.tsv", "annotations.csv", "labels.csv")
Images = dict[str, tuple[Path, ...]]  # the files of each case's channels, by the case's name


@dataclass(frozen=True)
class CaseLabels:
    """Points, boxes or image-level labels by case, before they are paired with images."""

    kind: type[Points | BoundingBoxes | ImageLabel]
    labels: Mapping[str, Any]
    files: Mapping[str, Path]
    table: Path | None = None  # set if one table lists all objects. A case without a row then has no objects

    @property
    def are_boxes(self) -> bool:
        return self.kind is BoundingBoxes


def find_annotations(source: Path, faults: Faults, *, refuse_outlines: bool = False) -> CaseLabels | None:
    """Return the points or boxes in a file, label folder or data folder. Outlines are dropped.

    With `refuse_outlines`, VOC's are refused, and COCO's count as masks.
    """
    if source.is_file():
        return _read_file(source, faults, refuse_outlines)
    if _has_mask_folder(source):
        return None
    for folder in [*_label_folders(source), source]:
        files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
        files = [path for path in files if path.name != "boxes.csv" or not (folder / "predicted.json").exists()]
        combined = [path for path in files if path.name.lower() in _TABLE_NAMES or _is_coco(path)]
        if refuse_outlines and any(map(formats.has_coco_outlines, filter(_is_coco, combined))):
            return None
        per_case = [path for path in files if path.suffix.lower() == ".xml"]
        if combined and (len(combined) > 1 or per_case):
            other = [*combined, *per_case][1]
            raise InputError(f"{combined[0]} and {other.name}: both hold labels. Give one as DATA, or move one away.")
        for path in combined:
            is_named = path.name.lower().startswith(("points.", "boxes.")) and is_table(path)
            found = _read_table(path) if is_named else _read_file(path, faults, refuse_outlines)
            if found:
                return found
        if folder.name.lower() in LABEL_FOLDERS:
            per_case = [path for path in files if path.suffix.lower() in (".xml", ".csv", ".tsv")]
        elif subfolders(source):
            continue
        if per_case:
            return _read_case_files(per_case, faults, refuse_outlines)
    return None


def find_images(source: Path, faults: Faults) -> Images:
    """Return the images in a data folder, or the images that belong to a label file or label folder."""
    root = source if source.is_dir() else source.parent
    folder = find_subfolder(root, IMAGE_FOLDERS)
    if folder is None and root.name.lower() in LABEL_FOLDERS:
        folder = find_subfolder(root.parent, IMAGE_FOLDERS)
    return {name: (path,) for name, path in index_by_stem(list_entries(folder or root), faults).items()}


def find_subfolder(root: Path, names: Collection[str]) -> Path | None:
    """Return the first subfolder whose lower-case name is in `names`."""
    return next((path for path in subfolders(root) if path.name.lower() in names), None)


def build_dataset(data: Path, found: CaseLabels, faults: Faults, images: Images | None = None) -> Dataset:
    """Return a data set, without classes, of the cases with a label and an image. `images` default to `data`'s."""
    images = find_images(data, faults) if images is None else images
    if not any(found.labels.values()) and not faults:
        what = "label" if found.kind is ImageLabel else "point or box"
        raise InputError(f"{found.table or data}: gives no {what} at all. Fill it in.")
    cases = _pair_with_images(images, found, faults)
    if not cases:
        faults.refuse()
        raise InputError(f"{data}: holds no case with both an image and a label.")
    root = data if data.is_dir() else data.parent
    groups: dict[str, str] = {}
    with faults.collect():
        groups = read_groups(data if is_table(data) else root / "cases.csv", cases)
    description = replace(read_description(root), classes={}, paint=None, ignore=None, drawn={}, overlap=False)
    return Dataset(root, cases, description, groups)


def assign_class_values(dataset: Dataset, data: Path) -> Dataset:
    """Return the data set with the classes that its labels name, numbered from 1 in alphabetical order."""
    spellings = class_spellings((name for case in dataset.cases.values() for name in case.class_names), data)
    classes: dict[str, tuple[int, ...]] = {name: (value,) for value, name in enumerate(sorted(spellings.values()), 1)}
    return replace(dataset, description=replace(dataset.description, classes=classes))


def _label_folders(data: Path) -> list[Path]:
    return [path for path in subfolders(data) if path.name.lower() in LABEL_FOLDERS]


def _has_mask_folder(data: Path) -> bool:
    folders = find_image_and_label_folders(data)
    return bool(folders and (image_files(folders[1]) or subfolders(folders[1])))


def _is_coco(path: Path) -> bool:
    return outline_format(path) == "coco"


def _read_file(path: Path, faults: Faults, refuse_outlines: bool) -> CaseLabels | None:
    if path.suffix.lower() == ".json":
        if refuse_outlines and formats.has_coco_outlines(path):
            return None
        boxes = formats.read_coco(path)
        return CaseLabels(BoundingBoxes, boxes, dict.fromkeys(boxes, path))
    if path.suffix.lower() == ".xml":
        return _read_case_files([path], faults, refuse_outlines)
    has_positions = is_table(path) and read_table(path, re.compile(r"x(_?min|[01])?|axis_0").fullmatch)
    return _read_table(path) if has_positions else None


def _read_table(path: Path) -> CaseLabels:
    table = formats.open_annotation_table(path)
    labels = formats.read_annotations(table)
    _require_pixels(labels)
    kind = BoundingBoxes if formats.has_box_columns(table) else Points
    return CaseLabels(kind, labels, dict.fromkeys(labels, path), path)


def _read_case_files(files: Collection[Path], faults: Faults, refuse_outlines: bool) -> CaseLabels:
    paths = {path.stem: path for path in files}
    labels: dict[str, Points | BoundingBoxes] = dict.fromkeys(paths, BoundingBoxes())
    kinds: dict[type, Path] = {}
    for name, path in paths.items():
        with faults.collect():
            if path.suffix.lower() == ".xml":
                labels[name] = formats.read_voc(path, refuse_outlines=refuse_outlines)
                kinds[BoundingBoxes] = path
            else:
                table = formats.open_annotation_table(path)
                kinds[BoundingBoxes if formats.has_box_columns(table) else Points] = path
                labels |= formats.read_annotations(table, case=name)
    if len(kinds) > 1:
        raise InputError(f"{kinds[Points]}: holds points, but {kinds[BoundingBoxes].name} boxes. Keep to one kind.")
    _require_pixels(labels)
    return CaseLabels(next(iter(kinds), BoundingBoxes), labels, paths)


def _require_pixels(labels: Mapping[str, Points | BoundingBoxes]) -> None:
    filled = list(filter(len, labels.values()))
    if all(label.corners.max() <= 1 for label in filled) and any((label.corners % 1).any() for label in filled):
        raise InputError(f"{filled[0].sources[0]}: all positions lie between 0 and 1. Give them in pixels instead.")


def _pair_with_images(images: Images, found: CaseLabels, faults: Faults) -> dict[str, Case]:
    listed = {name if name in images else formats.case_name(name): name for name in found.labels}
    first_file = next(iter(found.files.values()), None)
    if len(listed) < len(found.labels):
        raise InputError(f"{first_file}: spells one case in two ways. Give each one name.")
    images = _group_channels(images, listed)
    cases = {}
    for name, spelling in listed.items():
        label = found.labels[spelling]
        if name in images:
            cases[name] = Case(name, images[name], found.files[spelling], annotation=label)
        else:
            sources = [label.source] if found.kind is ImageLabel else label.sources
            where = sources[0] if sources else found.files[spelling]
            faults.append(f"{where}: there is no image for the case {name}. Add it, or correct the name.")

    unlabelled = [name for name in images if name not in listed]
    if unlabelled and found.table:
        message = "%s has no row for %s. They count as holding nothing. To confirm, add a row with only the name."
        log.warning(message, found.table, format_list(unlabelled))
        empty = BoundingBoxes() if found.are_boxes else Points()
        cases |= {name: Case(name, images[name], found.table, annotation=empty) for name in unlabelled}
    elif unlabelled and found.are_boxes and len(set(found.files.values())) == 1 < len(listed):  # a COCO file
        log.warning("%s does not list %s. They are left out.", first_file, format_list(unlabelled))
    elif unlabelled:
        where = first_file or images[unlabelled[0]][0]
        problem = f"{where}: gives" if found.kind is ImageLabel else f"{where.parent}: holds"
        faults.append(f"{problem} no label for {format_list(unlabelled, 20)}. Add them, or move those images away.")
    return dict(sorted(cases.items()))


def _group_channels(images: Images, labelled: Collection[str]) -> Images:
    """Return the images with `x_0000`, `x_0001`, ... joined as the case `x`, unless they are labelled separately."""
    grouped = {}
    channels: dict[str, dict[int, Path]] = {}
    for name, paths in images.items():
        base, index = split_channel(name)
        first = f"{base}_0000"
        is_case = name in labelled or first in labelled or base in images
        if index is not None and not is_case and (base in labelled or first in images):
            channels.setdefault(base, {})[index] = paths[0]
        else:
            grouped[name] = paths
    return grouped | {name: order_numbered_channels(name, numbered) for name, numbered in channels.items()}
