"""Read points and bounding boxes from CSV tables, Pascal VOC and COCO."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel, FiniteFloat

from segwright.data.annotations import BoundingBoxes, Points
from segwright.data.table import Table, read_table
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.storage.text import read_json_as, read_text
from segwright.volumes.box import Array
from segwright.volumes.formats.names import stem
from segwright.volumes.outlines.coco import list_segmentations

CASE_COLUMNS = ("case", "image", "filename", "file", "image_id")
MISSING_CELLS = ("", "na", "n/a", "nan", "null", "#n/a", "?")
_CLASS_COLUMNS = ("class", "label", "name", "category", "class_name", "type")
_SCORE_COLUMNS = ("score", "confidence", "conf")
_KEY_COLUMN = re.compile(r"[xy](_?min|_?max|[012])?(_?\(\w+\))?|axis_\d|case|image|filename")
_MAX_XML_BYTES = 2**26


class _Row(NamedTuple):
    """One point or box as read from its file, with corners in the order (z, y, x)."""

    name: str
    low: Sequence[float]
    high: Sequence[float]
    source: str
    score: float = 1


def case_name(cell: str) -> str:
    """Return the case that a cell refers to by its name or by a path."""
    return stem(Path(PureWindowsPath(cell).name))


def parse_class(cell: str) -> str:
    """Return the class name in a cell, without the decimals that a spreadsheet may add to a number."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def open_annotation_table(path: Path) -> Table:
    """Return the table in a file of points or boxes."""
    table = read_table(path, _KEY_COLUMN.fullmatch)
    if table is None:
        raise InputError(
            f"{path}: its header, row 1, '{read_text(path).strip().splitlines()[0][:80]}', is not known. "
            "Name the columns case, x and y, or case, class, x0, y0, x1 and y1."
        )
    return table


def has_box_columns(table: Table) -> bool:
    """Return whether the table's columns are those of boxes, and not of points."""
    return any(re.fullmatch(r"x(_?min|_?max|[012])", name) for name in table.columns)


def read_annotations(table: Table, *, case: str | None = None) -> dict[str, Points | BoundingBoxes]:
    """Return the points or boxes of each case. If `case` is set, the table needs no case column."""
    are_boxes = has_box_columns(table)
    sizes = {"width", "w", "vertex_index"}.intersection(table.columns)
    if not are_boxes and sizes and ("height" in table.columns or sizes != {"width"}):
        remedy = "Give boxes by their corners, x0, y0, x1 and y1, or remove that column."
        raise InputError(f"{table.where} holds {min(sizes)}, so its rows do not seem to be points. {remedy}")
    low_columns, high_columns = _find_corner_columns(table)
    positions = {column: read_numbers(table, column) for column in low_columns + high_columns}
    cases = first_column(table, CASE_COLUMNS)
    if cases is None and case is None:
        raise InputError(f"{table.where} holds {format_list(table.columns, 12)}, but no column named case. Add one.")
    classes = first_column(table, _CLASS_COLUMNS) if are_boxes else None
    _check_other_columns(table, positions, lacks_classes=are_boxes and classes is None)
    scores = read_numbers(table, next((name for name in _SCORE_COLUMNS if name in table.columns), "score"))

    rows: dict[str, list[_Row]] = {case: []} if case else {}
    for number in table.rows:
        where = f"{table.path}, row {number}"
        listed = cases[number] if cases else ""
        if case and listed and case not in (listed, case_name(listed)):
            raise InputError(f"{where}: is for the case {listed}, but the file is that of {case}. Move the row.")
        case_rows = rows.setdefault(case or listed, [])
        missing = [column for column, cells in positions.items() if number not in cells]
        if not (case or listed):
            missing = ["case"]
        elif len(missing) == len(positions):
            continue  # a case with no objects
        if classes and classes[number].lower() in MISSING_CELLS:
            missing.append("class")
        if scores and number not in scores:
            missing.append("score")
        if missing:
            raise InputError(f"{where}: has no {missing[0]}. Fill it in, or remove the row.")
        name = parse_class(classes[number]) if classes else "object"
        low = [positions[column][number] for column in low_columns]
        high = [positions[column][number] for column in high_columns]
        case_rows.append(_Row(name, low, high, where, scores.get(number, 1)))
    return {name: _make_boxes(found) if are_boxes else _make_points(found) for name, found in rows.items()}


