"""A case's image and label, checked against each other and on one grid."""

from collections.abc import Iterable

from segwright.datasets.grids import on_grid, require_same_shape
from segwright.datasets.images import TRUST_GRID, read_image
from segwright.datasets.layout import Case
from segwright.datasets.masks import read_mask
from segwright.errors import InputError
from segwright.volumes.formats import read
from segwright.volumes.orientation import extent_dims
from segwright.volumes.volume import Volume


def read_case(
    case: Case, *, threshold: float | None, trust_grid: bool, ignore: int | None = None
) -> tuple[Volume, Volume]:
    image = read_image(case.images, trust_grid=trust_grid)
    label = read_mask(case.label, threshold=threshold, ignore=ignore)
    label = on_grid(label, image, (case.label, case.images[0]), trust_grid=None if trust_grid else TRUST_GRID)
    return (image, label) if case.box is None else (image.cropped(case.box), label.cropped(case.box))


def dims_from_headers(cases: Iterable[Case]) -> int:
    """2 or 3. Also finds unreadable headers and mismatched shapes, without decoding a voxel."""
    picture = volume = None
    for case in cases:
        first = read(case.images[0])
        for path in (*case.images[1:], case.label):
            require_same_shape(read(path), first, (path, case.images[0]))
        if len(first.shape) == 2:
            picture = picture or case.images[0]
        elif extent_dims(first) == 3:
            volume = volume or case.images[0]
    if picture and volume:
        raise InputError(f"{picture}: is 2D, but {volume} is 3D. Train a model for each kind.")
    return 3 if volume else 2
