"""Reading points and boxes: tables, Pascal VOC and COCO."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from segwright.datasets.marks import Marks
from segwright.datasets.table import Table, read_table
from segwright.errors import InputError, some
from segwright.storage.text import read_json, read_text
from segwright.volumes.formats.names import stem

CASE = ("case", "image", "filename", "file", "image_id")
CLASS = ("class", "label", "name", "category", "class_name", "type")
_SCORE = ("score", "confidence", "conf")
_SIZES = {"width", "w", "vertex_index"}
_LOW, _HIGH = ("{}0", "{}min", "{}_min"), ("{}1", "{}max", "{}_max")
NO_ENDS = np.zeros((0, 2, 2))
UNKNOWN = ("", "na", "n/a", "nan", "null", "#n/a", "?")
_UNNAMED = "object"
_MOST_XML_BYTES = 2**26
_Row = tuple[str, Sequence[float], Sequence[float], str, float]
"""The class, the low and the high corner in the order (z, y, x), where it stands, and its score."""

log = logging.getLogger(__name__)


def case_name(cell: str) -> str:
    """From a name or a path."""
    return stem(Path(PureWindowsPath(cell).name))


def opened_table(path: Path) -> Table:
    is_key = re.compile(r"[xy](_?min|_?max|[012])?(_?\(\w+\))?|axis_\d|case|image|filename").fullmatch
    if (table := read_table(path, is_key)) is None:
        first = f"row 1, '{read_text(path).strip().splitlines()[0][:80]}'"
        raise InputError(
            f"{path}: its header, {first}, is not known. "
            "Name the columns case, x and y, or case, class, x0, y0, x1 and y1."
        )
    return table


def holds_boxes(table: Table) -> bool:
    return any(re.fullmatch(r"x(_?min|_?max|[012])", name) for name in table.columns)


def in_table(table: Table, *, case: str | None = None) -> dict[str, Marks]:
    """Points or boxes, by case. A table that serves one `case` needs no column for it."""
    if (
        not holds_boxes(table)
        and (odd := _SIZES.intersection(table.columns))
        and ("height" in table.columns or odd != {"width"})
    ):
        raise InputError(
            f"{table.path}: its header, row {table.header_row}, holds {min(odd)}, so its rows seem to be no points. "
            "Give boxes by their corners, x0, y0, x1 and y1, or remove that column."
        )
    ends, used = _corners(table)
    cases, classes = first_column(table, CASE), first_column(table, CLASS if holds_boxes(table) else ())
    if cases is None and case is None:
        raise InputError(
            f"{table.path}: has no column named case. "
            f"Its header, row {table.header_row}, holds {some(table.columns, 12)}."
        )
    if others := [name for name in table.columns if name and name not in (*used, *CASE, *CLASS, *_SCORE, "index")]:
        if (
            holds_boxes(table)
            and classes is None
            and (words := [n for n in others if any(map(_is_word, (table.column(n) or {}).values()))])
        ):
            raise InputError(
                f"{table.path}, row {table.header_row}: the column {words[0]} is not known. "
                "If it holds the classes, name it class; otherwise remove it."
            )
        log.warning(
            "%s, row %d: these columns are not known, and are passed over: %s.",
            table.path,
            table.header_row,
            some(others),
        )
    rows: dict[str, list[_Row]] = defaultdict(list)
    scores = numbers(table, next((name for name in _SCORE if name in table.columns), "score"))
    for number in table.rows:
        where, name = f"{table.path}, row {number}", case or (cases or {})[number]
        if case and cases and case not in (cases[number] or case, case_name(cases[number] or case)):
            raise InputError(f"{where}: is for the case {cases[number]}, but the file is that of {case}. Move the row.")
        if not name or (classes and classes[number].lower() in UNKNOWN and number in ends):
            raise InputError(f"{where}: has no {'class' if name else 'case'}. Fill it in, or remove the row.")
        if scores and number in ends and number not in scores:
            raise InputError(f"{where}: has no score. Fill it in, or remove the row.")
        rows[name] += (
            [(as_class(classes[number]) if classes else _UNNAMED, *ends[number], where, scores.get(number, 1))]
            if number in ends
            else []
        )
    return {name: _gathered(own, boxes=holds_boxes(table)) for name, own in rows.items()} or (
        {case: _gathered([])} if case else {}
    )


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha()


def as_class(cell: str) -> str:
    """A table of numbers may be saved with decimals."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def first_column(table: Table, names: Iterable[str]) -> dict[int, str] | None:
    return next((table.column(name) for name in names if name in table.columns), None)


def numbers(table: Table, column: str) -> dict[int, float]:
    """Those of the cells that are filled. A decimal comma is taken where it cannot group thousands."""
    cells = {number: cell.replace("\u2212", "-") for number, cell in (table.column(column) or {}).items() if cell}
    commas = [cell for row in table.rows.values() for cell in row if re.fullmatch(r"-?\d+,\d+", cell)]
    is_decimal = any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    found = {}
    for number, cell in cells.items():
        try:
            found[number] = float(cell.replace(",", ".") if is_decimal else cell)
        except ValueError:
            found[number] = math.nan
        if not math.isfinite(found[number]):
            raise InputError(
                f"{table.path}, row {number}: {column} is {cell[:40]!r}. Write a plain number, such as 1250.5."
            )
    return found


