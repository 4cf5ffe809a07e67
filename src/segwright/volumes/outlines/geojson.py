"""GeoJSON as QuPath has it: in pixels of the full image, from its top left corner, with a `plane` in a geometry."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ImageColor import getrgb

from segwright.storage.text import read_json
from segwright.volumes.box import Box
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

_DETECTIONS = ("detection", "cell", "PathDetectionObject", "PathCellObject")
_CONTAINERS = ("root", "tmaCore", "PathRootObject", "TMACoreObject")
_MIN_PARENT_RATIO = 3  # its box's area over that of its typical child
_MIN_DRAWN_CHILDREN = 3


def read(path: Path) -> Drawing:
    """Return the outlines of a feature, a list or collection of them, or a bare geometry. A cell has its outer one."""
    content = read_json(path, MAX_FILE_BYTES)
    with blame(path):
        features = content if isinstance(content, list) else content.get("features", [content])
        outlines = list(_read_features(features, f"{path}, feature "))
    return Drawing(_mark_parents(drop_repeated_keys(outlines)))


def _read_features(features: Iterable[Any], prefix: str) -> Iterator[Outline]:
    for number, feature in enumerate(features, 1):
        where = f"{prefix}{number}"
        with blame(where):
            properties = feature.get("properties") or {}
            kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
            geometry = feature["geometry"] if feature["type"] == "Feature" else feature
            areas = _read_geometry(geometry, where) if geometry and kind not in _CONTAINERS else []
            if areas:
                stated = geometry.get("plane", {})
                plane = Plane(index(stated.get("z", 0)), index(stated.get("t", 0)))
                name = _read_class(properties.get("classification") or "")
                key = str(properties.get("name") or "")
                yield Outline(where, areas, name, key, plane, "detected" if kind in _DETECTIONS else "drawn")
            if kind not in _DETECTIONS:  # whose children are spots within a cell
                yield from _read_features(properties.get("childObjects", ()), f"{where}.")


def _read_geometry(geometry: Any, where: str) -> list[Area]:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return [area for part in geometry["geometries"] for area in _read_geometry(part, where)]
    if kind not in ("Polygon", "MultiPolygon"):
        raise no_area_error(where, kind)
    polygons = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
    return [make_polygon(rings) for rings in polygons if rings]


def _read_class(classification: Any) -> str:
    if not isinstance(classification, dict):
        return str(classification).strip()
    return ": ".join(classification["names"]) if "names" in classification else str(classification["name"]).strip()


def _mark_parents(outlines: list[Outline]) -> list[Outline]:
    """Mark each large annotation that encloses detections, or that has no class and encloses several others."""
    if not outlines:
        return outlines
    corners = np.array([(box.start, box.stop) for box in (outline.box for outline in outlines)])
    centres = corners.sum(1) // 2
    sizes = (corners[:, 1] - corners[:, 0]).prod(1)
    is_detected = np.array([outline.role == "detected" for outline in outlines])
    typical = np.percentile(sizes[is_detected] if is_detected.any() else sizes, 50, method="lower")
    marked = list(outlines)
    for number in np.flatnonzero(~is_detected & (sizes > _MIN_PARENT_RATIO * typical)):
        outline = outlines[number]
        is_near = ((centres >= corners[number, 0]) & (centres < corners[number, 1])).all(1) & (sizes < sizes[number])
        is_region = outline.name in ("", "Region*")
        children = np.flatnonzero(is_near & (is_detected | is_region))
        points = [tuple(centres[child].tolist()) for child in children if outlines[child].plane == outline.plane]
        if _encloses(outline, points, 1 if is_detected[children].any() else _MIN_DRAWN_CHILDREN):
            marked[number] = replace(outline, role="parent")
    return marked


def _encloses(outline: Outline, points: Sequence[tuple[int, ...]], count: int) -> bool:
    for point in points:
        count -= outline.fill(Box.of((1, 1), point)).item()
        if not count:
            return True
    return False


def write(path: Path, patches: Iterable[Patch], colours: Mapping[str, str]) -> None:
    """Write a feature for each patch: a detection that is named after its object's id, or an annotation of a class."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for number, patch in enumerate(patches):
            file.write(",\n" if number else "\n")
            file.write(json.dumps(_make_feature(patch, colours), separators=(",", ":")))
        file.write("\n]}\n")


def _make_feature(patch: Patch, colours: Mapping[str, str]) -> dict[str, Any]:
    pieces = trace_rings(patch.inside)
    polygons = [[(np.vstack([ring, ring[0]]) + patch.corner)[:, ::-1].tolist() for ring in rings] for rings in pieces]
    geometry: dict[str, Any] = {"type": "MultiPolygon", "coordinates": polygons}
    if len(polygons) == 1:
        geometry = {"type": "Polygon", "coordinates": polygons[0]}
    if patch.plane.z or patch.plane.t:
        geometry["plane"] = {"c": -1, "z": patch.plane.z or 0, "t": patch.plane.t or 0}
    properties: dict[str, Any] = {"objectType": "annotation"}
    if patch.number is not None:
        properties = {"objectType": "detection", "name": str(patch.number)}
    if patch.name:
        properties["classification"] = {"name": patch.name, "color": getrgb(colours[patch.name])[:3]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
