"""Finding the cases of the tasks whose labels are points, boxes or classes."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from segwright.data import mark_files
from segwright.data.case_folders import case_folders_in, mask_folder
from segwright.data.case_table import is_table, listed_images, lists_cases, lists_files, names_by_row
from segwright.data.description import name_key, read_description
from segwright.data.inputs import Cases, holds_classes, in_class_folders
from segwright.data.labels import MAX_CLASSES
from segwright.data.layout import image_and_label_folders
from segwright.data.marked_formats import in_coco, in_voc
from segwright.data.marks import Marks
from segwright.data.naming import by_stem, entries_in
from segwright.data.table import Table, column_name, read_table
from segwright.errors import Faults, InputError, format_list
from segwright.storage.text import read_text
from segwright.volumes.formats.names import image_files, is_collection, subfolders

_IMAGES, _LABELS = ("images", "imagestr", "jpegimages"), ("labels", "labelstr", "annotations")
_TABLES = ("points.csv", "boxes.csv", "points.tsv", "boxes.tsv", "annotations.csv", "labels.csv")
_NO_CLASS = re.compile(
    r"(images?|labels?|masks?|seg(mentations?)?|gt|raw|train(ing)?|val(id(ation)?)?|test(ing)?)(tr|ts)?"
)
_FEW_CLASSES = 4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Marked:
    """What some files say of each case."""

    task: str
    marks: dict[str, Marks]
    files: dict[str, Path]
    table: Path | None = None
    """Set where a case with no row has nothing in it."""


def class_names(names: Collection[str], where: Path) -> dict[str, str]:
    """The commonest spelling of each, by its key."""
    spellings = {name_key(name): name for name, _ in reversed(Counter(names).most_common())}
    if len(spellings) > MAX_CLASSES:
        raise InputError(f"{where}: names {len(spellings)} classes, and the limit is {MAX_CLASSES}. Check the column.")
    return spellings


def marks_in(place: Path, faults: Faults, *, only_boxes: bool = False) -> Marked | None:
    """Points or boxes: in that file, that folder of labels, or that data folder.

    With `only_boxes`, files that also outline their objects are refused, since the outlines would be lost.
    """
    if place.is_file():
        if place.suffix.lower() == ".json":
            return _from_one(place, "detect", in_coco(place, only_boxes=only_boxes), None)
        if place.suffix.lower() == ".xml":
            return _from_each([place], faults, only_boxes)
        is_marks = is_table(place) and read_table(place, re.compile(r"x(_?min|[01])?|axis_0").fullmatch)
        return _from_table(place) if is_marks else None
    if (pair := image_and_label_folders(place)) and (image_files(pair[1]) or subfolders(pair[1])):
        return None
    folders = [*(path for path in subfolders(place) if path.name.lower() in _LABELS), place]
    for folder in folders:
        files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
        files = [path for path in files if path.name != "boxes.csv" or not (folder / "predicted.json").exists()]
        whole = [path for path in files if path.name.lower() in _TABLES or _is_coco(path)]
        if len(whole) > 1:
            raise InputError(f"{whole[0]} and {whole[1].name}: both hold labels. Give one of them as DATA.")
        if whole and (voc := [path for path in files if path.suffix.lower() == ".xml"]):
            raise InputError(f"{whole[0]} and {voc[0].name}: both hold labels. Move one kind away.")
        if whole and (
            found := marks_in(whole[0], faults, only_boxes=only_boxes)
            or (whole[0].stem.lower() in ("points", "boxes") and _from_table(whole[0]))
        ):
            return found
        endings = (
            (".xml", ".csv", ".tsv")
            if folder.name.lower() in _LABELS
            else (".xml",) * (len(folders) == 1 and not subfolders(place))
        )
        if each := [path for path in files if path.suffix.lower() in endings]:
            return _from_each(each, faults, only_boxes)
    return None


def classes_in(table: Table, target: str | None, names: Mapping[int, str], faults: Faults) -> Marked:
    """`names` gives the case of each row."""
    wanted = column_name(target) if target else next((c for c in ("class", "label") if c in table.columns), None)
    if wanted is None or (cells := table.column(wanted)) is None:
        lack = f"has no column {target}" if target else "does not say which column holds the class"
        raise InputError(
            f"{table.path}: its header, row {table.header_row}, {lack}. "
            f"Give --set target= one of {format_list(filter(None, table.columns), 20)}."
        )
    marks, rows, cells = {}, dict[str, int](), {number: mark_files.as_class(cell) for number, cell in cells.items()}
    for number, name in names.items():
        with faults.noting():
            if not name or cells[number].lower() in mark_files.UNKNOWN:
                what = f"the case {name} has no {wanted}" if name else "has no case"
                raise InputError(f"{table.path}, row {number}: {what}. Fill it in, or remove the row.")
            if name_key(cells[rows.setdefault(name, number)]) != name_key(cells[number]):
                raise InputError(f"{table.path}: rows {rows[name]} and {number} give {name} two classes. Keep one.")
            marks[name] = replace(Marks.of_image(cells[number]), sources=(f"{table.path}, row {number}",))
    return _from_one(table.path, "classify", marks, None)


def class_table(data: Path) -> tuple[Table, dict[int, str]] | None:
    """With the case of each row."""
    if not (path := data if data.is_file() else data / "cases.csv").exists():
        return None
    if (table := read_table(path, lambda name: name in mark_files.CASE)) is None:
        raise InputError(f"{path}: has no column named case. Add one with the images' names.")
    return table, names_by_row(path) if _lists_images(path) else mark_files.first_column(table, mark_files.CASE) or {}


def by_class_folders(data: Path, faults: Faults) -> tuple[Cases, Marked]:
    root = _folder(data, _IMAGES) or data
    if odd := [path for path in subfolders(root) if _NO_CLASS.fullmatch(path.name.lower())]:
        raise InputError(
            f"{odd[0]}: is not named like a class. "
            "Give a folder that holds one for each class, or a cases.csv with --set target=COLUMN."
        )
    images, folders = in_class_folders(root, faults)
    if not images:
        raise InputError(f"{data}: needs a folder of images for each class, or a cases.csv with a column of classes.")
    if stacks := [paths[0] for paths in images.values() if is_collection(paths[0])]:
        log.info("Each folder within a class's is taken as the slices of one volume: %s.", format_list(stacks, 2))
    return images, Marked("classify", {name: Marks.of_image(folder.name) for name, folder in folders.items()}, folders)


def images_of(place: Path, task: str) -> Cases:
    """In a folder, a data folder or class folders, or beside labels."""
    if task == "classify" and (listed := class_table(place)) and _lists_images(listed[0].path):
        return listed_images(listed[0].path, Faults())
    root = place if place.is_dir() else place.parent
    if task == "classify" and holds_classes(_folder(root, _IMAGES) or root, volumes=not _has_class_folders(root)):
        return by_class_folders(root, Faults())[0]
    return _images_in(root, Faults())


def _lists_images(path: Path) -> bool:
    """By their paths."""
    return lists_files(path) and bool(listed_images(path, Faults()))


def _has_class_folders(data: Path) -> bool:
    """Return whether it holds two or more folders of several images, none of which is named like masks."""
    if not data.is_dir() or image_and_label_folders(data) or _folder(data, _LABELS):
        return False
    folders = _class_folders(data)
    return len(folders) > 1 and not any(
        _NO_CLASS.fullmatch(folder.name.lower()) or mask_folder(folder) or len(image_files(folder)) < 2
        for folder in folders
    )


def _class_folders(data: Path) -> list[Path]:
    return [path for path in subfolders(_folder(data, _IMAGES) or data) if image_files(path)]


def _has_masks(data: Path) -> bool:
    """Return whether a list or the cases' own folders give each case a mask."""
    return bool(lists_cases(data / "cases.csv") or read_description(data).files or case_folders_in(data))


