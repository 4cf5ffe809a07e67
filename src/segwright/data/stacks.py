"""Whether the pictures in a case's folder are the slices of one volume, or separate images that only share it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from segwright.data.case import Case
from segwright.errors import Faults, InputError, format_list
from segwright.volumes.box import Array
from segwright.volumes.formats import read, read_label
from segwright.volumes.formats.slices import is_picture_stack, slice_files
from segwright.volumes.volume import Volume

_STACKS_OPENED = 5
_SLICES_OPENED = 8
_THUMBNAIL = 64
_SHADING = 6  # in a thumbnail's pixels; anything wider may be the lamp's
_LEAST_SIDE_TO_REFUSE = 96  # a narrower crop of serial sections may share nothing with the next
# Correlations. Neighbouring serial sections have 0.12 to 0.55, thick MR slices 0.5, and separate micrographs 0.
_UNRELATED = 0.07
_STRUCTURED = 0.3
_LIKE_LABELS = 0.3
_NEARLY_EQUAL = 0.9
_REMEDY = (
    "If they are separate 2D images, put them directly in images/ and labels/ under names that differ, or give a CSV "
    "table with the columns image and label and a row for each picture. If they are slices, give their voxel size: "
    "--set spacing=Z,Y,X."
)
log = logging.getLogger(__name__)


def require_true_stacks(cases: Iterable[Case], *, is_settled: bool) -> None:
    """Say which folders are stacked, and refuse if their pictures are unrelated, unless it `is_settled`."""
    stacks = [case for case in cases if is_picture_stack(case.images[0])]
    if not stacks:
        return
    folders = format_list((case.images[0] for case in stacks), 3)
    log.info("The pictures in each of %d folder(s) are stacked as the slices of one volume: %s.", len(stacks), folders)
    if is_settled:
        return
    verdicts = {}
    for case in stacks[:: -(-len(stacks) // _STACKS_OPENED)]:
        with Faults().noting():  # a damaged file is met again when its case is read
            verdicts[case.images[0]] = _verdict(case)
    unrelated = [folder for folder, verdict in verdicts.items() if verdict == "unrelated"]
    doubtful = [folder for folder, verdict in verdicts.items() if verdict != "slices"]
    if 2 * len(unrelated) > len(verdicts):
        raise InputError(
            f"{unrelated[0]}: its pictures would be stacked as the slices of one volume, but each is unrelated to the "
            f"next. {_REMEDY}"
        )
    if 2 * len(doubtful) > len(verdicts):
        log.warning(
            "%s: its pictures are stacked as slices, but do not seem to follow each other. %s", doubtful[0], _REMEDY
        )


def _verdict(case: Case) -> Literal["slices", "doubtful", "unrelated"]:
    files = _middle_files(case.images[0])
    pictures = _details(files, read)
    # Noise says nothing either way.
    if len(pictures) < 2 or _correlation((each[1:], each[:-1]) for each in pictures) < _STRUCTURED:
        return "slices"
    near = _correlation(pairwise(pictures))
    masks = _details(_middle_files(case.label), _foreground) if case.masks and is_picture_stack(case.label) else []
    of_masks = _correlation(pairwise(masks))
    if max(near, of_masks) > _NEARLY_EQUAL:
        return "slices"
    if near < _UNRELATED and of_masks < _LIKE_LABELS:
        return "unrelated" if min(read(files[0]).shape) >= _LEAST_SIDE_TO_REFUSE else "doubtful"
    # Pictures of one anatomy are alike, but no more so for being neighbours.
    far = _correlation(zip(pictures, pictures[len(pictures) // 2 :], strict=False))
    return "doubtful" if len(pictures) > 3 and near > _UNRELATED and far > 0.8 * near else "slices"


def _middle_files(folder: Path) -> list[Path]:
    files = slice_files(folder)
    return files[max(len(files) - _SLICES_OPENED, 0) // 2 :][:_SLICES_OPENED]


def _foreground(path: Path) -> Volume:
    label = read_label(path)
    return label.holding((label.array != 0).view(np.uint8))


def _details(files: Sequence[Path], opened: Callable[[Path], Volume]) -> list[Array]:
    """Return a thumbnail of each file that is not blank, less its shading."""
    from scipy.ndimage import gaussian_filter  # SciPy is slow to import

    details = []
    for file in files:
        grey = np.nan_to_num(opened(file).array.mean(axis=0, dtype=np.float32))
        step = max(min(grey.shape) // _THUMBNAIL, 1)
        rows, columns = (length // step for length in grey.shape)
        small = grey[: rows * step, : columns * step].reshape(rows, step, columns, step).mean(axis=(1, 3))
        if small.min() < small.max():
            details.append(small - gaussian_filter(small, _SHADING))
    return details


def _correlation(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Return the median over the pairs, of arrays whose mean is about 0. It is 0 without any."""
    each = [np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1) for a, b in pairs if a.shape == b.shape]
    return float(np.median(each)) if each else 0
