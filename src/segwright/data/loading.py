"""Read a case's image and mask, check them against each other, and bring them to one grid."""

import logging
from collections.abc import Iterable

from segwright.data.annotations import Annotations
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
) -> tuple[Volume, Volume | None]:
    """Return the case's image, and its mask on the same grid. The mask is None if the label is an annotation."""
    image = read_image(case.images, trust_grid=trust_grid, box=case.box if case.is_chunk else None, reading=reading)
    box = None if case.is_chunk else case.box
    if not case.masks:
        return image.cropped(box), None
    require_no_movie(image, case.label, case.origin.description if case.origin else description)
    mask = read_case_mask(case, description, threshold)
    names = (case.label, case.images[0])
    remedy = None if trust_grid else TRUST_GRID
    mask = on_dicom_slices(mask, *names, trust_grid=remedy)
    mask = uncropped(mask, image, names)
    if not (trust_grid and mask.shape == image.shape) and _needs_resampling(case, mask, image):
        log.info("%s is on a grid of its own, and is brought to that of %s by their headers.", *names)
        mask = resampled(mask, image, names, labels=True)
    else:
        mask = match_grid(mask, image, names, trust_grid=remedy)
    return image.cropped(box), mask.cropped(box)


def read_case_mask(case: Case, description: Description, threshold: float | None) -> Volume:
    """Return the case's mask on the grid of its file, with the label values of the whole data set."""
    box = case.box if case.is_chunk else None
    if description.soft:
        return read_matte(case.label, box)
    if case.origin is None:
        return read_label_file(case.label, description, threshold=threshold, box=box)
    mask = read_label_file(case.label, case.origin.description, threshold=threshold, box=box)
    return mask.holding(renumbered(mask.array, case.origin.values, case.label))


def check_headers(cases: Iterable[Case], faults: Faults) -> tuple[list[Case], int]:
    """Return the cases whose headers can be read and fit together, and their number of axes. No image is decoded."""
    pictures: list[Case] = []
    lone_slices: list[Case] = []
    volumes: list[Case] = []
    for case in cases:
        headers: list[Volume] = []
        for index, path in enumerate((*case.images, *case.masks)):
            with faults.noting():
                headers.append(read(path) if index < len(case.images) else label_outline(path, *headers[:1]))
        if len(headers) < len(case.images) + len(case.masks):
            continue
        with faults.noting():
            image, *channels = headers[: len(case.images)]
            for channel, path in zip(channels, case.images[1:], strict=True):
                if not can_resample(channel, image):
                    require_same_shape(channel, image, (path, case.images[0]))
            if case.masks:
                _require_fitting_label(case, headers[-1], image)
            elif isinstance(case.annotation, Annotations):
                case.annotation.align_to(image)
            if len(image.shape) == 2:
                pictures.append(case)
            else:
                (volumes if extent_dims(image) == 3 else lone_slices).append(case)
    if pictures and volumes:
        few, many = sorted((pictures, volumes), key=len)
        kinds = ("2D", "3D") if few is pictures else ("3D", "2D")
        faults.append(
            f"{format_list(case.images[0] for case in few)}: is {kinds[0]}, but {many[0].images[0]} is {kinds[1]}. "
            "Train a model for each kind."
        )
        few.clear()
    if lone_slices and not volumes:
        log.info("%d image(s) have an axis of length 1, which is dropped: the data is 2D.", len(lone_slices))
    return pictures + lone_slices + volumes, 3 if volumes else 2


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
