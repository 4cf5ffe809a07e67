"""Distinguish a folder of one volume's slices from a folder of separate images, by names and content."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from segwright.data.case import Case
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.box import Array
from segwright.volumes.formats import read_file
from segwright.volumes.formats.names import format_name, image_files, innermost_folder, is_collection, stem
from segwright.volumes.formats.slices import is_numbered, slice_files
from segwright.volumes.reading import read, read_label

_MAX_SLICES_CHECKED = 8
_THUMBNAIL_PIXELS = 64
_SHADING_SIGMA = 6  # in a thumbnail's pixels; anything wider may be uneven illumination
_MIN_SIDE_TO_REFUSE = 96  # a narrower crop of a serial section may have nothing in common with the next
# Correlations (R). Neighbouring serial sections have 0.12 to 0.55, thick MR slices 0.5, and separate micrographs 0.
_MAX_UNRELATED_R = 0.07
_MIN_ROW_R = 0.3
_MIN_MASK_R = 0.3
_NEARLY_EQUAL_R = 0.9
_REMEDY = (
    "If they are separate 2D images, put them directly in images/ and labels/ under names that differ, or give a CSV "
    "table with the columns image and label and a row for each picture. If they are slices, give their voxel size: "
    "--set spacing=Z,Y,X."
)


def is_stack(path: Path) -> bool:
    """Return whether the path is a folder of single DICOM slices, or of 2D files that are named as slices are."""
    files = image_files(innermost_folder(path)) if is_collection(path) else []
    if not files:
        return False
    is_series = format_name(path) == "dicom"
    if not is_series and not is_numbered(files) and not _is_named_after_series(path, files):
        return False
    shapes = []
    for file in dict.fromkeys((*files[:2], files[len(files) // 2], files[-1])):
        with suppress(InputError):  # it is reported when the stack is read
            shapes.append(read_file(file).shape)
    return any(min(shape) == 1 for shape in shapes) if is_series else {len(shape) for shape in shapes} == {2}


def is_picture_stack(path: Path) -> bool:
    """Return whether the path is a non-DICOM stack of slices, whose order comes only from the file names."""
    return is_collection(path) and format_name(path) == "slices" and is_stack(path)


def _is_named_after_series(folder: Path, files: Sequence[Path]) -> bool:
    """Return whether a folder in `labels/` contains 2D masks named after its case's DICOM files in `images/`."""
    if format_name(files[0]) not in ("picture", "tiff"):
        return False
    root = folder.absolute().parent.parent
    series = (root / images / folder.name for images in ("images", "imagesTr", "imagesTs", "Images"))
    dicom = next((path for path in series if is_collection(path) and format_name(path) == "dicom"), None)
    names = [stem(file) for file in image_files(innermost_folder(dicom))] if dicom else []
    return len(names) > 1 and any(name in stem(files[0]) for name in names)


def check_stacks(cases: Iterable[Case], *, trusted: bool) -> None:
    """Log which folders are read as stacks. Refuse stacks of unrelated images, unless they are `trusted`."""
    stacks = [case for case in cases if is_picture_stack(case.images[0])]
    if not stacks:
        return
    folders = format_list((case.images[0] for case in stacks), 3)
    log.info("The pictures in each of %d folder(s) are stacked as the slices of one volume: %s.", len(stacks), folders)
    if trusted:
        return
    kinds = {}
    for case in stacks[:: math.ceil(len(stacks) / 5)]:
        with Faults().collect():  # a damaged file is reported when its case is read
            kinds[case.images[0]] = _classify_stack(case)
    unrelated = [folder for folder, kind in kinds.items() if kind == "unrelated"]
    suspect = [folder for folder, kind in kinds.items() if kind != "slices"]
    if 2 * len(unrelated) > len(kinds):
        cause = "its pictures would be stacked as the slices of one volume, but each is unrelated to the next"
        raise InputError(f"{unrelated[0]}: {cause}. {_REMEDY}")
    if 2 * len(suspect) > len(kinds):
        message = "%s: its pictures are stacked as slices, but do not seem to follow each other. %s"
        log.warning(message, suspect[0], _REMEDY)


def _classify_stack(case: Case) -> Literal["slices", "unclear", "unrelated"]:
    files = _list_middle_slices(case.images[0])
    slices = _make_thumbnails(read(path).array for path in files)
    if len(slices) < 2 or _correlate((image[1:], image[:-1]) for image in slices) < _MIN_ROW_R:
        return "slices"  # pure noise is no evidence either way
    mask_files = _list_middle_slices(case.label) if case.masks and is_picture_stack(case.label) else []
    masks = _make_thumbnails(read_label(path).array != 0 for path in mask_files)
    neighbours = _correlate(pairwise(slices))
    neighbouring_masks = _correlate(pairwise(masks))
    if max(neighbours, neighbouring_masks) > _NEARLY_EQUAL_R:
        return "slices"
    if neighbours < _MAX_UNRELATED_R and neighbouring_masks < _MIN_MASK_R:
        return "unrelated" if min(read(files[0]).shape) >= _MIN_SIDE_TO_REFUSE else "unclear"
    # Separate images of the same anatomy are similar, but neighbours are no more similar than distant images.
    distant = _correlate(zip(slices, slices[len(slices) // 2 :], strict=False))
    return "unclear" if len(slices) > 3 and neighbours > _MAX_UNRELATED_R and distant > 0.8 * neighbours else "slices"


def _list_middle_slices(folder: Path) -> list[Path]:
    files = slice_files(folder)
    return files[max(len(files) - _MAX_SLICES_CHECKED, 0) // 2 :][:_MAX_SLICES_CHECKED]


def _make_thumbnails(slices: Iterable[Array]) -> list[Array]:
    """Return a high-pass filtered thumbnail of each channels-first image that is not blank."""
    from scipy.ndimage import gaussian_filter  # SciPy is slow to import

    thumbnails = []
    for image in slices:
        grey = np.nan_to_num(image.mean(axis=0, dtype=np.float32))
        step = max(min(grey.shape) // _THUMBNAIL_PIXELS, 1)
        rows, columns = np.floor_divide(grey.shape, step)
        small = grey[: rows * step, : columns * step].reshape(rows, step, columns, step).mean(axis=(1, 3))
        if small.min() < small.max():
            thumbnails.append(small - gaussian_filter(small, _SHADING_SIGMA))
    return thumbnails


def _correlate(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Return the median correlation of pairs of roughly zero-mean arrays, or 0 if there are no pairs."""
    values = [np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1) for a, b in pairs if a.shape == b.shape]
    return float(np.median(values or 0))
