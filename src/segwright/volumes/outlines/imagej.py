"""ImageJ's ROIs: a `.roi` file, a folder of them, or a `RoiSet.zip`. Their coordinates are the pixels' corners."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy

from segwright.errors import InputError, require_extra
from segwright.volumes.box import Array, Box
from segwright.volumes.contours import trace_rings
from segwright.volumes.outlines.drawing import (
    MAX_FILE_BYTES,
    Area,
    Drawing,
    Outline,
    Patch,
    Plane,
    blame,
    drop_repeated_keys,
    make_polygon,
    no_area_error,
)

if TYPE_CHECKING:
    from roifile import ImagejRoi

_AUTOMATIC_NAME = re.compile(r"(?:(\d{4,})-)?\d{4,}-\d{4,}(?:-\d{1,3})*|F\d+-C\d+|[0-9a-f]{8}-[0-9a-f-]{27}")
# ImageJ tells equal names apart by `-1`. Other numbers may name a class, as in `Gleason 3`.
_COUNTED_NAME = re.compile(r"(.+)-\d+|(.*(?:cell|nucleus|neuron|object|roi)|)[_ #]?\d+", re.IGNORECASE)
_MOVE_TO = 0
_LINE_TO = 1
_CLOSE = 4
_MAX_SHORT = 2**15 - 1
_POINTS_PER_SPLINE_SEGMENT = 32


def read(path: Path) -> Drawing:
    """Return an outline for each ROI. Its name is its class, without a number that only counts the ROIs."""
    require_extra("imagej", f"{path}: reading ImageJ's ROIs", "roifile")
    from roifile import ImagejRoi

    outlines = []
    for where, content in _list_contents(path):
        with blame(where):
            roi = ImagejRoi.frombytes(content)
            automatic = _AUTOMATIC_NAME.fullmatch(roi.name)
            page = roi.position or (int(automatic[1] or 0) if automatic else 0)
            plane = Plane(*(number - 1 if number > 0 else None for number in (roi.z_position, roi.t_position, page)))
            group = f"group {roi.group}" if roi.group else ""
            name = "" if automatic else roi.name.strip()
            outlines.append(Outline(where, [_read_area(roi, where)], group, name, plane))
    return Drawing(drop_repeated_keys(_name_classes(outlines)))


def _list_contents(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.suffix.lower() != ".zip":
        for file in sorted(path.glob("[!.]*.[rR][oO][iI]")) if path.is_dir() else [path]:
            with blame(file), file.open("rb") as stream:
                yield str(file), stream.read(MAX_FILE_BYTES)
        return
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [each for each in archive.infolist() if re.search(r"(^|/)[^./][^/]*\.roi$", each.filename, re.I)]
            if sum(entry.file_size for entry in entries) > MAX_FILE_BYTES:
                raise InputError(f"{path}: its ROIs are past the limit of {MAX_FILE_BYTES:,} bytes. Check the file.")
            yield from ((f"{path}, {entry.filename}", archive.read(entry)) for entry in entries)
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: cannot be unpacked ({error}). Save it again from the ROI Manager.") from error


def _name_classes(outlines: list[Outline]) -> list[Outline]:
    """Take the classes from the ROIs' names, which are the keys. A name that a plane has twice counts nothing."""
    counts = Counter((outline.key, outline.plane) for outline in outlines)
    shared = {_strip_count(key) for (key, _), count in counts.items() if count > 1 and _strip_count(key) != key}
    named = []
    for outline in outlines:
        name = outline.key if _strip_count(outline.key) in shared else _strip_count(outline.key)
        named.append(replace(outline, name=name or outline.name))
    return named


def _strip_count(name: str) -> str:
    match = _COUNTED_NAME.fullmatch(name)
    return (match[1] or match[2]).strip() if match else name


