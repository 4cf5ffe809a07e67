"""DICOM files and series, with axes (column, row, slice). Frame positions are used, so gantry tilt gives a shear."""

import filecmp
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.volumes.base import BaseVolume, DecodedOnce, Unit
from segwright.volumes.box import Array
from segwright.volumes.formats.dicom_frames import Frame, read_frames
from segwright.volumes.formats.dicom_pixels import decode_frames
from segwright.volumes.formats.dicom_tags import read_dataset
from segwright.volumes.formats.guards import wrap_errors
from segwright.volumes.formats.header import UnevenSlices
from segwright.volumes.formats.names import format_name, image_files, innermost_folder, is_series_in_folder
from segwright.volumes.orientation import LPS_TO_RAS, affine_from_steps

_SAME_POSITION_MM = 1e-3
_MAX_DRIFT_IN_SLICES = 0.25
_MAX_PLANES_A_SLICE = 8
_MAX_LONE_GAP = 2.5  # times the gaps beside it
_WARNING_FILTER = ("ignore", None, UserWarning, re.compile(r"pydicom\."), 0)


@contextmanager
def ignore_warnings() -> Iterator[None]:
    """Ignore pydicom's warnings about non-conforming files. Unlike `warnings.catch_warnings`, this is thread-safe."""
    filters: Any = warnings.filters
    filters.insert(0, _WARNING_FILTER)
    try:
        yield
    finally:
        with suppress(ValueError):  # the program may have reset its filters meanwhile
            filters.remove(_WARNING_FILTER)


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
    header = None
    if _is_uneven_by_design(slices):
        log.info("%s has uneven slices. It is read at the finest spacing, at which the others repeat.", path)
        step, nearest, header = _spread_slices(_stack_positions(slices))
        voxels = DecodedOnce((*shape[:-1], len(nearest)), dtype, lambda: _decode(channels, dtype)[..., nearest])
    elif len(slices) > 1:
        step = _compute_step(slices, _stack_positions(slices))
    else:
        normal = np.cross(*first.steps.T)
        step = normal / np.linalg.norm(normal) * first.thickness
    affine = LPS_TO_RAS @ affine_from_steps(np.column_stack([first.steps, step]), first.position)
    return BaseVolume(voxels, affine, unit="mm" if first.has_size else "voxel", header=header)


@ignore_warnings()
def read_patient_id(path: Path) -> str | None:
    """Return the PatientID of a DICOM file or series, or None if the ID is missing or the path is not DICOM."""
    if format_name(path) != "dicom":
        return None
    file = list_dicom_files(path)[0]
    with wrap_errors(file):
        return str(read_dataset(file, pixels=False).get("PatientID") or "").strip() or None


def _unplaced_grid(path: Path, slices: Sequence[Frame]) -> tuple[Array, Unit]:
    """Return the affine and unit of slices without a position. The unit is mm only if all three spacings are known."""
    first = slices[0]
    width, height = np.diag(first.steps)
    depth = first.distance
    if len(slices) == 1:
        depth = first.thickness
    elif first.is_movie:
        log.warning("%s is a movie. Its frames are time points, but are read as slices, with no voxel size.", path)
        depth = None
    elif len({frame.location for frame in slices} - {None}) == len(slices):
        depth = abs(_compute_step(slices, np.array([[frame.location] for frame in slices]))[0])
    elif first.has_size and depth is None:
        log.warning("%s states no distance between its slices, so it is read with no voxel size.", path)
    if first.has_size and depth:
        return np.diag([width, height, depth, 1]), "mm"
    shorter = min(width, height)
    return np.diag([width / shorter, height / shorter, 1, 1]), "voxel"


@ignore_warnings()
def _decode(channels: Sequence[Sequence[Frame]], dtype: np.dtype[Any]) -> Array:
    rows, columns, colours = channels[0][0].shape
    array = np.empty((len(channels), colours, len(channels[0]), rows, columns), dtype)
    is_padding = np.zeros((len(channels), 1, *array.shape[2:]), bool)
    targets: dict[tuple[Path, int], tuple[int, int]] = {}
    for channel, slices in enumerate(channels):
        targets |= {(frame.path, frame.index): (channel, depth) for depth, frame in enumerate(slices)}
    for file in dict.fromkeys(path for path, _ in targets):
        with wrap_errors(file):
            for index, (values, padding) in enumerate(decode_frames(file)):
                if (file, index) in targets:
                    channel, depth = targets[file, index]
                    array[channel, :, depth] = np.moveaxis(values, -1, 0)
                    is_padding[channel, 0, depth] = padding
    if is_padding.any() and not is_padding.all():
        darkest_padding = array.min(where=is_padding, initial=array.max())
        if darkest_padding > array.max(where=~is_padding, initial=array.min()):  # padding should look empty
            np.copyto(array, array.min(), where=is_padding)
    return array.reshape(-1, *array.shape[2:]).transpose(0, 3, 2, 1)