def first_column(table: Table, names: Iterable[str]) -> dict[int, str] | None:
    """Return the cells, by row, of the first of these columns that the table has."""
    return next((table.column(name) for name in names if name in table.columns), None)


def read_numbers(table: Table, column: str) -> dict[int, float]:
    """Return the number in each filled cell, by row. A comma is a decimal point unless it may separate thousands."""
    cells = {number: cell.replace("\u2212", "-") for number, cell in (table.column(column) or {}).items() if cell}
    commas = [cell for row in table.rows.values() for cell in row if re.fullmatch(r"-?\d+,\d+", cell)]
    is_decimal = any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    numbers = {}
    for number, cell in cells.items():
        numbers[number] = _parse_number(cell.replace(",", ".") if is_decimal else cell)
        if not math.isfinite(numbers[number]):
            raise InputError(f"{table.path}, row {number}: {column} is {cell[:40]!r}. Write a plain number: 1250.5.")
    return numbers


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _make_boxes(rows: Sequence[_Row]) -> BoundingBoxes:
    """Return the rows as boxes, without the boxes that have no area."""
    if not rows:
        return BoundingBoxes()
    names, _, _, sources, scores = zip(*rows, strict=True)
    corners = _stack_corners(rows)
    sides = np.diff(corners, axis=1)[:, 0].min(1)
    thinnest = sources[sides.argmin()]
    if sides.min() < 0:
        raise InputError(f"{thinnest}: the box ends before it begins. Give its low corner, then its high one.")
    if sides.min() == 0:
        log.warning("%s: the box has no area, and is left out.", thinnest)
    return BoundingBoxes(names, corners, sources, scores).select(sides > 0)


def _make_points(rows: Sequence[_Row]) -> Points:
    return Points(("",) * len(rows), _stack_corners(rows), tuple(row.source for row in rows)) if rows else Points()


def _stack_corners(rows: Sequence[_Row]) -> Array:
    first_sources: dict[object, str] = {}
    for row in rows:
        if first_sources.setdefault((row.name, *row.low, *row.high), row.source) != row.source:
            log.warning("%s: repeats an earlier one, and counts again. If that is a mistake, remove it.", row.source)
            break
    return np.array([(row.low, row.high) for row in rows], float)


def _check_other_columns(table: Table, positions: Collection[str], *, lacks_classes: bool) -> None:
    known = {"", "index", *positions, *CASE_COLUMNS, *_CLASS_COLUMNS, *_SCORE_COLUMNS}
    others = [name for name in table.columns if name not in known]
    where = f"{table.path}, row {table.header_row}"
    for name in others:
        if lacks_classes and any(cell[:1].isalpha() for cell in (table.column(name) or {}).values()):
            raise InputError(f"{where}: the column {name} is not known. Name it class if it holds those, or remove it.")
    if others:
        log.warning("%s: these columns are not known, and are passed over: %s.", where, format_list(others))


def _find_corner_columns(table: Table) -> tuple[list[str], list[str]]:
    """Return the columns of the low corner and of the high corner, each in the order (z, y, x)."""
    by_plain_name = {re.sub(r"_?\(px\)|_px", "", name): name for name in reversed(table.columns)}

    def find(*suffixes: str) -> list[str]:
        by_axis = ([axis + suffix for suffix in suffixes if axis + suffix in by_plain_name] for axis in "zyx")
        return [by_plain_name[names[0]] for names in by_axis if names]

    if not has_box_columns(table):
        low = high = find("") or sorted(name for name in table.columns if re.fullmatch(r"axis_\d", name))
    elif "x2" in table.columns and "x0" not in table.columns:
        low = find("1")
        high = find("2")
    else:
        low = find("0", "min", "_min")
        high = find("1", "max", "_max")
    if len(low) != len(high) or [name[0] for name in low[-2:]] not in (["y", "x"], ["a", "a"]):
        wanted = "x0, y0, x1 and y1" if has_box_columns(table) else "x and y, in pixels"
        raise InputError(f"{table.where} holds {format_list(table.columns, 12)}. It needs the columns {wanted}.")
    return low, high


