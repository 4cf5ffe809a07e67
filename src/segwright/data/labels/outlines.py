"""Draw an annotation file on its image's grid, as objects or as classes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np

from segwright.data.description import Description, spelling_key
from segwright.data.images.grids import check_fraction_outside
from segwright.data.labels.values import smallest_type
from segwright.errors import InputError, format_shape
from segwright.logs import log
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.names import outline_format
from segwright.volumes.outlines import read_drawing
from segwright.volumes.outlines.drawing import Outline
from segwright.volumes.outlines.planes import count_planes, find_plane, require_plain_grid
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_MAX_SAMPLED_FILES = 12
_SEVERAL = 4
_MANY = 20
_MAX_QUARTILE_RATIO = 6  # of the areas of objects that are alike


def list_object_classes(label: Path, description: Description) -> list[str]:
    """Return the class of the objects 1, 2, ... of an annotation file, "" for none, or [] for any other label."""
    objects = _number_objects(label, description) if outline_format(label) else {}
    return [objects[number][0].name if number in objects else "" for number in range(1, max(objects, default=0) + 1)]


def list_outlined_classes(path: Path) -> list[str]:
    """Return each class that an annotation file names, once."""
    return list(dict.fromkeys(outline.name for outline in _select(path, as_objects=False) if outline.name))


def leaves_unlabelled(labels: Iterable[Path]) -> bool:
    """Return whether some annotation file marks a part of its image as not labelled."""
    for path in filter(outline_format, labels):
        with suppress(InputError):  # here and below, a damaged file is reported when it is read
            if any(outline.role in ("ignored", "parent") for outline in read_drawing(path).outlines):
                return True
    return False


def are_objects(labels: Sequence[Path]) -> bool:
    """Return whether the outlines in these files seem to be objects, and not the regions of classes."""
    counts = []
    areas = []
    for path in labels[:: max(len(labels) // _MAX_SAMPLED_FILES, 1)]:
        with suppress(InputError):
            outlines = _select(path, as_objects=True)
            if any(outline.role == "detected" for outline in outlines):
                return True
            kinds = Counter((re.sub(r"[_ #]\d+$", "", outline.name), outline.plane) for outline in outlines)
            counts += [max(kinds.values())] if kinds else []
            areas += [math.prod(outline.box.shape) for outline in outlines]
    if not counts:
        return False
    lower, upper = np.percentile(areas, [25, 75])
    return bool(np.median(counts) >= _MANY or (max(counts) >= _SEVERAL and upper < _MAX_QUARTILE_RATIO * lower))


class Canvas:
    """The part of an image on which its annotation file is drawn."""

    def __init__(self, path: Path, description: Description, box: Box | None) -> None:
        self._path = path
        self._description = description
        self._image = read(description.grids.get(path, path))
        self._check(description.grids[path])
        box = box or Box.of(self._image.shape)
        blank = np.broadcast_to(np.uint8(0), (1, *self._image.shape))
        self.grid: Volume = replace(self._image, voxels=blank).cropped(box)
        self._window = Box(box.start[-2:], box.stop[-2:])
        self._planes = range(box.start[0], box.stop[0]) if len(box.shape) == 3 else range(1)

    def draw_objects(self) -> Volume:
        """Return a mask of ids. Where two objects overlap, the smaller one wins."""
        objects = _number_objects(self._path, self._description)
        if count_planes(self._image) > 1 and objects and all(len(parts) == 1 for parts in objects.values()):
            message = "%s: each outline is an object of one plane. Give an object's outlines one name to join them."
            log.warning(message, self._path)
        ignore = self._description.ignore or 0
        ids = np.zeros(self.grid.shape, smallest_type(min(ignore, 0), max(ignore, *objects, 0)))
        ids[self._find_unlabelled(as_objects=True)] = ignore
        parts = [(number, outline) for number, outlines in objects.items() for outline in outlines]
        for number, outline in sorted(parts, key=lambda part: -math.prod(part[1].box.shape)):
            self._paint(ids, [outline], number)
        return self.grid.holding(ids[None])

    def draw_classes(self) -> Iterator[tuple[int, Array]]:
        """Yield each class's label value with its boolean mask, and last those of the ignore label."""
        outlines = _select(self._path, as_objects=False)
        has_names = any(outline.name for outline in outlines)
        by_value = defaultdict(list)
        for outline in outlines:
            by_value[self._find_value(outline, has_names)].append(outline)
        unlabelled = self._find_unlabelled(as_objects=False)
        for value, members in by_value.items():
            mask = np.zeros(self.grid.shape, bool)
            self._paint(mask, members, True)
            unlabelled &= ~mask
            yield value, mask
        if self._description.ignore is not None:
            yield self._description.named.get("ignore", self._description.ignore), unlabelled

    def _find_value(self, outline: Outline, has_names: bool) -> int:
        description = self._description
        if outline.name:
            return description.named.get(spelling_key(outline.name), 0)
        if description.renumbered is not None:
            return 0
        if has_names or len(description.classes) > 1:
            raise InputError(
                f"{outline.where}: has no class, but other outlines have. Give it one, or choose the classes with "
                "--set structures=NAME,NAME. If each outline is an object, give --task instances."
            )
        return min(description.values, default=description.foreground or 1)

    def _find_unlabelled(self, *, as_objects: bool) -> Array:
        """Return the crowds and the like, and all that lies outside the annotations in which objects were marked."""
        outlines = read_drawing(self._path).outlines
        parents = [outline for outline in outlines if outline.role == "parent"]
        is_bounded = bool(parents) and (as_objects or not any(map(_has_class, parents)))
        unlabelled = np.full(self.grid.shape, is_bounded)
        self._paint(unlabelled, parents, False)
        self._paint(unlabelled, [outline for outline in outlines if outline.role == "ignored"], True)
        return unlabelled

    def _paint(self, mask: Array, outlines: Iterable[Outline], value: int) -> None:
        planes = mask.reshape(-1, *self._window.shape)
        for outline in outlines:
            plane = find_plane(outline, self._image)
            box = outline.box & self._window
            if plane in self._planes and all(box.shape):
                planes[plane - self._planes.start][box.within(self._window).slices][outline.fill(box)] = value

    def _check(self, image: Path) -> None:
        require_plain_grid(self._image, image, outline_format(self._path))
        drawing = read_drawing(self._path)
        shape = self._image.shape[-2:]
        if drawing.shape not in (None, shape):
            raise InputError(
                f"{self._path}: was drawn on an image of {format_shape(drawing.shape or ())} pixels, but {image} has "
                f"{format_shape(shape)}. Give the image that it was drawn on."
            )
        boxes = (outline.box.grown(1) for outline in drawing.outlines)
        is_outside = [not all(box.clipped(shape).shape) for box in boxes]
        check_fraction_outside(sum(is_outside) / max(len(is_outside), 1), (self._path, image))


def _has_class(outline: Outline) -> bool:
    return bool(outline.name) and not outline.name.endswith("*")


def _select(path: Path, *, as_objects: bool) -> list[Outline]:
    """Return the outlines that mark something. QuPath measures no class whose name ends in `*`, such as `Ignore*`."""
    outlines = [each for each in read_drawing(path).outlines if each.role != "ignored" and not each.name.endswith("*")]
    if not as_objects and any(outline.role == "parent" and outline.name for outline in outlines):
        return [outline for outline in outlines if outline.role != "detected" and outline.name]
    return [outline for outline in outlines if outline.role != "parent"]


def _number_objects(path: Path, description: Description) -> dict[int, list[Outline]]:
    """Return each object's outlines by its id, in the order of the file. No id is the ignore label."""
    objects = defaultdict(list)
    for index, outline in enumerate(_select(path, as_objects=True)):
        objects[(outline.name, outline.key) if outline.key else index].append(outline)
    ids = (number for number in count(1) if number != description.ignore)
    return dict(zip(islice(ids, len(objects)), objects.values(), strict=True))