def list_dicom_files(path: Path) -> list[Path]:
    """Return the files of a DICOM file, folder or series in a folder."""
    if is_series_in_folder(path):
        files = _index_series(path.parent, path.parent.stat().st_mtime_ns).get(path.name)
        if not files:
            raise InputError(f"{path}: does not exist, and its folder holds no DICOM series of that UID.")
        return files
    if not path.is_dir():
        return [path]
    return [file for file in image_files(innermost_folder(path)) if format_name(file) == "dicom"]


@lru_cache(2**10)
@ignore_warnings()
def _index_series(folder: Path, version: int) -> dict[str, list[Path]]:
    """Return the files of each series in a folder. A damaged file is left out, since its series is not known."""
    files = defaultdict(list)
    for file in list_dicom_files(folder):
        with suppress(InputError):
            frames = read_frames(file)
            if not isinstance(frames, str):
                files[frames[0].series].append(file)
    return files


@ignore_warnings()
def read_series(path: Path) -> list[list[Frame]]:
    """Return the slices of each channel, in order. Echoes and other contrasts of the same slices are channels."""
    frames = _choose_main_stack(path, _read_all_frames(path))
    if frames[0].position is None:
        return [_sort_by_number(frames)]
    frames = _sort_by_position(frames)
    if _find_duplicate_position(frames) is None:
        return [frames]
    channels = _split_by_contrast(frames)
    log.info("%s holds %d echoes or contrasts of each slice, which are read as channels.", path, len(channels))
    return channels


def _compute_step(frames: Sequence[Frame], positions: Array) -> Array:
    """Return the step from each slice to the next, which must be the same throughout."""
    if not _is_even(positions):
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        widest = int(gaps.argmax())
        raise InputError(
            f"its slices are not evenly spaced: {frames[widest].name} and {frames[widest + 1].name} lie "
            f"{gaps.max():.3g} mm apart, and others {gaps.min():.3g} mm. Add any missing slice, or resample the "
            "series with dcm2niix or 3D Slicer."
        )
    return (positions[-1] - positions[0]) / (len(frames) - 1)


def _is_even(positions: Array) -> bool:
    even = np.linspace(positions[0], positions[-1], len(positions))
    drift = np.linalg.norm(positions - even, axis=1).max()
    return bool(drift <= _MAX_DRIFT_IN_SLICES * np.linalg.norm(even[1] - even[0]))


def _is_uneven_by_design(frames: Sequence[Frame]) -> bool:
    """Return whether the slices lie on one line with a spacing that changes, and none of them seems to be missing."""
    positions = _stack_positions(frames)
    if len(frames) < 3 or _is_even(positions):
        return False
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    on_line = positions[0] + np.outer(gaps.cumsum() / gaps.sum(), positions[-1] - positions[0])
    is_straight = np.linalg.norm(positions[1:] - on_line, axis=1).max() < np.linalg.norm(frames[0].steps[:, 0]) / 2
    padded = np.pad(gaps, 1, "reflect")
    ratios = gaps / np.maximum(padded[:-2], padded[2:])
    lacks_one = np.isclose(ratios, 2, rtol=0.02) & np.isclose(padded[:-2], padded[2:], rtol=0.02)
    lacks_slices = (lacks_one | (ratios > _MAX_LONE_GAP)).any()
    return bool(is_straight and not lacks_slices and gaps.mean() < _MAX_PLANES_A_SLICE * gaps.min())


def _spread_slices(positions: Array) -> tuple[Array, Array, UnevenSlices]:
    """Return the step of an even grid on which each slice has a plane, each plane's nearest slice, and the header."""
    heights = np.linalg.norm(positions - positions[0], axis=1)
    count = math.ceil(heights[-1] / np.diff(heights).min() - 0.01)
    heights *= count / heights[-1]
    own_planes = np.rint(heights).astype(int)
    nearest = np.abs(np.arange(count + 1)[:, None] - heights).round(3).argmin(1)
    nearest[own_planes] = np.arange(len(heights))
    return (positions[-1] - positions[0]) / count, nearest, UnevenSlices(tuple(own_planes[nearest].tolist()))


def _stack_positions(frames: Sequence[Frame]) -> Array:
    return np.array([frame.position for frame in frames])


def _read_all_frames(path: Path) -> list[Frame]:
    """Return the frames, leaving out objects that are not images, and exact copies of a file."""
    frames: list[Frame] = []
    errors = []
    first_copies: dict[str, Path] = {}
    for file in list_dicom_files(path):
        file_frames = read_frames(file)
        if isinstance(file_frames, str):
            errors.append(f"{file}: {file_frames}")
            continue
        first = first_copies.setdefault(file_frames[0].instance, file)
        if first == file or not filecmp.cmp(first, file, shallow=False):
            frames += file_frames
    if not frames:
        raise InputError(errors[0])
    return frames