def _folder(root: Path, names: Collection[str]) -> Path | None:
    return next((path for path in subfolders(root) if path.name.lower() in names), None)


def _images_in(root: Path, faults: Faults) -> Cases:
    folder = _folder(root, _IMAGES) or (root.name.lower() in _LABELS and _folder(root.parent, _IMAGES)) or root
    return {name: (path,) for name, path in by_stem(entries_in(folder), faults).items()}


def _is_coco(path: Path) -> bool:
    return path.suffix.lower() == ".json" and path.name != "dataset.json" and '"annotations"' in read_text(path)


def _from_table(path: Path) -> Marked:
    table = mark_files.opened_table(path)
    return _in_pixels(
        _from_one(path, "detect" if mark_files.holds_boxes(table) else "count", mark_files.in_table(table), path)
    )


def _from_one(path: Path, task: str, marks: dict[str, Marks], table: Path | None) -> Marked:
    return Marked(task, marks, dict.fromkeys(marks, path), table)


def _from_each(files: Collection[Path], faults: Faults, only_boxes: bool) -> Marked:
    marks, tasks, paths = {}, dict[str, Path](), {path.stem: path for path in files}
    for name, path in paths.items():
        marks[name] = Marks((), mark_files.NO_ENDS)
        with faults.noting():
            if path.suffix.lower() == ".xml":
                marks[name], tasks["detect"] = in_voc(path, only_boxes=only_boxes), path
            else:
                table = mark_files.opened_table(path)
                tasks["detect" if mark_files.holds_boxes(table) else "count"] = path
                marks |= mark_files.in_table(table, case=name)
    if len(tasks) > 1:
        raise InputError(f"{tasks['count']}: holds points, but {tasks['detect'].name} boxes. Give all cases one kind.")
    return _in_pixels(Marked(next(iter(tasks), "detect"), marks, paths))


def _in_pixels(marked: Marked) -> Marked:
    held = [own for own in marked.marks.values() if len(own)]
    if held and max(own.ends.max() for own in held) <= 1 and any((own.ends % 1).any() for own in held):
        raise InputError(
            f"{held[0].sources[0]}: all positions lie between 0 and 1. Give them in pixels, not as shares of the image."
        )
    return marked
