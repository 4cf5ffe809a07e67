"""Recognising the files that release 0.1 wrote, which carry a mark of their own and have no record. Read only."""

import csv
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from segwright.errors import InputError
from segwright.storage.digests import file_digest
from segwright.storage.text import read_json, read_text
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array
from segwright.volumes.formats import read
from segwright.volumes.formats.guards import naming_errors
from segwright.volumes.formats.names import ending, format_name

_MASK = "Segwright mask"
_PICTURE = "Segwright picture"
_EXPORT = b"made by segwright export"
_REPORT = b'<meta name="generator" content="Segwright">'
_PLAN_SEAL = "# Checksum {:08x}: once edited, this file is never overwritten.\n"
_SCORE_HEADER = re.compile(
    rb"case,(class,dice,iou,[a-z0-9_,]*_ml(,true_objects,[a-z0-9_,]*,voi_merge)?(,other_dice)?"
    rb"|true,predicted,(error,components|matched,f1|probability_of_true))\r?\n"
)
_BY_BOX = "box-"
_BOX_SIDES = {2: 2048, 3: 128}
_START_BYTES = 400
_MOST_METADATA = 2**20


def is_unedited(path: Path) -> bool:
    """Whether release 0.1 wrote the file, and nobody has edited it since, as far as its mark can tell."""
    if ending(path):
        return _software(path) == _PICTURE or _is_unedited_mask(path)
    if not path.is_file():
        return False
    try:
        return _RECOGNISERS.get(path.suffix.lower(), _is_plan)(path)
    except (InputError, zipfile.BadZipFile):  # then it is some other file
        return False


def is_mask(path: Path) -> bool:
    """Whether the header is that of a mask or a map. Editors keep it when they save."""
    return _software(path).startswith(_MASK)


def job_of(mask: Path) -> str | None:
    """The mark of the job in blocks that made the mask."""
    marks = _software(mask).removeprefix(_MASK).split()
    return marks[2] if is_mask(mask) and len(marks) == 3 else None


def cases_of(table: Path) -> list[str]:
    """The cases of a prediction's table."""
    if table.name == "confidence.csv":
        return [row[0] for row in _rows(table)[1:]]
    return _table_entry(table).get("cases", [])


def _is_unedited_mask(path: Path) -> bool:
    if not is_mask(path):
        return False
    marks = _software(path).removeprefix(_MASK).split()
    if not marks:
        return True
    try:
        mask = read(path)
        if not marks[0].startswith(_BY_BOX):
            return marks[0] == _checksum(part for channel in mask.in_order("zyx").array for part in channel)
        dims = len(mask.shape)
        boxes = Blocks(mask.shape, (_BOX_SIDES[dims],) * dims).boxes()
        return marks[0] == _BY_BOX + _checksum(map(mask.read, boxes))
    except InputError:  # a damaged mask cannot be shown to be unedited
        return False


def _checksum(parts: Iterable[Array]) -> str:
    """Of the values, whatever type holds them."""
    total = 0
    with np.errstate(invalid="ignore"):
        for part in parts:
            low = part.astype(np.uint8, order="C")
            total = zlib.crc32((low if np.array_equal(low, part) else part.astype(np.float64, order="C")).data, total)
    return f"{total:08x}"


def _software(path: Path) -> str:
    """The header's line that names the writer. Empty if the file cannot be read, or if arrays were added to it."""
    try:
        with naming_errors(path):
            reader = _SOFTWARE_READERS.get(format_name(path))
            return reader(path) if reader else ""
    except InputError:
        return ""


def _nifti_software(path: Path) -> str:
    from segwright.volumes.formats.nifti import load_image

    return load_image(path).header["descrip"].item().decode("latin-1")


def _itk_software(path: Path) -> str:
    with path.open("rb") as file:
        field = re.search(rb"\nSoftware ?:?= ?([^\r\n]*)", file.read(2**12))
    return field[1].decode("latin-1") if field else ""


def _picture_software(path: Path) -> str:
    from PIL.PngImagePlugin import PngImageFile

    with PngImageFile(path) as picture:
        return picture.info.get("Software", "")


def _tiff_software(path: Path) -> str:
    import tifffile

    with tifffile.TiffFile(path) as file:
        return file.pages.first.software


def _hdf5_software(path: Path) -> str:
    import h5py

    arrays: list[str] = []
    with h5py.File(path, "r", locking=False) as file:
        file.visititems(lambda name, item: arrays.append(name) if isinstance(item, h5py.Dataset) else None)
        return str(file.attrs.get("software", "")) if len(file) == len(arrays) == 1 else ""


def _zarr_software(path: Path) -> str:
    import zarr

    group = zarr.open_group(path, mode="r")
    return str(group.attrs.get("software", "")) if all(name.isdecimal() for name in group) else ""


def _n5_software(path: Path) -> str:
    arrays = [file for file in path.rglob("attributes.json") if "dimensions" in read_json(file)]
    return str(read_json(path / "attributes.json").get("software", "")) if len(arrays) == 1 else ""


def _is_table(path: Path) -> bool:
    """Of objects, of counts, boxes or classes, of confidences, or of scores."""
    of_objects = path.parent / ".checksums" / path.stem
    checksums = read_text(of_objects).split() if of_objects.exists() else _table_entry(path).get("checksums")
    if checksums:
        return file_digest(path) in checksums
    if path.name != "confidence.csv":
        return bool(_SCORE_HEADER.search(_start(path)))
    rows = _rows(path)
    are_ours = all(len(row) == 2 and re.fullmatch(r"\d\.\d{4}", row[1]) for row in rows[1:])
    return are_ours and rows[:1] == [["case", "confidence"]]


def _table_entry(table: Path) -> dict[str, list[str]]:
    index = table.parent / "predicted.json"
    stored = read_json(index) if index.exists() else None
    return stored.get("tables", {}).get(table.name, {}) if isinstance(stored, dict) else {}


def _rows(table: Path) -> list[list[str]]:
    return list(csv.reader(read_text(table).splitlines()))


def _is_json(path: Path) -> bool:
    """Scores, findings or a description of masks, laid out as it was written."""
    text = read_text(path)
    return text.startswith('{\n "format": ') and text == json.dumps(read_json(path), indent=1) + "\n"


def _is_plan(path: Path) -> bool:
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
    return lines[-1:] == [_PLAN_SEAL.format(zlib.crc32("".join(lines[:-1]).encode()))]


def _is_report(path: Path) -> bool:
    return _REPORT in _start(path)


def _is_safetensors_export(path: Path) -> bool:
    from segwright.storage.checkpoint import read_record

    return read_record(path).get("origin") == _EXPORT.decode()


def _is_onnx_export(path: Path) -> bool:
    return _EXPORT in path.read_bytes()[-_MOST_METADATA:]


def _is_zip_export(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _EXPORT


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES)


_SOFTWARE_READERS: dict[str, Callable[[Path], str]] = {
    "nifti": _nifti_software,
    "nrrd": _itk_software,
    "metaimage": _itk_software,
    "picture": _picture_software,
    "tiff": _tiff_software,
    "hdf5": _hdf5_software,
    "ome_zarr": _zarr_software,
    "n5": _n5_software,
}
_RECOGNISERS: dict[str, Callable[[Path], bool]] = {
    ".csv": _is_table,
    ".json": _is_json,
    ".html": _is_report,
    ".safetensors": _is_safetensors_export,
    ".onnx": _is_onnx_export,
    ".zip": _is_zip_export,
}
