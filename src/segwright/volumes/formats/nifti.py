"""NIfTI 1 and 2, and Analyze. The axes stay as stored (i, j, k); a fourth or fifth axis becomes channels."""

import gzip
import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from segwright.errors import InputError, format_shape
from segwright.logs import log
from segwright.volumes.base import BaseVolume, LazyVoxels, Unit, is_invertible
from segwright.volumes.box import Array
from segwright.volumes.formats.guards import MAX_GZIP_RATIO, capture_log, require_file_size
from segwright.volumes.formats.header import MM_PER_UNIT
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.orientation import affine_from_steps

ORDER = "ijk"
_NIFTI_1 = (nib.Nifti1Image, nib.Nifti1Pair)
_NIFTI_2 = (nib.Nifti2Image, nib.Nifti2Pair)
_RGB = np.dtype([(name, "u1") for name in "RGB"])
_ANALYZE_TYPES = (np.uint8, np.int16, np.float32, _RGB)
_MAX_RATIO_BY_EXTENSION = {".nii": 1, ".img": 1, ".gz": MAX_GZIP_RATIO}
_COLOUR_INTENTS = (2003, 2004)  # NIFTI_INTENT_RGB_VECTOR and _RGBA_VECTOR
_TIME_UNIT_CODES = (8, 16, 24)  # seconds, milliseconds and microseconds
_DEFAULT_TIME_STEPS = (0, 1, 1000)  # writers leave a time unit and such a step on channels too
_QFORM_FIELDS = ("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
_UNIT_BY_CODE = {1: "m", 3: "um"}  # millimetres and "unknown" are both read as mm
_SUBJECT_SPACES = (1, 2)  # the scanner's, or aligned to another scan; an affine to a template scales on purpose


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the volume of a NIfTI or Analyze file."""
    image = load_image(path)
    return _make_volume(image, path, _read_raw_header(image)["pixdim"])


def load_image(path: Path) -> Any:
    """Return nibabel's image of a file."""
    # nibabel would log its pixdim fixes for every case. `_read_grid` checks the stored values itself.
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
    """Return the volume of a nibabel image. `stored_sizes` is its pixdim before nibabel's fixes."""
    header = image.header.copy()
    if sum(n > 1 for n in image.shape[3:]) > 1:
        shape = format_shape(image.shape)
        raise InputError(f"has shape {shape}: both time points and channels. Save one time point a file.")
    if image.shape[3:] and max(image.shape[3:]) == 1:
        log.info("%s has a fourth axis of length 1, which is dropped.", name)
    header.stored_sizes = stored_sizes
    stated = header.get_best_affine() if image.affine is None else image.affine
    affine, unit, other_affines = _read_grid(header, stated, name)
    header.affines = (affine, *other_affines)  # other programs may read any of them, and write it into the label
    former = other_affines[0] if other_affines else affine  # reader version 1 uses nibabel's affine, in mm
    is_same = unit == "mm" and np.array_equal(former, affine)
    header.former_affine = None if is_same or not is_invertible(former) else former
    header.in_colour = bool(image.dataobj.dtype.names) or header.get("intent_code", 0) in _COLOUR_INTENTS
    has_time_unit = int(header.get("xyzt_units", 0)) & 0x38 in _TIME_UNIT_CODES and math.prod(image.shape[3:4]) != 1
    header.channels_are_time = has_time_unit and float(header["pixdim"][4]) not in _DEFAULT_TIME_STEPS
    if header.channels_are_time:
        log.info("%s: its header calls the fourth axis time. The %d frames are read as channels.", name, image.shape[3])
    placed = bool(header.get("qform_code", 0) or (header.get("sform_code", 0) and header.get_sform()[:3, :2].any()))
    return BaseVolume(_lazy_voxels(image.dataobj), affine, unit=unit, placed=placed, header=header)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume. Only geometry is copied from the source header, whose text may name a patient."""
    array = volume.array[0]
    if volume.looks_like_colours:
        array = unstructured_to_structured(np.moveaxis(volume.array, 0, -1), _RGB)
    elif volume.channels > 1:
        array = np.moveaxis(volume.array.reshape(volume.channels, *(*volume.shape, 1)[:3]), 0, -1)
    source = volume.header
    is_pair = ".nii" not in path.name.lower()[-7:]
    is_source_grid = any(np.allclose(affine, volume.affine, atol=1e-12) for affine in getattr(source, "affines", ()))
    kinds = _NIFTI_2 if isinstance(source, nib.Nifti2Header) else _NIFTI_1
    image: Any
    if is_source_grid and isinstance(source, nib.Nifti1Header):
        image = kinds[is_pair](array, None, dtype=array.dtype)  # given no affine, nibabel leaves the forms alone
        _copy_geometry(source, image.header, (*_QFORM_FIELDS, "sform_code", "srow_x", "srow_y", "srow_z"))
        image.header["xyzt_units"] = source["xyzt_units"] % 8
    elif is_source_grid and is_pair:
        array = array if array.dtype in _ANALYZE_TYPES else array.astype(np.int32)
        in_source_unit = np.diag([*[1 / mm_per_unit(source)] * 3, 1]) @ volume.affine
        image = nib.Spm2AnalyzeImage(array, in_source_unit, dtype=array.dtype)
        _copy_geometry(source, image.header, ("orient", "origin", "vox_units"))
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
    return [Path(part.filename) for part in load_image(path).file_map.values() if Path(part.filename) != path]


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
    values = structured_to_unstructured(array) if array.dtype.names else array
    return np.moveaxis(values.reshape(*array.shape[: len(key) - 1], -1), -1, 0)[key[0]]


def _read_from_file(proxy: Any, scaling: tuple[float, float], spans: tuple[slice, ...]) -> Array:
    file = Path(proxy.file_like)
    suffix = file.suffix.lower()
    if suffix in _MAX_RATIO_BY_EXTENSION:
        needed = math.prod(proxy.shape) * proxy.dtype.itemsize
        require_file_size(proxy.shape, needed, file.stat().st_size, _MAX_RATIO_BY_EXTENSION[suffix])
    layout = (proxy.shape, proxy.dtype, proxy.offset, *scaling)
    if suffix != ".gz":
        return ArrayProxy(str(file), layout, mmap=False)[spans]
    is_whole = all(len(range(length)[span]) == length for length, span in zip(proxy.shape, spans, strict=False))
    if is_whole and scaling == (1, 0):
        with suppress(ImportError, RuntimeError, ValueError):  # the stream below reads more, and explains any damage
            return _inflate_at_once(file, proxy)
    with gzip.open(file) as stream:
        array = ArrayProxy(stream, layout, mmap=False)[spans]
        try:
            while stream.read(2**20):  # nibabel stops at the last voxel, but gzip compares its checksum at the end
                pass
        except gzip.BadGzipFile as error:
            if not str(error).startswith("Not a gzipped file"):  # other bytes after a valid stream do no harm
                raise
    return array


def _inflate_at_once(file: Path, proxy: Any) -> Array:
    """Return the unscaled voxels of a file of one gzip member. libdeflate takes a third of zlib's time."""
    import imagecodecs

    size = proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize
    content = imagecodecs.gzip_decode(file.read_bytes(), out=np.empty(size, np.uint8).data)
    return np.frombuffer(content, proxy.dtype, offset=proxy.offset).reshape(proxy.shape, order="F")


def _copy_geometry(source: Any, target: Any, fields: tuple[str, ...]) -> None:
    target["pixdim"][:4] = source.stored_sizes[:4]
    for field in fields:
        if field in source:
            target[field] = source[field]


def _read_raw_header(image: Any) -> Any:
    """Return the header as the file stores it, without nibabel's fixes."""
    with image.file_map.get("header", image.file_map["image"]).get_prepare_fileobj("rb") as file:
        return image.header_class(file.read(image.header_class.sizeof_hdr), check=False)


def _read_grid(header: Any, affine: Array, name: object) -> tuple[Array, Unit, list[Array]]:
    """Return the affine from the sform, qform and pixdim, its unit, and the header's affines, nibabel's first."""
    is_used = np.array([*header.get_data_shape(), 1, 1][:3]) > 1
    scale = np.diag([*[mm_per_unit(header)] * 3, 1])
    affine = scale @ affine
    sizes = np.abs(header.stored_sizes[1:4].astype(float)) * mm_per_unit(header)
    has_sizes = bool((np.isfinite(sizes) & (sizes > 0))[is_used].all())
    forms = [affine]
    with suppress(ValueError):  # a quaternion that is not a rotation is harmless if there is an sform
        if header.get("qform_code", 0) and is_invertible(header.get_qform()):
            forms.append(scale @ header.get_qform())
    if header.get("sform_code", 0):
        if not is_used[2] and not affine[:3, 2].any():
            affine = affine_from_steps(affine[:3, :2], affine[:3, 3])
        if is_invertible(affine):
            sizes = sizes if has_sizes else np.full(3, mm_per_unit(header))
            return _fix_sform(header, affine, forms, sizes, is_used, name), "mm", forms
        affine = forms[1] if len(forms) > 1 else scale @ header.get_base_affine()
    if has_sizes:
        return affine, "mm", []
    if sizes.any():
        log.warning("%s: its pixdim is %s, so it is read with no voxel size.", name, format_shape(sizes.tolist()))
    return affine / [*np.linalg.norm(affine[:3, :3], axis=0), 1], "voxel", forms


def mm_per_unit(header: Any) -> float:
    """Return the length of the header's spatial unit in mm."""
    if "xyzt_units" in header:
        return MM_PER_UNIT[_UNIT_BY_CODE.get(int(header["xyzt_units"]) % 8, "mm")]
    unit = header["vox_units"].item().strip(b" .\0").lower()
    return MM_PER_UNIT[unit.decode()] if unit in (b"m", b"cm", b"um") else 1.0


def _fix_sform(header: Any, sform: Array, forms: list[Array], sizes: Array, is_used: Array, name: object) -> Array:
    """Return the sform, unless it was left at unit scale although pixdim has a real voxel size."""
    steps = np.linalg.norm(sform[:3, :3], axis=0)
    unit = mm_per_unit(header)
    sizes = np.where(is_used, sizes, steps)
    agree = np.allclose(steps, sizes, rtol=0.02, atol=0)
    if agree or header["sform_code"] not in _SUBJECT_SPACES or np.allclose(sizes[is_used] / unit, 1):
        return sform
    stated = f"sform has voxels of {format_shape(steps.tolist())} mm, but its pixdim {format_shape(sizes.tolist())} mm"
    if not np.allclose(steps / unit, 1, atol=1e-4):
        log.warning("%s: its %s. The sform is taken.", name, stated)
        return sform
    log.warning("%s: its %s. As the sform seems unset, pixdim is taken.", name, stated)
    return forms[1] if len(forms) > 1 else sform * [*sizes / steps, 1]
