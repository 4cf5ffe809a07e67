"""The format and the case name of a path.

An array inside a file is addressed as `FILE.h5/NAME`, one of a folder's DICOM series as `FOLDER/UID`, and one of a
microscope file's images, such as a stage position, by its number from 1: `FILE.nd2/3`. The annotations of one image in
a COCO file are `FILE.json/NAME`.
"""

import re
import unicodedata
import zipfile
from functools import lru_cache
from pathlib import Path

from segwright.errors import InputError
from segwright.logs import log
from segwright.storage.text import MAX_BYTES

SOFTWARE = "Segwright"  # the writer's name in the files that are written
READABLE_FORMATS = "NIfTI, Analyze, NRRD, MetaImage, DICOM, TIFF, PNG, JPEG, HDF5, Zarr, N5, ND2, LIF, CZI or MRC"
_SUFFIXES = {
    "nifti": ".nii.gz .nii .hdr.gz .hdr .img.gz .img",
    "nrrd": ".seg.nrrd .seg.nhdr .nrrd .nhdr",
    "metaimage": ".mha .mhd",
    "dicom": ".rtstruct.dcm .seg.dcm .dcm .dicom .ima",
    "picture": ".png .jpg .jpeg .bmp .gif",
    "tiff": ".ome.tif .ome.tiff .tif .tiff .svs .ndpi",
    "nd2": ".nd2",
    "lif": ".lif",
    "czi": ".czi",
    "mrc": ".mrc .mrc.gz .mrcs .rec",
    "hdf5": ".h5 .hdf5 .hdf",
    "ome_zarr": ".ome.zarr .zarr",
    "n5": ".n5",
    "tiles": ".json",
}
BIO_FORMATS = "Convert it to OME-TIFF: with Bio-Formats' bfconvert, or in Fiji by Plugins > Bio-Formats > Exporter."
_UNSUPPORTED_FORMATS = {
    ".lsm": f"a Zeiss LSM file. {BIO_FORMATS}",
    ".ims": f"an Imaris file. {BIO_FORMATS}",
    ".oib .oir .vsi": f"an Olympus file. {BIO_FORMATS}",
    ".dm3 .dm4": f"a Gatan DigitalMicrograph file. {BIO_FORMATS}",
    ".mrxs": "a 3DHistech slide. Export it as a pyramidal OME-TIFF, as QuPath can.",
    ".mgz .mgh .mnc": "a FreeSurfer or MINC file. Convert it: nib-convert FILE NEW.nii.gz",
    ".npy": "a bare NumPy array, with no axes or voxel size. Save it as TIFF, with tifffile.imwrite.",
    ".webp": "a WebP picture. Save it as PNG.",
}
_REFUSED = {end: advice for ends, advice in _UNSUPPORTED_FORMATS.items() for end in ends.split()}
_FORMATS = {end: name for name, ends in _SUFFIXES.items() for end in ends.split()} | dict.fromkeys(_REFUSED, "refused")
_FORMATS_OF_SEVERAL_IMAGES = ("tiff", "nd2", "lif", "czi")
_OUTLINE_EXTENSION = re.compile(r"\.(geojson|roi|zip|coco\.json|json)$", re.IGNORECASE)
_OUTLINE_FORMATS = {"geojson": "geojson", "roi": "imagej", "zip": "imagej", "coco.json": "coco"}
_JSON_KEYS = {  # a file has one word of each pattern
    "tiles": (b"tile_size",),
    "labelme": (b"shapes", b"shape_type|imagePath"),
    "coco": (b"annotations", b"images|image_id"),
    "geojson": (b"type", b"Feature|FeatureCollection|Polygon|MultiPolygon"),
}
CELLPOSE_ENDING = "_seg.npy"
CELLPOSE_REFUSAL = (
    "is Cellpose's pickle, which could run code when it is opened, so Segwright never does. Export its masks: "
    "in Cellpose by File > Save masks as PNG/tif, or with --save_tif."
)
_OFTEN_CONVERTED = ("refused", "nd2", "lif", "czi", "mrc")  # passed over beside a copy in another format
_UID = re.compile(r"\d+(\.\d+){2,}")


