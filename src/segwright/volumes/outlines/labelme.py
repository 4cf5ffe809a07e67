"""LabelMe's JSON. Pillow draws its shapes, as in LabelMe's own export, so the pixels under an edge are inside."""

import base64
import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from segwright.storage.text import read_json
from segwright.volumes.box import Array, Box
from segwright.volumes.outlines.drawing import (
    MAX_FILE_BYTES,
    Area,
    Drawing,
    Outline,
    blame,
    enclose_points,
    no_area_error,
    parse_points,
)

_POINT_COUNTS = {"rectangle": 2, "circle": 2, "mask": 2, "oriented_rectangle": 4}


def read(path: Path) -> Drawing:
    """Return the shapes. Those of one label and `group_id` are one object, and `_background_` erases earlier ones."""
    content = read_json(path, MAX_FILE_BYTES)
    with blame(path):
        shapes = list(content["shapes"])
        size = (int(content["imageHeight"]), int(content["imageWidth"])) if content.get("imageHeight") else None
    outlines: list[Outline] = []
    for number, shape in enumerate(shapes, 1):
        where = f"{path}, shape {number}"
        with blame(where):
            name = str(shape["label"]).strip()
            key = "" if shape.get("group_id") is None else f"{name} {shape['group_id']}"
            outline = Outline(where, [_read_area(shape, where)], name, key)
        if name == "_background_":
            outlines = [_erase(earlier, outline) for earlier in outlines]
        else:
            outlines.append(replace(outline, name="", role="ignored") if name == "__ignore__" else outline)
    return Drawing(outlines, size)


def _erase(outline: Outline, eraser: Outline) -> Outline:
    if not all((outline.box & eraser.box).shape):
        return outline
    return replace(outline, areas=[Area(outline.box, lambda box: outline.fill(box) & ~eraser.fill(box))])


def _read_area(shape: Any, where: str) -> Area:
    kind = shape.get("shape_type") or "polygon"
    if kind != "polygon" and kind not in _POINT_COUNTS:
        raise no_area_error(where, kind)
    points = parse_points(shape["points"])
    if len(points) != _POINT_COUNTS.get(kind, max(len(points), 3)):
        raise ValueError(f"a {kind} cannot have {len(points)} point(s)")
    if kind == "mask":
        inside = np.array(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")) > 0
        whole = Box.of(inside.shape, tuple(points[0].astype(int).tolist()))
        return Area(whole, lambda box: inside[box.within(whole).slices])
    if kind == "circle":
        points = points[0] + np.linalg.norm(points[1] - points[0]) * np.array([[-1], [1]])
    if kind == "rectangle":
        points = np.sort(points, 0)
    return Area(enclose_points(points).grown(1), partial(_draw, kind, np.trunc(points)))


def _draw(kind: str, points: Array, box: Box) -> Array:
    picture = Image.new("L", (box.shape[1], box.shape[0]))
    pen = ImageDraw.Draw(picture)
    draw = pen.ellipse if kind == "circle" else pen.rectangle if kind == "rectangle" else pen.polygon
    draw((points - box.start)[:, ::-1].ravel().tolist(), fill=1, outline=1)
    return np.array(picture, bool)