def _read_area(roi: "ImagejRoi", where: str) -> Area:
    kind = roi.subtype.name if roi.subtype.name in ("TEXT", "IMAGE") else roi.roitype.name
    if roi.composite:
        try:
            return make_polygon(list(roi.coordinates(multi=True)))
        except RuntimeError as error:  # also for curves
            remedy = "In ImageJ, use Edit > Selection > Create Mask, and then Create Selection."
            raise InputError(f"{where}: is a composite that is not made of straight lines. {remedy}") from error
    if kind in ("RECT", "OVAL"):
        box = Box((roi.top, roi.left), (roi.bottom, roi.right))
        diameters = box.shape if kind == "OVAL" else np.minimum(box.shape, max(roi.rounded_rect_arc_size, 1))
        return Area(box, partial(_fill_rounded, box, np.divide(diameters, 2)))
    if kind not in ("POLYGON", "FREEHAND", "TRACED"):
        raise no_area_error(where, kind.lower())
    points = np.array(roi.coordinates(), float)
    return make_polygon([_fit_spline(points) if roi.options & roi.options.SPLINE_FIT else points])


def _fill_rounded(whole: Box, radii: Array, box: Box) -> Array:
    """Return a part of a rectangle whose corners are quarters of an ellipse."""
    terms = []
    for span, length, radius in zip(box.within(whole).slices, whole.shape, radii, strict=True):
        from_middle = np.abs(np.arange(span.start, span.stop) + 0.5 - length / 2)
        terms.append((np.maximum(from_middle - length / 2 + radius, 0) / radius) ** 2)
    return np.add.outer(*terms) <= 1


def _fit_spline(points: Array) -> Array:
    """Return the closed curve that ImageJ shows for a fitted polygon, of which it stores only the nodes."""
    nodes = np.vstack([points, points[0]])
    steps = np.sqrt(np.linalg.norm(np.diff(nodes, axis=0), axis=1)).clip(1e-3)
    knots = np.insert(steps.cumsum(), 0, 0)
    curve = scipy.interpolate.CubicSpline(knots, nodes, bc_type="periodic")
    return curve(np.linspace(0, knots[-1], _POINTS_PER_SPLINE_SEGMENT * len(points)))


def write(path: Path, patches: Iterable[Patch]) -> None:
    """Write a ROI for each patch, named `CLASS-NUMBER`, or by its number alone."""
    with zipfile.ZipFile(path, "w") as archive:
        for count, patch in enumerate(patches, 1):
            roi = _make_roi(patch)
            roi.name = "-".join(filter(None, [patch.name, str(patch.number or count)]))
            place = f" ({roi.position})" if roi.position else ""
            entry = zipfile.ZipInfo(re.sub(r'[/\\:*?"<>|\x00-\x1f]|^\.', "_", roi.name) + f"{place}.roi")
            archive.writestr(entry, roi.tobytes(), zipfile.ZIP_DEFLATED)


def _make_roi(patch: Patch) -> "ImagejRoi":
    from roifile import ROI_TYPE, ImagejRoi

    rings = [(ring + patch.corner)[:, ::-1] for piece in trace_rings(patch.inside) for ring in piece]
    points = np.concatenate(rings)
    roi = ImagejRoi()
    roi.left, roi.top = points.min(0).tolist()
    roi.right, roi.bottom = points.max(0).tolist()
    roi.z_position, roi.t_position, roi.position = (0 if number is None else number + 1 for number in patch.plane)
    if len(rings) == 1 and max(points.max(), len(points)) <= _MAX_SHORT:
        roi.roitype = ROI_TYPE.TRACED
        roi.n_coordinates = len(points)
        roi.integer_coordinates = points - points.min(0)
        return roi
    steps = [np.append(np.column_stack([np.full(len(ring), _LINE_TO), ring]), _CLOSE) for ring in rings]
    for ring in steps:
        ring[0] = _MOVE_TO
    roi.roitype = ROI_TYPE.RECT
    roi.multi_coordinates = np.concatenate(steps).astype(np.float32)
    roi.shape_roi_size = len(roi.multi_coordinates)
    return roi