def read_voc(path: Path, *, refuse_outlines: bool, as_written: bool = False) -> BoundingBoxes:
    """Return one image's boxes, with VOC's 1-based corners kept if `as_written`. Outlines are dropped or refused."""
    if path.stat().st_size > _MAX_XML_BYTES:
        raise InputError(f"{path}: is past the limit of {_MAX_XML_BYTES:,} bytes. Check that it is Pascal VOC.")
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: is not valid XML ({error}). Export it again.") from error
    if root.tag != "annotation":
        raise InputError(f"{path}: is not Pascal VOC, which begins with <annotation>. Export it in that form.")
    rows: list[_Row] = []
    difficult = set()
    for number, item in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        if refuse_outlines and item.find("polygon") is not None:
            raise InputError(
                f"{where}: is outlined by a polygon, and Segwright reads only the boxes of such files. To segment, "
                "draw them into masks, and put those in labels/. To learn just the boxes, give --task detect."
            )
        name = (item.findtext("name") or "").strip()
        first = [_parse_number(item.findtext(f"bndbox/{axis}min") or "") for axis in "yx"]
        last = [_parse_number(item.findtext(f"bndbox/{axis}max") or "") for axis in "yx"]
        if not name or not np.isfinite([first, last]).all():
            raise InputError(f"{where}: needs a name, and numbers for xmin, ymin, xmax and ymax. Correct it.")
        if (item.findtext("difficult") or "").strip().lower() in ("1", "true"):
            difficult.add(where)
        # VOC counts pixels from 1 and includes both ends, so its 11 to 14 becomes 10 to 14.
        is_click = first == last  # a click has no area, and is dropped later
        low = first if is_click or as_written else [edge - 1 if edge >= 1 else edge for edge in first]
        rows.append(_Row(name, low, last, where))
    boxes = _make_boxes(rows)
    sides = [(root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")]
    size = tuple(int(side) if side.isdecimal() else 0 for side in sides)
    return replace(boxes, image_size=size, difficult=tuple(source in difficult for source in boxes.sources))


class _Image(BaseModel, defer_build=True):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(BaseModel, defer_build=True):
    id: int | str
    name: str


class _Annotation(BaseModel, defer_build=True):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | tuple[()] | None = None
    iscrowd: bool | None = False


class _Coco(BaseModel, defer_build=True):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def has_coco_outlines(path: Path) -> bool:
    """Return whether a COCO file outlines some object by more than its box."""
    return any(not _is_at_most_a_box(segmentation) for segmentation in list_segmentations(path))


def read_coco(path: Path) -> dict[str, BoundingBoxes]:
    """Return the boxes of each image."""
    coco: _Coco = read_json_as(path, _Coco, "Use COCO's keys.")
    names = {str(image.id): case_name(image.file_name) for image in coco.images}
    classes = {str(category.id): category.name for category in coco.categories}
    if len(set(names.values())) < len(coco.images):
        raise InputError(f"{path}: two of its images have one id or one name. Give each its own.")
    if len(classes) < len({(str(category.id), category.name) for category in coco.categories}):
        raise InputError(f"{path}: two of its categories have one id. Give each its own.")
    rows: dict[str, list[_Row]] = {name: [] for name in names.values()}
    crowds: dict[str, list[_Row]] = {name: [] for name in names.values()}
    for number, item in enumerate(coco.annotations, 1):
        where = f"{path}, annotation {number}"
        if str(item.image_id) not in names or str(item.category_id) not in classes:
            raise InputError(f"{where}: its image_id or its category_id is not listed. Correct it.")
        if not item.bbox:
            raise InputError(f"{where}: has no bbox. Add it.")
        if item.iscrowd:
            log.info("%s: is a crowd. It does not train, and what is predicted within it is not scored.", where)
        x, y, width, height = item.bbox
        row = _Row(classes[str(item.category_id)], (y, x), (y + height, x + width), where)
        (crowds if item.iscrowd else rows)[names[str(item.image_id)]].append(row)
    sizes = {names[str(image.id)]: (image.width or 0, image.height or 0) for image in coco.images}
    return {
        name: replace(_make_boxes(kept), image_size=sizes[name], crowds=_make_boxes(crowds[name]))
        for name, kept in rows.items()
    }


def _is_at_most_a_box(polygons: Any) -> bool:
    """Return whether polygons (x, y, x, y, ...) are empty or an axis-aligned rectangle, as many programs write."""
    try:
        points = np.array(polygons, float).reshape(-1, 2)
    except (TypeError, ValueError):  # a run-length mask, or several polygons of different lengths
        return False
    corners = np.unique(points, axis=0)
    return len(corners) != 3 and all(len(np.unique(along)) <= 2 for along in corners.T)
