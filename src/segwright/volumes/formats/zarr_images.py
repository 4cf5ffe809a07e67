"""Finding the image in a Zarr folder, with the axes, scales and channel names that OME's metadata give it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from segwright.errors import InputError, format_list
from segwright.volumes.formats.axes import axis_letter, choose_array, find_axes
from segwright.volumes.formats.names import is_zarr
from segwright.volumes.formats.scales import Scale

AXIS_TYPES = {"T": "time", "C": "channel"}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ZarrImage:
    """One array, which for a pyramid is one level."""

    folder: Path
    array: Any
    axes: dict[str, Scale]
    """Each axis's scale, by letter, in the stored order."""
    channel_names: tuple[str, ...] = ()
    is_mask: bool = False
    """Whether Segwright made it, in which case it has no chunks where it is empty."""


def find_image(path: Path, *, label: bool) -> ZarrImage:
    """Return the array at the path, or in a group the finest level of its image or of that image's label."""
    node: Any = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        return _array_image(path, node)
    metadata = _metadata(node)
    labels = _metadata(node["labels"]).get("labels") if label and "labels" in node else None
    if labels:
        return find_image(path / choose_array([f"labels/{name}" for name in labels], path.name, label=True), label=True)
    if metadata.get("multiscales"):
        first, *others = metadata["multiscales"]
        finest = first["datasets"][0]
        _warn_of_others(path, sorted({image["datasets"][0]["path"] for image in others} - {finest["path"]}))
        return _level_image(path, node, first, finest)
    if "plate" in metadata or "well" in metadata:
        fields = _list_fields(path, metadata)
        if len(fields) != 1:
            raise InputError(
                f"is a plate or a well with {len(fields)} fields of view: {format_list(fields)}. Give each as a case, "
                f"as {path.name}/{min(fields, default='A/1/0')}, in a table of cases."
            )
        return find_image(path / fields[0], label=label)
    if "bioformats2raw.layout" in metadata:
        _warn_of_others(path, sorted(name for name in node if name.isdecimal() and name != "0"))
        return find_image(path / "0", label=label)
    names = [name for name, item in node.members(max_depth=3) if 2 <= getattr(item, "ndim", 0) <= 5]
    return find_image(path / choose_array(names, path.name, label=label), label=label)


def _array_image(path: Path, array: Any) -> ZarrImage:
    """Return the array as a level of the pyramid that lists it, or else as a plain array."""
    for parent in filter(is_zarr, path.parents[:2]):
        group = zarr.open(parent, mode="r")
        for image in _metadata(group).get("multiscales", []):
            for level in image["datasets"]:
                if parent / level["path"] == path:
                    return _level_image(parent, group, image, level)
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS") or ()
    axes = dict.fromkeys(find_axes(array.shape, names, array.attrs.get("axis_names") or ()), Scale())
    return ZarrImage(path, _detect_nested_chunks(path, array), axes)


def _level_image(path: Path, group: Any, image: dict[str, Any], level: dict[str, Any]) -> ZarrImage:
    folder = path / level["path"]
    array = _detect_nested_chunks(folder, group[level["path"]])
    channels = (_metadata(group).get("omero") or {}).get("channels") or ()
    names = tuple(str(channel.get("label") or "") for channel in channels)
    return ZarrImage(folder, array, _ome_axes(image, level, array.ndim), names, "spatial_axes" in group.attrs)


def _detect_nested_chunks(folder: Path, array: Any) -> Any:
    """Return the array reading its chunks from folders, if they lie so. From OME-Zarr 0.2 that need not be stated."""
    if array.metadata.zarr_format != 2 or array.metadata.dimension_separator == "/":
        return array
    first = next((part for part in folder.iterdir() if part.name[0].isdecimal()), None)
    if first is None or not first.is_dir():
        return array
    return zarr.Array(zarr.AsyncArray(replace(array.metadata, dimension_separator="/"), array.store_path))


def _list_fields(path: Path, metadata: dict[str, Any]) -> list[str]:
    """Return the paths of the images in a plate or a well."""
    if "well" in metadata:
        return [image["path"] for image in metadata["well"]["images"]]
    wells = [well["path"] for well in metadata["plate"]["wells"]]
    return [
        f"{well}/{name}" for well in wells for name in _list_fields(path, _metadata(zarr.open(path / well, mode="r")))
    ]


def _warn_of_others(path: Path, others: list[str]) -> None:
    if others:
        log.warning(
            "%s holds %d more image(s). Only the first is read. A path names another, as in %s.",
            path,
            len(others),
            f"{path.name}/{others[0]}",
        )


def _metadata(node: Any) -> dict[str, Any]:
    return dict(node.attrs.get("ome", node.attrs))


def _ome_axes(image: dict[str, Any], level: dict[str, Any], count: int) -> dict[str, Scale]:
    """Return each axis's scale: that of the level, then that of the whole pyramid."""
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx"[-count:])]
    by_type = {kind: letter for letter, kind in AXIS_TYPES.items()}
    letters = [by_type.get(axis.get("type", ""), axis_letter(axis["name"])) for axis in axes]
    if len(set(letters)) != count or len(letters) != count or not {"Y", "X"} <= set(letters) <= set("TCZYX"):
        raise InputError(
            f"names the axes {', '.join(axis['name'] for axis in axes)} for an array of {count}. "
            "Name each t, c, z, y or x."
        )
    scale = np.ones(count)
    shift = np.zeros(count)
    for step in (*level.get("coordinateTransformations", ()), *image.get("coordinateTransformations", ())):
        if "path" in step or step.get("type") not in ("scale", "translation", "identity", None):
            raise InputError(
                "has a transformation other than a listed scale or translation. Export it with those alone."
            )
        scale = scale * step.get("scale", 1)
        shift = shift * step.get("scale", 1) + step.get("translation", 0)
    return {
        letter: Scale(size, str(axis.get("unit") or ""), origin)
        for letter, size, origin, axis in zip(letters, scale.tolist(), shift.tolist(), axes, strict=True)
    }
