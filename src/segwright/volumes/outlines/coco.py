"""COCO's polygons and run lengths. One of a file's images is addressed by its name: `FILE.json/NAME`."""

import json
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from segwright.errors import InputError
from segwright.storage.text import read_json
from segwright.volumes.box import Array, Box, Shape, bounding_box
from segwright.volumes.formats.names import container, stem
from segwright.volumes.outlines.drawing import (
    MAX_FILE_BYTES,
    Area,
    Drawing,
    Outline,
    Patch,
    blame,
    file_version,
    make_polygon,
)

MAX_PIXELS = 2**32 - 1  # other programs keep a run's length in 32 bits
# A compressed length is a signed number in groups of 5 bits, the lowest first, each with a bit for "more follow".
_FIRST_LETTER = ord("0")
_BITS = 5
_MORE = 1 << _BITS


class _Image(NamedTuple):
    shape: Shape | None
    annotations: list[tuple[str, str, Any]]  # each one's place in the file, class and content


def list_images(file: Path) -> list[str]:
    """Return the names of the file's images, without folders and extensions."""
    return list(_index(file, file_version(file)))


def list_segmentations(file: Path) -> list[Any]:
    """Return the polygons or run lengths, as they are stored, of each annotation that has any and is no crowd."""
    annotations = (each for image in _index(file, file_version(file)).values() for _, _, each in image.annotations)
    return [each["segmentation"] for each in annotations if each.get("segmentation") and not each.get("iscrowd")]


def read(path: Path) -> Drawing:
    """Return one image's annotations. A crowd is ignored."""
    file = container(path)
    images = _index(file, file_version(file))
    if len(images) != 1 if path == file else path.name not in images:
        raise InputError(f"{path}: is not one of the file's {len(images)} images. Name one: {file.name}/NAME.")
    image = images[next(iter(images)) if path == file else path.name]
    outlines = []
    for where, name, annotation in image.annotations:
        with blame(where):
            segmentation = annotation.get("segmentation")
            if isinstance(segmentation, dict):
                areas = _read_runs(segmentation, image.shape)
            elif segmentation:
                areas = [make_polygon([np.reshape(polygon, (-1, 2))]) for polygon in segmentation]
            elif annotation.get("iscrowd"):
                x, y, width, height = annotation["bbox"]
                areas = [make_polygon([[(x, y), (x + width, y), (x + width, y + height), (x, y + height)]])]
            else:
                raise InputError(f"{where}: has no segmentation. Outline it, or give --task detect to learn boxes.")
        if areas:
            is_crowd = annotation.get("iscrowd")
            outlines.append(Outline(where, areas, role="ignored") if is_crowd else Outline(where, areas, name))
    return Drawing(outlines, image.shape)


@lru_cache(16)
def _index(file: Path, version: object) -> dict[str, _Image]:
    content = read_json(file, MAX_FILE_BYTES)
    with blame(file):
        classes = {str(category["id"]): str(category["name"] or "").strip() for category in content["categories"]}
        names = {str(image["id"]): stem(Path(PureWindowsPath(image["file_name"]).name)) for image in content["images"]}
        if len(set(names.values())) < len(content["images"]):
            raise InputError(f"{file}: two of its images have one id or one name. Give each its own.")
        if len(classes) < len({(str(category["id"]), category["name"]) for category in content["categories"]}):
            raise InputError(f"{file}: two of its categories have one id. Give each its own.")
        images = {}
        for image in content["images"]:
            shape = (int(image["height"]), int(image["width"])) if image.get("height") else None
            images[names[str(image["id"])]] = _Image(shape, [])
        for number, annotation in enumerate(content["annotations"], 1):
            where = f"{file}, annotation {number}"
            name = names.get(str(annotation.get("image_id")))
            category = classes.get(str(annotation.get("category_id")))
            if name is None or category is None:
                raise InputError(f"{where}: its image_id or its category_id is not listed. Correct it.")
            annotation["iscrowd"] = int(annotation.get("iscrowd") or 0)  # some programs write "0"
            images[name].annotations.append((where, category, annotation))
    return images


