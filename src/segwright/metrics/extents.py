"""Find each class's bounding box, so that an atlas of hundreds of parcels is not searched whole for each."""

from collections.abc import Sequence

from segwright.data.labels.scheme import Structure
from segwright.volumes.box import Array
from segwright.volumes.ids import compact_ids

Extent = tuple[slice, ...]
_FEW_CLASSES = 8  # searching for these costs less than finding their boxes


def find_extents(structures: Sequence[Structure], masks: Sequence[Array]) -> list[Extent]:
    """Return for each structure a box that holds all its voxels, in all the masks."""
    dims = masks[0].ndim
    whole = (slice(None),) * dims
    if len(structures) <= _FEW_CLASSES or any(structure.bit is not None for structure in structures):
        return [whole] * len(structures)
    boxes = [_boxes(mask) for mask in masks]
    extents = []
    for structure in structures:
        parts = [by_value[value] for by_value in boxes for value in structure.values if value in by_value]
        extents.append(whole if 0 in structure.values else _union(parts, dims))
    return extents


def _boxes(mask: Array) -> dict[int, Extent]:
    from scipy.ndimage import find_objects  # SciPy is slow to import

    values, indices = compact_ids(mask)
    return dict(zip(values[1:].tolist(), find_objects(indices), strict=True))


def _union(boxes: Sequence[Extent], dims: int) -> Extent:
    if not boxes:
        return (slice(0, 1),) * dims
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in zip(*boxes, strict=True)
    )
