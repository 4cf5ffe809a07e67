"""DICOM files and series, with axes (column, row, slice).

The grid comes from each frame's own position, so a tilted gantry gives a sheared one.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segwright.volumes.base import BaseVolume, DecodedOnce, Unit
from segwright.volumes.box import Array
from segwright.volumes.formats.dicom_frames import Frame
from segwright.volumes.formats.dicom_pixels import decode_frames
from segwright.volumes.formats.dicom_series import compute_step, list_dicom_files, read_series, stack_positions
from segwright.volumes.formats.dicom_tags import ignore_pydicom_warnings, read_dataset
from segwright.volumes.formats.guards import wrap_errors
from segwright.volumes.formats.names import format_name
from segwright.volumes.orientation import LPS_TO_RAS, affine_from_steps

log = logging.getLogger(__name__)


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the volume of a DICOM file or of a series' folder."""
    channels = read_series(path)
    slices = channels[0]
    first = slices[0]
    rows, columns, colours = first.shape
    dtype = np.result_type(*{frame.dtype for channel in channels for frame in channel})
    if dtype.kind == "f":
        dtype = np.dtype(np.float32)
    shape = (len(channels) * colours, columns, rows, len(slices))
    voxels = DecodedOnce(shape, dtype, partial(_decode, channels, dtype))
    if first.position is None:
        affine, unit = _unplaced_grid(path, slices)
        return BaseVolume(voxels, affine, unit=unit, placed=False)
    if len(slices) > 1:
        step = compute_step(slices, stack_positions(slices))
    else:
        normal = np.cross(*first.steps.T)
        step = normal / np.linalg.norm(normal) * _single_slice_depth(first)
    affine = LPS_TO_RAS @ affine_from_steps(np.column_stack([first.steps, step]), first.position)
    return BaseVolume(voxels, affine, unit="mm" if first.has_size else "voxel")


@ignore_pydicom_warnings()
def read_patient_id(path: Path) -> str | None:
    """Return the PatientID of a DICOM file or series, or None if it has none or is no DICOM."""
    if format_name(path) != "dicom":
        return None
    file = list_dicom_files(path)[0]
    with wrap_errors(file):
        return str(read_dataset(file, pixels=False).get("PatientID") or "").strip() or None


def _single_slice_depth(frame: Frame) -> float:
    return frame.thickness if frame.thickness and frame.has_size else float(np.linalg.norm(frame.steps[:, 0]))


def _unplaced_grid(path: Path, slices: Sequence[Frame]) -> tuple[Array, Unit]:
    """Return the affine and unit of slices without a position. A size counts only if all three sides are stated."""
    first = slices[0]
    width, height = np.diag(first.steps)
    depth = first.distance
    if len(slices) == 1:
        depth = _single_slice_depth(first)
    elif first.is_movie:
        log.warning("%s is a movie. Its frames are time points, but are read as slices, with no voxel size.", path)
        depth = None
    elif len({frame.location for frame in slices} - {None}) == len(slices):
        depth = abs(compute_step(slices, np.array([[frame.location] for frame in slices]))[0])
    elif first.has_size and depth is None:
        log.warning("%s states no distance between its slices, so it is read with no voxel size.", path)
    if first.has_size and depth:
        return np.diag([width, height, depth, 1]), "mm"
    shorter = min(width, height)
    return np.diag([width / shorter, height / shorter, 1, 1]), "voxel"


@ignore_pydicom_warnings()
def _decode(channels: Sequence[Sequence[Frame]], dtype: np.dtype[Any]) -> Array:
    rows, columns, colours = channels[0][0].shape
    array = np.empty((len(channels), colours, len(channels[0]), rows, columns), dtype)
    is_padding = np.zeros((len(channels), 1, *array.shape[2:]), bool)
    targets: dict[Path, dict[int, tuple[int, int]]] = defaultdict(dict)
    for channel, slices in enumerate(channels):
        for depth, frame in enumerate(slices):
            targets[frame.path][frame.index] = (channel, depth)
    for file, wanted in targets.items():
        with wrap_errors(file):
            for index, (values, padding) in enumerate(decode_frames(file)):
                if index not in wanted:
                    continue
                channel, depth = wanted[index]
                array[channel, :, depth] = np.moveaxis(values, -1, 0)
                is_padding[channel, 0, depth] = padding
    _darken_bright_padding(array, is_padding)
    return array.reshape(-1, *array.shape[2:]).transpose(0, 3, 2, 1)


def _darken_bright_padding(array: Array, is_padding: Array) -> None:
    """Give padding that is brighter than the whole image the image's lowest value, so that it looks empty."""
    if not is_padding.any() or is_padding.all():
        return
    is_image = ~is_padding
    if array.min(where=is_padding, initial=array.max()) > array.max(where=is_image, initial=array.min()):
        np.copyto(array, array.min(), where=is_padding)
