"""NIfTI 1 and 2, and Analyze. The axes stay as stored (i, j, k); a fourth or fifth axis holds channels."""

import gzip
import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from segwright.errors import InputError, format_shape
from segwright.volumes.base import BaseVolume, LazyVoxels
from segwright.volumes.box import Array
from segwright.volumes.formats.guards import BEST_DEFLATION, capture_log, require_file_size
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.formats.nifti_grid import is_placed, mm_per_unit, read_grid

ORDER = "ijk"
_NIFTI_1 = (nib.Nifti1Image, nib.Nifti1Pair)
_NIFTI_2 = (nib.Nifti2Image, nib.Nifti2Pair)
_RGB = np.dtype([(name, "u1") for name in "RGB"])
_ANALYZE_TYPES = (np.uint8, np.int16, np.float32, _RGB)
_PACKING = {".nii": 1, ".img": 1, ".gz": BEST_DEFLATION}
_COLOUR_INTENTS = (2003, 2004)  # NIFTI_INTENT_RGB_VECTOR and _RGBA_VECTOR
_TIME_UNIT_CODES = (8, 16, 24)  # seconds, milliseconds and microseconds
_DEFAULT_TIME_STEPS = (0, 1, 1000)
_QFORM_FIELDS = ("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
_SFORM_FIELDS = ("sform_code", "srow_x", "srow_y", "srow_z")
_ANALYZE_FIELDS = ("orient", "origin", "vox_units")
log = logging.getLogger(__name__)


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the volume of a NIfTI or Analyze file."""
    image = load_image(path)
    return _make_volume(image, path, _read_raw_header(image)["pixdim"])


def load_image(path: Path) -> Any:
    """Return nibabel's image of a file."""
    # nibabel would say for each case that it fixes pixdim. `read_grid` judges the stored values itself.
    with capture_log(nib.imageglobals.logger, "pixdim"):
        return nib.load(path, mmap=False)


def from_nibabel(image: Any, name: object) -> BaseVolume:
    """Return the volume of any nibabel image, on the grid that its file would be read with."""
    with capture_log(nib.imageglobals.logger, "pixdim"):
        if isinstance(image, nib.AnalyzeImage):
            # As saving would, this brings the header up to date with an affine that was changed in place.
            image = type(image)(image.dataobj, image.affine, image.header)
        else:  # such as FreeSurfer's
            image = nib.Nifti1Image(np.asarray(image.dataobj, np.float32), image.affine)
    return _make_volume(image, name, image.header["pixdim"].copy())


def _make_volume(image: Any, name: object, stored_sizes: Array) -> BaseVolume:
    """Return the volume of a NIfTI or Analyze image. `stored_sizes` is its pixdim before nibabel fixed that."""
    header = image.header.copy()
    if sum(n > 1 for n in image.shape[3:]) > 1:
        raise InputError(
            f"has shape {format_shape(image.shape)}: both time points and channels. Save one time point a file."
        )
    if image.shape[3:] and max(image.shape[3:]) == 1:
        log.info("%s has a fourth axis of length 1, which is dropped.", name)
    header.stored_sizes = stored_sizes
    stated = header.get_best_affine() if image.affine is None else image.affine
    grid = read_grid(header, stated, header.stored_sizes)
    if grid.warning:
        log.warning("%s: %s.", name, grid.warning)
    header.affines = (grid.affine, *grid.other_affines)
    header.former_affine = grid.former_affine
    header.in_colour = bool(image.dataobj.dtype.names) or header.get("intent_code", 0) in _COLOUR_INTENTS
    header.channels_are_time = _states_time_step(header)
    if header.channels_are_time:
        log.info("%s: its header calls the fourth axis time. The %d frames are read as channels.", name, image.shape[3])
    return BaseVolume(_lazy_voxels(image.dataobj), grid.affine, unit=grid.unit, placed=is_placed(header), header=header)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume with only the geometry of the header that it was read with, whose text may name a patient."""
    array = _to_stored_array(volume)
    source = volume.header
    is_pair = ".nii" not in path.name.lower()[-7:]
    is_whole_grid = any(np.allclose(affine, volume.affine, atol=1e-12) for affine in getattr(source, "affines", ()))
    kinds = _NIFTI_2 if isinstance(source, nib.Nifti2Header) else _NIFTI_1
    image: Any
    if is_whole_grid and isinstance(source, nib.Nifti1Header):
        image = kinds[is_pair](array, None, dtype=array.dtype)  # given no affine, nibabel leaves the forms alone
        _copy_geometry(source, image.header, (*_QFORM_FIELDS, *_SFORM_FIELDS))
        image.header["xyzt_units"] = source["xyzt_units"] % 8
    elif is_whole_grid and is_pair:
        array = array if array.dtype in _ANALYZE_TYPES else array.astype(np.int32)
        in_own_unit = np.diag([*[1 / mm_per_unit(source)] * 3, 1]) @ volume.affine
        image = nib.Spm2AnalyzeImage(array, in_own_unit, dtype=array.dtype)
        _copy_geometry(source, image.header, _ANALYZE_FIELDS)
        image.header["pixdim"] = np.abs(image.header["pixdim"])
    else:
        image = kinds[is_pair](array, volume.affine, dtype=array.dtype)
        image.header.set_xyzt_units("mm" if volume.unit == "mm" else None)
    image.header["descrip"] = SOFTWARE
    image.to_filename(path)
    if isinstance(image, nib.Spm2AnalyzeImage):  # nibabel drops the sign of a voxel size, by which some viewers flip
        stored = _read_raw_header(image)
        _copy_geometry(source, stored, ())
        with image.file_map["header"].get_prepare_fileobj("wb") as file:
            stored.write_to(file)


def companions(path: Path) -> list[Path]:
    """Return the other files of a header and image pair."""
    files = [Path(part.filename) for part in load_image(path).file_map.values()]
    return [file for file in files if file != path]


def _lazy_voxels(stored: Any) -> LazyVoxels:
    """Return the channels-first voxels of an array, or of nibabel's proxy for one."""
    colours = stored.dtype.names  # the format does not scale these
    scaling = (stored.slope, stored.inter) if nib.is_proxy(stored) and not colours else (1.0, 0.0)
    shape = (math.prod(stored.shape[3:]) * len(colours or "1"), *map(int, stored.shape[:3]))
    dtype = np.dtype(np.uint8) if colours else stored.dtype
    return LazyVoxels(shape, dtype if scaling == (1, 0) else np.dtype(np.float64), partial(_read_box, stored, scaling))


def _read_box(stored: Any, scaling: tuple[float, float], key: tuple[slice, ...]) -> Array:
    is_in_file = isinstance(getattr(stored, "file_like", None), str)
    array = _read_from_file(stored, scaling, key[1:]) if is_in_file else np.asarray(stored[key[1:]])
    spatial = array.shape[: len(key) - 1]
    if array.dtype.names:
        array = structured_to_unstructured(array)
    return np.moveaxis(array.reshape(*spatial, -1), -1, 0)[key[0]]


def _read_from_file(proxy: Any, scaling: tuple[float, float], spans: tuple[slice, ...]) -> Array:
    file = Path(proxy.file_like)
    suffix = file.suffix.lower()
    if suffix in _PACKING:
        needed = math.prod(proxy.shape) * proxy.dtype.itemsize
        require_file_size(proxy.shape, needed, file.stat().st_size, _PACKING[suffix])
    layout = (proxy.shape, proxy.dtype, proxy.offset, *scaling)
    if suffix != ".gz":
        return ArrayProxy(str(file), layout, mmap=False)[spans]
    with gzip.open(file) as stream:
        array = ArrayProxy(stream, layout, mmap=False)[spans]
        _verify_checksum(stream)
    return array


def _to_stored_array(volume: BaseVolume) -> Array:
    if volume.looks_like_colours:
        return unstructured_to_structured(np.moveaxis(volume.array, 0, -1), _RGB)
    if volume.channels > 1:
        return np.moveaxis(volume.array.reshape(volume.channels, *(*volume.shape, 1)[:3]), 0, -1)
    return volume.array[0]


def _copy_geometry(source: Any, target: Any, fields: tuple[str, ...]) -> None:
    target["pixdim"][:4] = source.stored_sizes[:4]
    for field in fields:
        if field in source:
            target[field] = source[field]


def _states_time_step(header: Any) -> bool:
    """Return whether the fourth axis is time. Writers leave a time unit and a default step on channels too."""
    if "xyzt_units" not in header or math.prod(header.get_data_shape()[3:4]) == 1:
        return False
    has_time_unit = int(header["xyzt_units"]) & 0x38 in _TIME_UNIT_CODES
    return has_time_unit and float(header["pixdim"][4]) not in _DEFAULT_TIME_STEPS


def _verify_checksum(stream: gzip.GzipFile) -> None:
    """Read to the end, where gzip compares its checksum. nibabel stops at the last voxel."""
    try:
        while stream.read(2**20):
            pass
    except gzip.BadGzipFile as error:
        if not str(error).startswith("Not a gzipped file"):  # other bytes after a sound stream do no harm
            raise


def _read_raw_header(image: Any) -> Any:
    """Return the header as the file stores it, without nibabel's fixes."""
    with image.file_map.get("header", image.file_map["image"]).get_prepare_fileobj("rb") as file:
        return image.header_class(file.read(image.header_class.sizeof_hdr), check=False)