def container(path: Path) -> Path:
    """Return the file, or the Zarr, N5 or DICOM folder, that the path points into, or else the path itself."""
    if path.parent.suffix.lower() == ".json" and path.parent.is_file():
        return path.parent
    if _parse_extension(path):
        return path
    if is_series_in_folder(path) or image_number(path) is not None:
        return path.parent
    for parent in path.parents:
        kind = _FORMATS.get(_parse_extension(parent).lower())
        if (kind == "hdf5" and parent.is_file()) or (kind == "ome_zarr" and is_zarr(parent)) or _is_n5(parent):
            return parent
    return path


def outline_format(path: Path) -> str:
    """Return `geojson`, `imagej`, `labelme` or `coco` for an annotation file or a folder of ROIs, and otherwise ""."""
    if path.parent.suffix.lower() == ".json" and path.parent.is_file():
        return "coco" if outline_format(path.parent) == "coco" else ""
    if path.is_dir():
        return "imagej" if any(path.glob("[!.]*.[rR][oO][iI]")) and not image_files(path) else ""
    match = _OUTLINE_EXTENSION.search(path.name)
    extension = match[1].lower() if match else ""
    if extension in ("json", "zip") and path.is_file() and path.name != "dataset.json":
        return _identify(path).replace("tiles", "")
    return _OUTLINE_FORMATS.get(extension, "")


def outline_files(folder: Path) -> list[Path]:
    """Return the visible annotation files directly in a folder, sorted."""
    paths = (path for path in sorted(folder.iterdir()) if _OUTLINE_EXTENSION.search(path.name) and path.is_file())
    return [path for path in paths if not path.name.startswith(".") and outline_format(path)]


def image_number(path: Path) -> int | None:
    """Return the number by which the path names one of a file's images, if it does."""
    is_numbered = path.name.isdecimal() and holds_several_images(path.parent)
    return int(path.name) if is_numbered else None


def holds_several_images(path: Path) -> bool:
    """Return whether the path is a file in a format that can hold several images."""
    return _FORMATS.get(_match_extension(path.name).lower()) in _FORMATS_OF_SEVERAL_IMAGES and path.is_file()


def choose_image(file: Path, number: int | None, count: int) -> int:
    """Return the index of the image with that number, among a file's `count`. With no number, it is the first."""
    if number is None and count > 1:
        message = "%s holds %d more image(s). Only the first is read. A table of cases can name another: %s/2."
        log.warning(message, file, count - 1, file.name)
    if number is not None and not 1 <= number <= count:
        raise InputError(f"is not among the file's {count} image(s). Give a number from 1 to {count}.")
    return (number or 1) - 1


def is_series_in_folder(path: Path) -> bool:
    """Return whether the path names a DICOM series by its UID, among others in one folder."""
    return bool(_UID.fullmatch(path.name)) and not path.exists() and path.parent.is_dir() and not is_zarr(path.parent)


def exists(path: Path) -> bool:
    """Return whether the path, or the container that it points into, exists."""
    return container(path).exists()


def file_extension(path: Path) -> str:
    """Return the extension that identifies the format, in the file's letter case, or "" for an unknown format."""
    return _parse_extension(container(path))


def stem(path: Path) -> str:
    """Return the name without its extension, in Unicode NFC: macOS stores accents decomposed, but tables do not."""
    may_be_outlines = _OUTLINE_EXTENSION.search(path.name) or _OUTLINE_EXTENSION.search(path.parent.name)
    if may_be_outlines and not path.is_dir() and outline_format(path):
        return unicodedata.normalize("NFC", _OUTLINE_EXTENSION.sub("", path.name))
    name = container(path).name if path.name not in ("", "..") else path.resolve().name
    position = "" if image_number(path) is None else f"_s{path.name}"
    return unicodedata.normalize("NFC", name.removesuffix(file_extension(path)) + position)


def format_name(path: Path) -> str:
    """Return the name of the module that reads the path. A folder is a Zarr, an N5, a DICOM series or slices."""
    if is_zarr(path):
        return "ome_zarr"
    if is_series_in_folder(path):
        return "dicom"
    suffix = file_extension(path).lower()
    if path.is_dir() and _FORMATS.get(suffix) not in ("ome_zarr", "n5"):
        return "dicom" if any(map(is_dicom, image_files(innermost_folder(path)))) else "slices"
    if not suffix and outline_format(path):
        return "outlines"
    if path.name.endswith(CELLPOSE_ENDING):
        raise InputError(f"{path}: {CELLPOSE_REFUSAL}")
    if suffix in _REFUSED:
        raise InputError(f"{path}: Segwright does not read this format. It is {_REFUSED[suffix]}")
    if not suffix and not is_dicom(path):
        raise InputError(f"{path}: has an ending that Segwright does not read. Convert it to {READABLE_FORMATS}.")
    return _FORMATS.get(suffix, "dicom")