def _read_runs(segmentation: Any, shape: Shape | None) -> list[Area]:
    """Return the area of run lengths, which go down the columns and begin with the background."""
    height, width = map(int, segmentation["size"])
    counts = segmentation["counts"]
    lengths = np.array(_decompress(counts) if isinstance(counts, str) else counts, np.int64)
    if shape not in (None, (height, width)) or lengths.min() < 0 or lengths.sum() != height * width:
        raise ValueError("its run lengths do not add up to its image's size")
    ends = lengths.cumsum()
    is_filled = lengths[1::2] > 0
    if not is_filled.any():
        return []
    columns, rows = np.divmod([ends[:-1:2][is_filled], ends[1::2][is_filled] - 1], height)
    box = Box((int(rows.min()), int(columns.min())), (int(rows.max()) + 1, int(columns.max()) + 1))
    return [Area(box.along(0, 0, height) if np.diff(columns, axis=0).any() else box, partial(_fill_runs, ends, height))]


def _fill_runs(ends: Array, height: int, box: Box) -> Array:
    rows, columns = np.ogrid[box.slices]
    return np.searchsorted(ends, columns * height + rows, "right") % 2 == 1


def _decompress(text: str) -> list[int]:
    """From the fourth on, a length is stored as its difference from the last but one."""
    lengths: list[int] = []
    value = 0
    bits = 0
    for letter in text.encode("ascii"):
        carry, group = divmod(letter - _FIRST_LETTER, _MORE)
        if carry not in (0, 1) or bits > 8 * _BITS:
            raise ValueError("its counts are not compressed run lengths")
        value += group << bits
        bits += _BITS
        if not carry:
            signed = value - (1 << bits) if 2 * group >= _MORE else value
            lengths.append(signed + (lengths[-2] if len(lengths) > 2 else 0))
            value = 0
            bits = 0
    return lengths


def _compress(lengths: Array) -> str:
    letters = []
    for value in np.concatenate([lengths[:3], lengths[3:] - lengths[1:-2]]).tolist():
        while not -_MORE <= 2 * value < _MORE:
            letters.append(_MORE + value % _MORE)
            value >>= _BITS
        letters.append(value % _MORE)
    return "".join(chr(_FIRST_LETTER + letter) for letter in letters)


def write(path: Path, patches: Iterable[Patch], classes: Iterable[str], image: str, shape: Shape) -> None:
    """Write a file of one image, with compressed run lengths, since COCO's polygons cannot have holes."""
    ids = {name: number for number, name in enumerate(classes, 1)}
    images = [{"id": 1, "file_name": image, "height": shape[0], "width": shape[1]}]
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info": {{}}, "images": {json.dumps(images)}, "annotations": [')
        for count, patch in enumerate(patches, 1):
            category = ids.setdefault(patch.name or "object", len(ids) + 1)
            annotation = {"id": patch.number or count, "image_id": 1, "category_id": category, "iscrowd": 0}
            file.write(",\n" if count > 1 else "\n")
            file.write(json.dumps(annotation | _encode(patch, shape)))
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        file.write(f'\n], "categories": {json.dumps(categories)}}}\n')


def _encode(patch: Patch, shape: Shape) -> dict[str, Any]:
    changes = np.argwhere(np.diff(patch.inside.T, prepend=False, append=False)) + patch.corner[::-1]
    ends, repeats = np.unique(changes @ (shape[0], 1), return_counts=True)  # a run may go on in the next column
    lengths = np.trim_zeros(np.diff(ends[repeats == 1], prepend=0, append=shape[0] * shape[1]), "b")
    box = bounding_box(patch.inside)
    assert box
    return {
        "bbox": [*box.moved(patch.corner).start[::-1], *box.shape[::-1]],
        "area": int(np.count_nonzero(patch.inside)),
        "segmentation": {"size": shape, "counts": _compress(lengths)},
    }
