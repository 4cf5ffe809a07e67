"""The ids of predicted objects, and the table that lists them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from segwright.tasks.instances.settings import Decoder
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_MIN_SPACING_IN_MM = 0.02


def id_type(largest: int) -> np.dtype[np.unsignedinteger]:
    """Return the type of a mask with ids up to that one."""
    return np.promote_types(np.min_scalar_type(largest), np.uint16)


def join_sides(ids: Array, decoder: Decoder) -> Array:
    """Return the ids with the two sides of each synapse as one object, if the decoder tells sides apart."""
    return ids - ids // 2 if decoder.name == "polarity" else ids


def object_table(moments: Iterable[Array], grid: Volume) -> Iterator[list[Any]]:
    """Yield a header, then each object's id, size and centre.

    `moments` are those of the objects 1, 2 and so on, in any number of parts. The grid's axes run (z, y, x).
    """
    dims = len(grid.shape)
    unit, scale = ("mm", 1) if min(grid.spacing) > _MIN_SPACING_IN_MM else ("um", 1000)
    voxel_sizes = {f"size_{unit}{dims}": math.prod(grid.spacing) * scale**dims} if grid.unit == "mm" else {}
    yield ["id", "voxels", *voxel_sizes, *"zyx"[-dims:]]
    for number, (voxels, *totals) in enumerate((row for part in moments for row in part.tolist()), 1):
        sizes = (f"{voxels * size:.6g}" for size in voxel_sizes.values())
        yield [number, int(voxels), *sizes, *(f"{total / voxels:.2f}" for total in totals)]