def _choose_main_stack(path: Path, frames: Sequence[Frame]) -> list[Frame]:
    """Return the frames of the scan, without localisers, doses, screenshots and lone images beside it."""
    files = {frame.path for frame in frames}
    is_renamed = len({frame.series for frame in frames}) == len(files)  # as some anonymisers leave a series
    loose = files - {frame.path for frame in frames if frame.index} if is_renamed else set()
    groups: list[list[Frame]] = []
    for frame in frames:
        same_series = (g for g in groups if g[0].series == frame.series or {g[0].path, frame.path} <= loose)
        group = next((group for group in same_series if _have_same_grid(group[0], frame)), None)
        if group is None:
            groups.append([frame])
        else:
            group.append(frame)
    best = max(map(_rank_stack, groups))
    stacks = [group for group in groups if _rank_stack(group) == best]
    if len(stacks) > 1:
        found = format_list(f"{group[0].description or group[0].name} ({len(group)} image(s))" for group in stacks)
        remedy = "Give each a folder of its own, or split them with dcm2niix."
        raise InputError(f"holds several DICOM series, or stacks on different grids: {found}. {remedy}")
    others = [frame.name for group in groups if group is not stacks[0] for frame in group]
    if others:
        log.warning("%s: these images are no part of its series, and are passed over: %s.", path, format_list(others))
    return stacks[0]


def _have_same_grid(first: Frame, second: Frame) -> bool:
    is_alike = first.shape == second.shape and (first.position is None) == (second.position is None)
    return is_alike and bool(np.abs(first.steps - second.steps).max() <= 0.01 * np.abs(first.steps).max())


def _rank_stack(group: Sequence[Frame]) -> tuple[bool, bool, bool]:
    """Return a key that is highest for the group that is most like a scan."""
    return not group[0].is_auxiliary, len(group) > 1, group[0].position is not None


def _sort_by_number(frames: Sequence[Frame]) -> list[Frame]:
    """Sort frames that have no position by instance number, unless their slice locations contradict it."""
    if len({frame.path for frame in frames}) == 1:
        return list(frames)
    if any(frame.index for frame in frames) or frames[0].modality in ("CR", "DX", "MG"):  # radiographs
        raise InputError("its DICOM files are separate pictures or movies, not slices. Give each file as a case.")
    is_numbered = len({frame.number for frame in frames} - {None}) == len(frames)
    is_located = len({frame.location for frame in frames} - {None}) == len(frames)
    if not is_numbered and not is_located:
        raise InputError("its DICOM files have no positions or numbers to order them by. Give each as a case.")
    by_number = sorted(frames, key=lambda frame: frame.number or 0)
    by_location = sorted(frames, key=lambda frame: frame.location or 0)
    return by_location if is_located and not (is_numbered and by_number == by_location[::-1]) else by_number


def _sort_by_position(frames: Sequence[Frame]) -> list[Frame]:
    """Sort frames along their normal. A single file in descending order keeps that order, as in other readers."""
    heights = _stack_positions(frames) @ np.cross(*frames[0].steps.T)
    is_one_file = len({frame.path for frame in frames}) == 1
    if is_one_file and (np.diff(heights) < 0).all():
        return list(frames)
    return [frames[index] for index in np.argsort(heights, kind="stable")]


def _find_duplicate_position(frames: Sequence[Frame]) -> tuple[Frame, Frame] | None:
    """Return the first two of the sorted frames that have the same position, or None."""
    gaps = np.linalg.norm(np.diff(_stack_positions(frames), axis=0), axis=1)
    return next((pair for pair, gap in zip(pairwise(frames), gaps, strict=True) if gap < _SAME_POSITION_MM), None)


def _split_by_contrast(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Split sorted frames into channels that each contain every position once."""
    contrast = attrgetter("image_type", "timings")
    channels = [list(channel) for _, channel in groupby(sorted(frames, key=contrast), contrast)]
    for channel in channels:
        repeat = _find_duplicate_position(channel)
        if repeat:
            raise InputError(
                f"{repeat[0].name} and {repeat[1].name} lie at one position, as the time points of a cine or dynamic "
                "scan do, or repeated images. Give each time point a folder, or split the series with dcm2niix."
            )
        is_full = len(channel) == len(channels[0])
        if not is_full or not np.allclose(_stack_positions(channel), _stack_positions(channels[0]), rtol=0, atol=0.05):
            cause = "several of its images lie at one position, as echoes do, but not each contrast has the same slices"
            raise InputError(f"{cause}. Add the missing files, or split the series with dcm2niix.")
    return channels
