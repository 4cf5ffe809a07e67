"""Read bounding boxes from Pascal VOC and COCO files."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel, FiniteFloat

from segwright.data.annotations import BoundingBoxes
from segwright.data.description import read_json_as
from segwright.data.layouts.annotation_tables import Row, case_name, make_boxes, parse_number
from segwright.errors import InputError

_MOST_XML_BYTES = 2**26
_SAVE_AS_MASKS = "To segment, draw them into masks, and put those in labels/."
log = logging.getLogger(__name__)


def read_voc(path: Path, *, refuse_outlines: bool, as_written: bool = False) -> BoundingBoxes:
    """Return the boxes of one image, with no corner moved if `as_written`. Outlines are lost, or refused."""
    root = _parse_voc(path)
    rows: list[Row] = []
    difficult = set()
    for number, item in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        if refuse_outlines and item.find("polygon") is not None:
            raise _outline_error(where, "a polygon")
        name = (item.findtext("name") or "").strip()
        first = [parse_number(item.findtext(f"bndbox/{axis}min") or "") for axis in "yx"]
        last = [parse_number(item.findtext(f"bndbox/{axis}max") or "") for axis in "yx"]
        if not name or not np.isfinite([first, last]).all():
            raise InputError(f"{where}: needs a name, and numbers for xmin, ymin, xmax and ymax. Correct it.")
        if (item.findtext("difficult") or "").strip().lower() in ("1", "true"):
            difficult.add(where)
        # VOC counts pixels from 1, and includes both ends: 11 to 14 is our 10 to 14.
        is_click = first == last  # which is left out, as having no area
        low = first if is_click or as_written else [edge - 1 if edge >= 1 else edge for edge in first]
        rows.append(Row(name, low, last, where))
    boxes = make_boxes(rows)
    sides = [(root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")]
    size = tuple(int(side) if side.isdecimal() else 0 for side in sides)
    return replace(boxes, image_size=size, difficult=tuple(source in difficult for source in boxes.sources))


def _parse_voc(path: Path) -> ElementTree.Element:
    if path.stat().st_size > _MOST_XML_BYTES:
        raise InputError(f"{path}: is past the limit of {_MOST_XML_BYTES:,} bytes. Check that it is Pascal VOC.")
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: is not valid XML ({error}). Export it again.") from error
    if root.tag != "annotation":
        raise InputError(f"{path}: is not Pascal VOC, which begins with <annotation>. Export it in that form.")
    return root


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
    segmentation: Any = None


class _Coco(BaseModel, defer_build=True):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def read_coco(path: Path, *, refuse_outlines: bool) -> dict[str, BoundingBoxes]:
    """Return the boxes of each image. With `refuse_outlines`, a file that also outlines its objects is refused."""
    coco: _Coco = read_json_as(path, _Coco, "Use COCO's keys.")
    names = {str(image.id): case_name(image.file_name) for image in coco.images}
    classes = {str(category.id): category.name for category in coco.categories}
    if len(set(names.values())) < len(coco.images):
        raise InputError(f"{path}: two of its images have one id or one name. Give each its own.")
    if len(classes) < len({(str(category.id), category.name) for category in coco.categories}):
        raise InputError(f"{path}: two of its categories have one id. Give each its own.")
    rows: dict[str, list[Row]] = {name: [] for name in names.values()}
    crowds: dict[str, list[Row]] = {name: [] for name in names.values()}
    for number, item in enumerate(coco.annotations, 1):
        where = f"{path}, annotation {number}"
        if str(item.image_id) not in names or str(item.category_id) not in classes:
            raise InputError(f"{where}: its image_id or its category_id is not listed. Correct it.")
        if not item.bbox:
            raise InputError(f"{where}: has no bbox, and only boxes are read from COCO. Add it. {_SAVE_AS_MASKS}")
        if refuse_outlines and not item.iscrowd and item.segmentation and not _is_at_most_a_box(item.segmentation):
            raise _outline_error(where, "a run-length mask" if isinstance(item.segmentation, dict) else "a polygon")
        if item.iscrowd:
            log.info("%s: is a crowd. It does not train, and what is predicted within it is not scored.", where)
        x, y, width, height = item.bbox
        row = Row(classes[str(item.category_id)], (y, x), (y + height, x + width), where)
        (crowds if item.iscrowd else rows)[names[str(item.image_id)]].append(row)
    sizes = {names[str(image.id)]: (image.width or 0, image.height or 0) for image in coco.images}
    return {
        name: replace(make_boxes(kept), image_size=sizes[name], crowds=make_boxes(crowds[name]))
        for name, kept in rows.items()
    }


def _is_at_most_a_box(polygons: Any) -> bool:
    """Return whether polygons, each x, y, x, y, ..., are none or one upright rectangle, as many programs write."""
    try:
        points = np.array(polygons, float).reshape(-1, 2)
    except (TypeError, ValueError):  # a run-length mask, or several polygons of different lengths
        return False
    corners = np.unique(points, axis=0)
    return len(corners) != 3 and all(len(np.unique(along)) <= 2 for along in corners.T)


def _outline_error(where: str, kind: str) -> InputError:
    return InputError(
        f"{where}: is outlined by {kind}, and Segwright reads only the boxes of such files. {_SAVE_AS_MASKS} "
        "To learn just the boxes, give --task detect."
    )
