"""Finding the cases of the tasks whose labels are points, boxes or classes."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from segwright.data import mark_files
from segwright.data.box_formats import in_coco, in_voc
from segwright.data.case import Case, Dataset
from segwright.data.case_folders import case_folders_in, mask_folder
from segwright.data.case_table import is_table, listed_images, lists_cases, lists_files, names_by_row
from segwright.data.class_folders import require_meant_as_classes
from segwright.data.description import name_key, read_description
from segwright.data.inputs import Cases, holds_classes, in_class_folders
from segwright.data.labels import MAX_CLASSES
from segwright.data.layout import image_and_label_folders
from segwright.data.mark_files import case_name
from segwright.data.marks import Marks
from segwright.data.naming import by_stem, entries_in, in_channel_order, split_channel
from segwright.data.table import Table, column_name, read_groups, read_table
from segwright.data.task_names import TABLE_TASKS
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


def find_marked(data: Path, task: str | None, target: str | None, faults: Faults) -> tuple[Dataset, str] | None:
    """The data set and its task. None where the labels are masks."""
    if not data.exists():
        return None
    if task not in (None, *TABLE_TASKS):
        _require_no_outlines(data)
        return None
    root = data if data.is_dir() else data.parent
    if task == "classify" or (task is None and target):
        images, marked = _classified(data, target, faults)
    elif found := marks_in(data, faults, only_boxes=task is None):
        images, marked = _images_in(root, faults), found
    elif task is None and _has_class_folders(data) and not _has_masks(data):
        require_meant_as_classes(data, _class_folders(data))
        images, marked = by_class_folders(data, faults)
    elif task == "detect":
        raise InputError(f"{data}: holds no boxes. Give Pascal VOC files in labels/, a COCO file, or boxes.csv.")
    else:
        return None
    if task == "detect" and marked.task == "count":
        raise InputError(
            f"{next(iter(marked.files.values()))}: holds points, and detect needs boxes. Give --task count."
        )
    if not any(map(len, marked.marks.values())) and not faults:
        raise InputError(
            f"{marked.table or data}: gives no {'class' if marked.task == 'classify' else 'point or box'} at all. "
            "Fill it in."
        )
    cases = _paired(images, marked, faults)
    if not cases:
        faults.refuse()
        raise InputError(f"{data}: holds no case with both an image and a label.")
    groups: dict[str, str] = {}
    with faults.noting():
        groups = read_groups(data if is_table(data) else root / "cases.csv", cases)
    task = task or marked.task
    spellings = class_names(
        [name for c in cases.values() if c.marks and task != "count" for name in c.marks.names], data
    )
    classes: dict[str, tuple[int, ...]] = {name: (value,) for value, name in enumerate(sorted(spellings.values()), 1)}
    if task == "classify" and len(classes) < 2:
        raise InputError(
            f"{data}: all cases are of the class {format_list(classes)}, so there is nothing to tell apart."
        )
    if task == "classify" and len(classes) > max(len(cases) / 2, _FEW_CLASSES):
        log.warning(
            "%s: its %d cases have %d classes, too many to learn. Measurements need to be grouped first.",
            data,
            len(cases),
            len(classes),
        )
    description = replace(read_description(root), classes=classes, paint=None, ignore=None, drawn={}, overlap=False)
    return Dataset(root, cases, description, groups), task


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


def _classified(data: Path, target: str | None, faults: Faults) -> tuple[Cases, Marked]:
    root = data if data.is_dir() else data.parent
    if (listed := class_table(data)) and (target or not _has_class_folders(data)):
        path = listed[0].path
        images = listed_images(path, faults) if _lists_images(path) else _images_in(root, faults)
        before = len(faults)
        marked = classes_in(listed[0], target, listed[1], faults)
        told = (
            {case_name(name) for name in listed[1].values()} - set(map(case_name, marked.marks))
            if len(faults) > before
            else ()
        )
        return {name: paths for name, paths in images.items() if name not in told}, marked
    if target:
        raise InputError(f"{root / 'cases.csv'}: does not exist, and target names one of its columns. Add it.")
    return by_class_folders(data, faults)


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


def _paired(images: Cases, marked: Marked, faults: Faults) -> dict[str, Case]:
    marks = {
        name if name in images else case_name(name): (own, marked.files[name]) for name, own in marked.marks.items()
    }
    if len(marks) < len(marked.marks):
        raise InputError(f"{next(iter(marked.files.values()))}: spells one case in two ways. Give each one name.")
    channels: dict[str, dict[int, Path]] = {}
    for name in [name for name in images if name not in marks]:
        base, index = split_channel(name)
        if (
            index is not None
            and base not in images
            and (base in marks or f"{base}_0000" in images)
            and f"{base}_0000" not in marks
        ):
            channels.setdefault(base, {})[index] = images[name][0]
    images = {name: paths for name, paths in images.items() if name in marks or split_channel(name)[0] not in channels}
    images |= {name: in_channel_order(name, numbered) for name, numbered in channels.items()}
    for name in marks.keys() - images.keys():
        own, file = marks[name]
        faults.append(
            f"{own.sources[0] if own.sources else file}: there is no image for the case {name}. "
            "Add it, or correct the name."
        )
    bare = [name for name in images if name not in marks]
    if bare and marked.table:
        log.warning(
            "%s has no row for %s. They count as holding nothing. A row with only a case's name says so.",
            marked.table,
            format_list(bare),
        )
        marks |= dict.fromkeys(bare, (Marks((), mark_files.NO_ENDS), marked.table))
    elif bare and len(files := set(marked.files.values())) == 1 and marked.task == "detect" and len(marks) > 1:
        log.warning("%s does not list %s. They are left out.", *files, format_list(bare))
    elif bare:
        where = next(iter(marked.files.values()), images[bare[0]][0])
        lack = f"{where}: gives no class for" if marked.task == "classify" else f"{where.parent}: holds no label for"
        faults.append(f"{lack} {format_list(bare, 20)}. Add them, or move those images away.")
    return {
        name: Case(name, images[name], marks[name][1], marks=marks[name][0]) for name in sorted(images) if name in marks
    }


def _require_no_outlines(data: Path) -> None:
    """Where masks are wanted and a COCO file is all there is, say that its polygons cannot serve."""
    if not data.is_dir():
        return
    folders = [data, *(path for path in subfolders(data) if path.name.lower() in _LABELS)]
    files = [path for folder in folders for path in sorted(folder.glob("[!.]*.json"))]
    pair = image_and_label_folders(data)
    if files and not (pair and (image_files(pair[1]) or subfolders(pair[1]))) and not _has_masks(data):
        for path in filter(_is_coco, files):
            in_coco(path, only_boxes=True)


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
