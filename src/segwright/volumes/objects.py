"""Find the objects of a mask that may be larger than memory. Every value but 0 is an object."""

import math
from collections.abc import Iterator

import numpy as np
import scipy

from segwright.volumes.base import BaseVolume
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.ids import compact_ids
from segwright.volumes.sparse import is_blank

_BLOCK_SIDES = {2: 2048, 3: 128}
_MAX_SHARED_VOXELS = 2**24


def split_into_blocks(shape: Shape) -> Blocks:
    """Return the blocks in which a mask of that shape is read."""
    return Blocks(shape, (_BLOCK_SIDES[len(shape)],) * len(shape))


def find_boxes(mask: BaseVolume) -> dict[int, Box]:
    """Return each object's bounding box, by its id, in the order of the ids."""
    boxes: dict[int, Box] = {}
    for block in split_into_blocks(mask.shape).boxes():
        if is_blank(mask, block):
            continue
        ids, labels = compact_ids(mask.read(block)[0])
        for number, spans in zip(ids[1:].tolist(), scipy.ndimage.find_objects(labels), strict=True):
            box = Box.from_key(spans, block.shape).moved(block.start)
            boxes[number] = _enclose([box, boxes[number]]) if number in boxes else box
    return dict(sorted(boxes.items()))


def crop_objects(mask: BaseVolume, boxes: dict[int, Box]) -> Iterator[tuple[int, Box, Array]]:
    """Yield the id, the box and the boolean crop of each of those objects, in the order in which they are read."""
    sides = split_into_blocks(mask.shape).block
    neighbours: dict[Shape, list[int]] = {}
    for number, box in boxes.items():
        block = tuple(start // side for start, side in zip(box.start, sides, strict=True))
        neighbours.setdefault(block, []).append(number)
    for numbers in neighbours.values():
        around = _enclose([boxes[number] for number in numbers])
        shared = mask.read(around)[0] if math.prod(around.shape) <= _MAX_SHARED_VOXELS else None
        for number in numbers:
            box = boxes[number]
            yield number, box, (mask.read(box)[0] if shared is None else shared[box.within(around).slices]) == number


def _enclose(boxes: list[Box]) -> Box:
    start = np.min([box.start for box in boxes], 0)
    stop = np.max([box.stop for box in boxes], 0)
    return Box(tuple(start.tolist()), tuple(stop.tolist()))