def in_voc(path: Path) -> Marks:
    """Its corners are taken as they stand."""
    if path.stat().st_size > _MOST_XML_BYTES:
        raise InputError(f"{path}: is past the limit of {_MOST_XML_BYTES:,} bytes. Check that it is Pascal VOC.")
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: is not valid XML ({error}). Export it again.") from error
    if root.tag != "annotation":
        raise InputError(f"{path}: is not Pascal VOC, which begins with <annotation>. Export it in that form.")
    rows: list[_Row] = []
    for number, item in enumerate(root.findall("object"), 1):
        where, name = f"{path}, object {number}", (item.findtext("name") or "").strip()
        try:
            low, high = (
                [float(item.findtext(f"bndbox/{axis}{end}") or "nan") for axis in "yx"] for end in ("min", "max")
            )
        except ValueError:
            low = high = [math.nan]
        if not name or not np.isfinite([low, high]).all():
            raise InputError(f"{where}: needs a name, and numbers for xmin, ymin, xmax and ymax. Correct it.")
        rows.append((name, low, high, where, 1))
    stated = ((root.findtext(f"size/{side}") or "").strip() for side in ("width", "height"))
    return replace(_gathered(rows), drawn_on=tuple(int(text) if text.isdecimal() else 0 for text in stated))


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
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Coco(BaseModel, defer_build=True):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def in_coco(path: Path) -> dict[str, Marks]:
    try:
        coco = _Coco.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ", ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in first["loc"][:3])
        raise InputError(f"{path}: {where}: {first['msg']}. Use COCO's keys.") from error
    names, classes = (
        {str(i.id): case_name(i.file_name) for i in coco.images},
        {str(c.id): c.name for c in coco.categories},
    )
    if len(set(names.values())) < len(coco.images):
        raise InputError(f"{path}: two of its images have one id or one name. Give each its own.")
    rows: dict[str, list[_Row]] = {name: [] for name in names.values()}
    for number, item in enumerate(coco.annotations, 1):
        where, (x, y, width, height) = f"{path}, annotation {number}", item.bbox
        if str(item.image_id) not in names or str(item.category_id) not in classes:
            raise InputError(f"{where}: its image_id or its category_id is not listed. Correct it.")
        if item.iscrowd:
            log.warning("%s: is a crowd, and is left out.", where)
        else:
            rows[names[str(item.image_id)]].append(
                (classes[str(item.category_id)], (y, x), (y + height, x + width), where, 1)
            )
    stated = {names[str(image.id)]: (image.width or 0, image.height or 0) for image in coco.images}
    return {name: replace(_gathered(own), drawn_on=stated[name]) for name, own in rows.items()}


def _corners(table: Table) -> tuple[dict[int, tuple[list[float], list[float]]], list[str]]:
    """For each row that has any, and the columns that were read."""

    def named(forms: Iterable[str]) -> list[str]:
        found = (
            [c for form in forms for c in table.columns if re.sub(r"_?\(px\)|_px", "", c) == form.format(a)]
            for a in "zyx"
        )
        return [columns[0] for columns in found if columns]

    if not holds_boxes(table):
        sides = [named(["{}"]) or sorted(name for name in table.columns if re.fullmatch(r"axis_\d", name))] * 2
    elif "x2" in table.columns and "x0" not in table.columns:
        sides = [named(["{}1"]), named(["{}2"])]
    else:
        sides = [named(_LOW), named(_HIGH)]
    if len(sides[0]) != len(sides[1]) or [name[0] for name in sides[0][-2:]] not in (["y", "x"], ["a", "a"]):
        wanted = "x0, y0, x1 and y1" if holds_boxes(table) else "x and y, in pixels"
        raise InputError(
            f"{table.path}: its header, row {table.header_row}, holds {some(table.columns, 12)}. "
            f"It needs the columns {wanted}."
        )
    values, ends = {name: numbers(table, name) for side in sides for name in side}, {}
    for number in table.rows:
        if len(lacking := [name for name, cells in values.items() if number not in cells]) == len(values):
            continue  # a case with nothing in it
        if lacking:
            raise InputError(f"{table.path}, row {number}: has no {lacking[0]}. Fill it in, or remove the row.")
        ends[number] = [values[name][number] for name in sides[0]], [values[name][number] for name in sides[1]]
    return ends, list(values)


def _gathered(rows: Sequence[_Row], *, boxes: bool = True) -> Marks:
    if not rows:
        return Marks((), NO_ENDS)
    names, lows, highs, sources, scores = zip(*rows, strict=True)
    marks = Marks(
        names if boxes else ("",) * len(rows), np.stack([lows, highs], 1).astype(float), sources, scores=scores
    )
    first: dict[object, str] = {}
    if twice := [row[3] for row in rows if first.setdefault((row[0], *row[1], *row[2]), row[3]) != row[3]]:
        log.warning("%s: repeats an earlier mark, and counts again. If that is a mistake, remove it.", twice[0])
    sides = np.diff(marks.ends, axis=1)[:, 0].min(1)
    if (sides < 0).any():
        raise InputError(
            f"{sources[sides.argmin()]}: the box ends before it begins. Give its low corner, then its high one."
        )
    if boxes and not sides.all():
        log.warning("%s: the box has no area, and is left out.", sources[sides.argmin()])
    return marks.only(sides > 0) if boxes else marks
