"""Write a mask as outlines: GeoJSON, ImageJ's ROIs or COCO. The mask is read in parts, and may exceed the memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from segwright.data.labels.scheme import Structure
from segwright.errors import InputError
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box
from segwright.volumes.objects import crop_objects, find_boxes
from segwright.volumes.outlines import coco, geojson, imagej
from segwright.volumes.outlines.drawing import Patch
from segwright.volumes.outlines.planes import count_planes, describe_plane, require_plain_grid
from segwright.volumes.volume import Volume, get_classes

_TILE = (1, 2048, 2048)


def require_outlinable(kind: str, grid: Volume, image: Path) -> None:
    """Refuse an image to which outlines of that format cannot refer."""
    require_plain_grid(grid, image, kind)
    if kind == "coco" and (count_planes(grid) > 1 or math.prod(grid.shape) > coco.MAX_PIXELS):
        raise InputError(f"{image}: COCO is for single planes of under 2³² pixels. Give --format geojson or rois.")


def cut_objects(mask: Volume, classes: Mapping[int, str]) -> Iterator[Patch]:
    """Yield a patch for each object in each of its planes."""
    for number, box, inside in crop_objects(mask, find_boxes(mask)):
        yield from _cut_planes(number, classes.get(number, ""), box, inside, mask)


def cut_classes(mask: Volume, structures: Sequence[Structure]) -> Iterator[Patch]:
    """Yield a patch for each class in each tile of each plane."""
    for box in Blocks(mask.shape, _TILE[-len(mask.shape) :]).boxes():
        values = mask.read(box)[0]
        for structure in structures if values.any() else ():
            yield from _cut_planes(None, structure.name, box, structure.within(values), mask)


def _cut_planes(number: int | None, name: str, box: Box, inside: Array, grid: Volume) -> Iterator[Patch]:
    first = box.start[0] if inside.ndim == 3 else 0
    for index, plane in enumerate(inside.reshape(-1, *inside.shape[-2:]), first):
        if plane.any():
            name = get_classes(grid, index).get(number or 0, name)
            yield Patch(number, name, describe_plane(index, grid), box.start[-2:], plane)


def write_outlines(
    kind: str, path: Path, patches: Iterator[Patch], colours: Mapping[str, str], grid: Volume, image: Path
) -> None:
    """Write the patches in a format. `colours` has every class."""
    if kind == "geojson":
        geojson.write(path, patches, colours)
    elif kind == "imagej":
        imagej.write(path, patches)
    else:
        coco.write(path, patches, colours, image.name, grid.shape[-2:])