def is_zarr(path: Path) -> bool:
    """Return whether the path is a Zarr group or array."""
    return path.is_dir() and any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_collection(path: Path) -> bool:
    """Return whether the path is an ordinary folder, whose files may be cases or slices."""
    return path.is_dir() and not is_zarr(path) and not _is_n5(container(path))


def image_files(folder: Path) -> list[Path]:
    """Return the images directly in a folder, sorted, without hidden files such as macOS's `._a.tif`."""
    paths = (path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and not is_collection(path))
    found = drop_voxel_files([path for path in paths if _parse_extension(path) or path.is_dir() or is_dicom(path)])
    originals = {path for path in found if _FORMATS.get(file_extension(path).lower()) in _OFTEN_CONVERTED}
    converted = {stem(path) for path in found if path not in originals}
    converted |= {re.sub("(_cp)?(_masks?)?$", "", name) + "_seg" for name in converted}  # Cellpose's pickles
    return [path for path in found if path not in originals or stem(path) not in converted]


def subfolders(folder: Path) -> list[Path]:
    """Return the ordinary, visible folders directly in a folder, sorted."""
    return [path for path in sorted(folder.iterdir()) if is_collection(path) and not path.name.startswith((".", "__"))]


def innermost_folder(folder: Path) -> Path:
    """Return the folder at the end of a chain of single subfolders, as archives export patient/study/series."""
    while len(inner := subfolders(folder)) == 1 and not inner[0].is_symlink() and not image_files(folder):
        folder = inner[0]
    return folder


def drop_voxel_files(paths: list[Path]) -> list[Path]:
    """Return the paths without the data files that belong to a detached header in the list."""
    headers = {(path.parent, stem(path)) for path in paths if file_extension(path).lower().startswith(".hdr")}
    detached = any(file_extension(path).lower().endswith((".nhdr", ".mhd", ".mha")) for path in paths)
    return [
        path
        for path in paths
        if not (file_extension(path).lower().startswith(".img") and (path.parent, stem(path)) in headers)
        and not (detached and path.name.lower().endswith((".raw", ".zraw", ".raw.gz")))
    ]


def _parse_extension(path: Path) -> str:
    found = _match_extension(path.name)
    if found.lower() != ".json":
        return found
    return found if path.is_file() and _identify(path) == "tiles" else ""  # other JSON files lie beside images too


def _identify(path: Path) -> str:
    """Return the format of a JSON or ZIP file, by its content, or ""."""
    status = path.stat()
    return _identify_version(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(2**16)
def _identify_version(path: Path, version: object) -> str:
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
            return "imagej" if not names or any(name.lower().endswith(".roi") for name in names) else ""
        with path.open("rb") as file:
            text = file.read(MAX_BYTES)
    except (OSError, zipfile.BadZipFile):  # a damaged label is reported when it is read
        return "imagej" if path.suffix.lower() == ".zip" else ""
    return next(
        (kind for kind, keys in _JSON_KEYS.items() if all(re.search(b'"(%s)"' % key, text) for key in keys)), ""
    )


@lru_cache(2**16)  # called about eighty times for each file
def _match_extension(name: str) -> str:
    lower = name.lower()
    return next((name[-len(known) :] for known in _FORMATS if lower.endswith(known)), "")


def _is_n5(path: Path) -> bool:
    return path.name.lower().endswith(".n5") and path.is_dir()


def is_dicom(path: Path) -> bool:
    """Return whether the file is DICOM. A file without an extension, as scanners write, is judged by its content."""
    known = _parse_extension(path)
    if known or not path.is_file() or path.name.upper() == "DICOMDIR":
        return _FORMATS.get(known.lower()) == "dicom"
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"  # after a preamble
    except OSError as error:
        remedy = "Make it readable, or move it."
        raise InputError(f"{path}: cannot be opened ({error.strerror}), and may be a DICOM slice. {remedy}") from error
