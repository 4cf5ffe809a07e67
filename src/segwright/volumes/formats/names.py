"""Which format a path is, and what its case is called. An array inside a file is addressed as `FILE.h5/NAME`."""

import re
import unicodedata
from functools import lru_cache
from pathlib import Path

from segwright.errors import InputError
from segwright.storage.text import MAX_BYTES

READABLE = "NIfTI, Analyze, NRRD, MetaImage, DICOM, TIFF, PNG, JPEG, HDF5, Zarr or N5"
_ENDINGS = {
    "nifti": ".nii.gz .nii .hdr.gz .hdr .img.gz .img",
    "nrrd": ".seg.nrrd .seg.nhdr .nrrd .nhdr",
    "metaimage": ".mha .mhd",
    "dicom": ".dcm .dicom .ima",
    "picture": ".png .jpg .jpeg .bmp .gif",
    "tiff": ".ome.tif .ome.tiff .tif .tiff",
    "hdf5": ".h5 .hdf5 .hdf",
    "ome_zarr": ".ome.zarr .zarr",
    "n5": ".n5",
}
BIO_FORMATS = "Convert it to OME-TIFF: with Bio-Formats' bfconvert, or in Fiji by Plugins > Bio-Formats > Exporter."
_REFUSED = {
    ".czi": f"is a Zeiss CZI file. {BIO_FORMATS}",
    ".lsm": f"is a Zeiss LSM file. {BIO_FORMATS}",
    ".nd2": f"is a Nikon ND2 file. {BIO_FORMATS}",
    ".lif": f"is a Leica LIF file. {BIO_FORMATS}",
    ".ims": f"is an Imaris file. {BIO_FORMATS}",
    **dict.fromkeys([".oib", ".oir", ".vsi"], f"is an Olympus file. {BIO_FORMATS}"),
    **dict.fromkeys([".dm3", ".dm4"], f"is a Gatan DigitalMicrograph file. {BIO_FORMATS}"),
    **dict.fromkeys(
        [".mrc", ".mrc.gz", ".mrcs", ".rec"], f"is an MRC file. {BIO_FORMATS} IMOD's mrc2tif -s also does."
    ),
    **dict.fromkeys([".svs", ".ndpi", ".mrxs"], "is a whole slide. Export regions of it as OME-TIFF, as QuPath can."),
    **dict.fromkeys([".mgz", ".mgh", ".mnc"], "is a FreeSurfer or MINC file. Convert it: nib-convert FILE NEW.nii.gz"),
    ".npy": "is a bare NumPy array, with no axes or voxel size. Save it as TIFF, with tifffile.imwrite.",
    ".webp": "is a WebP picture. Save it as PNG.",
}
_FORMATS = {end: name for name, ends in _ENDINGS.items() for end in ends.split()} | dict.fromkeys(_REFUSED, "refused")
_FORMATS[_TILES := ".json"] = "tiles"
_VOXEL_FILE = re.compile(r".*\.(z?raw|raw\.gz)", re.IGNORECASE)
_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_DICOM_MARK = slice(128, 132)


def container(path: Path) -> Path:
    """The HDF5 file, or the Zarr or N5 folder, that the path points into, or the path itself."""
    if _own_ending(path):
        return path
    for parent in path.parents:
        kind = _FORMATS.get(_own_ending(parent).lower())
        if (kind == "hdf5" and parent.is_file()) or (kind == "ome_zarr" and is_zarr(parent)) or _is_n5(parent):
            return parent
    return path


def exists(path: Path) -> bool:
    return container(path).exists()


def ending(path: Path) -> str:
    """The ending that names the format, in the file's own letter case. Empty if no format has it."""
    return _own_ending(container(path))


def stem(path: Path) -> str:
    """With accents composed, since macOS stores them apart and a table does not."""
    name = container(path).name if path.name not in ("", "..") else path.resolve().name
    return unicodedata.normalize("NFC", name.removesuffix(ending(path)))


def format_name(path: Path) -> str:
    """The module that reads the path. A folder is a Zarr, a DICOM series or a stack of slices."""
    if is_zarr(path):
        return "ome_zarr"
    if ending(path).lower() == ".n5":
        return "n5"
    if path.is_dir() and ending(path).lower() not in _ENDINGS["ome_zarr"].split():
        return "dicom" if any(map(_is_dicom, image_files(innermost(path)))) else "slices"
    if cause := _REFUSED.get(ending(path).lower()):
        raise InputError(f"{path}: Segwright does not read this format. It {cause}")
    if not ending(path) and not _is_dicom(path):
        raise InputError(f"{path}: has an ending that Segwright does not read. Convert it to {READABLE}.")
    return _FORMATS.get(ending(path).lower(), "dicom")


def is_zarr(path: Path) -> bool:
    return path.is_dir() and any((path / mark).is_file() for mark in _ZARR_MARKS)


def is_collection(path: Path) -> bool:
    """True for an ordinary folder, whose files may be cases or slices."""
    return path.is_dir() and not is_zarr(path) and not _is_n5(container(path))


def image_files(folder: Path) -> list[Path]:
    """The images directly in a folder. Hidden files, such as macOS's `._a.tif`, are none."""
    paths = (path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and not is_collection(path))
    found = headers_only([path for path in paths if _own_ending(path) or path.is_dir() or _is_dicom(path)])
    converted = {stem(path) for path in found if ending(path).lower() not in _REFUSED}
    return [path for path in found if ending(path).lower() not in _REFUSED or stem(path) not in converted]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if is_collection(path) and not path.name.startswith((".", "__"))]


def innermost(folder: Path) -> Path:
    """Archives export a series as patient/study/series."""
    while len(inner := subfolders(folder)) == 1 and not inner[0].is_symlink() and not image_files(folder):
        folder = inner[0]
    return folder


def headers_only(paths: list[Path]) -> list[Path]:
    """Without the files that hold the voxels of a header among them."""
    headers = {(path.parent, stem(path)) for path in paths if ending(path).lower().startswith(".hdr")}
    detached = any(ending(path).lower().endswith((".nhdr", ".mhd", ".mha")) for path in paths)
    return [
        path
        for path in paths
        if not (ending(path).lower().startswith(".img") and (path.parent, stem(path)) in headers)
        and not (detached and _VOXEL_FILE.fullmatch(path.name))
    ]


def _own_ending(path: Path) -> str:
    found = _ending_of(path.name)
    return "" if found.lower() == _TILES and not _lists_tiles(path) else found


@lru_cache(2**16)  # it is asked some eighty times for each file
def _ending_of(name: str) -> str:
    lower = name.lower()
    return next((name[-len(known) :] for known in _FORMATS if lower.endswith(known)), "")


def _is_n5(path: Path) -> bool:
    return path.name.lower().endswith(".n5") and path.is_dir()


def _lists_tiles(path: Path) -> bool:
    """Other JSON files lie beside images too."""
    return path.is_file() and path.stat().st_size <= MAX_BYTES and b'"tile_size"' in path.read_bytes()


def _is_dicom(path: Path) -> bool:
    """Scanners name their files without an ending."""
    if (known := _own_ending(path)) or not path.is_file() or path.name.upper() == "DICOMDIR":
        return _FORMATS.get(known.lower()) == "dicom"
    try:
        with path.open("rb") as file:
            return file.read(_DICOM_MARK.stop)[_DICOM_MARK] == b"DICM"
    except OSError as error:
        raise InputError(
            f"{path}: cannot be opened ({error.strerror}), and may be a DICOM slice. Make it readable, or move it."
        ) from error
