"""A case's image and label, checked against each other and on one grid."""

import logging
from collections.abc import Iterable

import numpy as np

from segwright.data.case import Case
from segwright.data.cropped_labels import may_be_cropped, uncropped
from segwright.data.description import Description
from segwright.data.grids import (
    can_resample,
    is_cropped_to_content,
    match_grid,
    require_same_shape,
    resampled,
    same_grid,
)
from segwright.data.images import TRUST_GRID, read_image
from segwright.data.label_files import label_outline, read_label_file
from segwright.data.masks import renumbered
from segwright.data.mattes import read_matte
from segwright.data.movies import require_no_movie
from segwright.data.reading import LATEST, Reading
from segwright.data.slice_masks import on_dicom_slices, require_same_slices
from segwright.errors import Faults, format_list
from segwright.volumes.formats import read
from segwright.volumes.orientation import extent_dims
from segwright.volumes.volume import Volume

log = logging.getLogger(__name__)


def read_case(
    case: Case, description: Description, *, threshold: float | None, trust_grid: bool, reading: Reading = LATEST
) -> tuple[Volume, Volume]:
    """A case with marks gets an empty label."""
    box, names = case.box if case.is_chunk else None, (case.label, case.images[0])
    image = read_image(case.images, trust_grid=trust_grid, box=box, reading=reading)
    if case.marks is not None:
        image = image if case.is_chunk else image.cropped(case.box)
        return image, image.holding(np.zeros((1, *image.shape), np.uint8))
    own = case.origin.description if case.origin else description
    require_no_movie(image, case.label, own)
    label = read_matte(case.label, box) if own.soft else read_label_file(case.label, own, threshold=threshold, box=box)
    if case.origin:
        label = label.holding(renumbered(label.array, case.origin.values, case.label))
    remedy = None if trust_grid else TRUST_GRID
    label = on_dicom_slices(label, case.label, case.images[0], trust_grid=remedy)
    label = uncropped(label, image, names)
    if not (trust_grid and label.shape == image.shape) and _needs_resampling(case, label, image):
        log.info("%s is on a grid of its own, and is brought to that of %s by their headers.", *names)
        label = resampled(label, image, names, labels=True)
    else:
        label = match_grid(label, image, names, trust_grid=remedy)
    return (image, label) if case.is_chunk else (image.cropped(case.box), label.cropped(case.box))


def sound_headers(cases: Iterable[Case], faults: Faults) -> tuple[list[Case], int]:
    """The cases whose headers can be read and fit together, and whether they are 2D or 3D. No image is decoded."""
    pictures: list[Case] = []
    slices: list[Case] = []
    volumes: list[Case] = []
    for case in cases:
        headers: list[Volume] = []
        for index, path in enumerate((*case.images, *case.masks)):
            with faults.noting():
                headers.append(read(path) if index < len(case.images) else label_outline(path, *headers[:1]))
        if len(headers) < len(case.images) + len(case.masks):
            continue
        with faults.noting():
            first, *channels = headers[: len(case.images)]
            for channel, path in zip(channels, case.images[1:], strict=True):
                if not can_resample(channel, first):
                    require_same_shape(channel, first, (path, case.images[0]))
            if case.marks is not None:
                case.marks.on(first)
            else:
                _require_fitting_label(case, headers[-1], first)
            (pictures if len(first.shape) == 2 else volumes if extent_dims(first) == 3 else slices).append(case)
    if pictures and volumes:
        few, many = sorted((pictures, volumes), key=len)
        kinds = ("2D", "3D") if few is pictures else ("3D", "2D")
        faults.append(
            f"{format_list(case.images[0] for case in few)}: is {kinds[0]}, but {many[0].images[0]} is {kinds[1]}. "
            "Train a model for each kind."
        )
        few.clear()
    if slices and not volumes:
        log.info("%d image(s) have an axis of length 1, which is dropped: the data is 2D.", len(slices))
    return pictures + slices + volumes, 3 if volumes else 2


def _require_fitting_label(case: Case, label: Volume, image: Volume) -> None:
    if len(label.shape) == 3:
        require_same_slices(case.label, case.images[0])
    if not may_be_cropped(label, image) and not _needs_resampling(case, label, image):
        require_same_shape(label, image, (case.label, case.images[0]))


def _needs_resampling(case: Case, label: Volume, image: Volume) -> bool:
    """A label may have other voxels than its image only if Slicer saved it, or it was drawn on a later channel."""
    if not can_resample(label, image) or same_grid(label, image):
        return False
    others = (read(path) for path in case.images[1:])
    return is_cropped_to_content(label) or any(can_resample(label, v) and same_grid(label, v) for v in others)
