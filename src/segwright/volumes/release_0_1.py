"""Recognising the files that release 0.1 wrote. They have a signature inside, and no record in `storage.origins`."""

import csv
import json
import re
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from segwright.errors import InputError
from segwright.storage.digests import file_digest
from segwright.storage.text import read_json, read_text
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array
from segwright.volumes.formats import read_file
from segwright.volumes.formats.guards import wrap_errors
from segwright.volumes.formats.names import file_extension, format_name

_MASK_SIGNATURE = "Segwright mask"
_EXPORT_SIGNATURE = b"made by segwright export"
_PLAN_CHECKSUM_LINE = "# Checksum {:08x}: once edited, this file is never overwritten.\n"
_SCORE_HEADER = re.compile(
    rb"case,(class,dice,iou,[a-z0-9_,]*_ml(,true_objects,[a-z0-9_,]*,voi_merge)?(,other_dice)?"
    rb"|true,predicted,(error,components|matched,f1|probability_of_true))\r?\n"
)
_BOXWISE_CHECKSUM_PREFIX = "box-"


def is_unedited(path: Path) -> bool:
    """Return whether release 0.1 wrote the file, and nobody has edited it since, as far as its signature shows."""
    try:
        return _is_unedited_image(path) if file_extension(path) else path.is_file() and _is_unedited_file(path)
    except (InputError, zipfile.BadZipFile):  # it is damaged, or some other file
        return False


def is_mask(path: Path) -> bool:
    """Return whether the header has release 0.1's signature for a mask or a map. Editors keep it when they save."""
    return _read_signature(path).startswith(_MASK_SIGNATURE)


def read_job(mask: Path) -> str | None:
    """Return the digest of the blockwise job that made the mask."""
    signature = _read_signature(mask)
    words = signature.removeprefix(_MASK_SIGNATURE).split()
    return words[2] if signature.startswith(_MASK_SIGNATURE) and len(words) == 3 else None


def read_cases(table: Path) -> list[str]:
    """Return the cases in a table of predictions."""
    if table.name == "confidence.csv":
        return [row[0] for row in _read_rows(table)[1:]]
    return _read_table_entry(table).get("cases", [])


def _is_unedited_image(path: Path) -> bool:
    signature = _read_signature(path)
    if not signature.startswith(_MASK_SIGNATURE):
        return signature == "Segwright picture"
    words = signature.removeprefix(_MASK_SIGNATURE).split()
    if not words:
        return True
    mask = read_file(path)
    if not words[0].startswith(_BOXWISE_CHECKSUM_PREFIX):
        return words[0] == _checksum(part for channel in mask.in_order("zyx").array for part in channel)
    boxes = Blocks(mask.shape, (2048, 2048) if len(mask.shape) == 2 else (128, 128, 128)).boxes()
    return words[0] == _BOXWISE_CHECKSUM_PREFIX + _checksum(map(mask.read, boxes))


def _checksum(parts: Iterable[Array]) -> str:
    """Return a checksum of the values, independent of their dtype."""
    total = 0
    with np.errstate(invalid="ignore"):
        for part in parts:
            low = part.astype(np.uint8, order="C")
            total = zlib.crc32((low if np.array_equal(low, part) else part.astype(np.float64, order="C")).data, total)
    return f"{total:08x}"


def _read_signature(path: Path) -> str:
    """Return the header's software field, or "" if the file is unreadable or has had arrays added to it."""
    with suppress(InputError), wrap_errors(path):
        match format_name(path):
            case "nifti":
                from segwright.volumes.formats.nifti import load_image

                return load_image(path).header["descrip"].item().decode("latin-1")
            case "nrrd" | "metaimage":
                field = re.search(rb"\nSoftware ?:?= ?([^\r\n]*)", _read_start(path, 2**12))
                return field[1].decode("latin-1") if field else ""
            case "picture":
                from PIL.PngImagePlugin import PngImageFile

                with PngImageFile(path) as picture:
                    return picture.info.get("Software", "")
            case "tiff":
                import tifffile

                with tifffile.TiffFile(path) as tiff:
                    return tiff.pages.first.software
            case "hdf5":
                import h5py

                arrays: list[str] = []
                with h5py.File(path, "r", locking=False) as file:
                    file.visititems(lambda name, item: arrays.append(name) if isinstance(item, h5py.Dataset) else None)
                    return str(file.attrs.get("software", "")) if len(file) == len(arrays) == 1 else ""
            case "ome_zarr":
                import zarr

                group = zarr.open_group(path, mode="r")
                return str(group.attrs.get("software", "")) if all(name.isdecimal() for name in group) else ""
            case "n5":
                count = sum("dimensions" in read_json(file) for file in path.rglob("attributes.json"))
                return str(read_json(path / "attributes.json").get("software", "")) if count == 1 else ""
    return ""


def _is_unedited_file(path: Path) -> bool:
    match path.suffix.lower():
        case ".csv":
            return _is_unedited_table(path)
        case ".json":  # scores, predictions or a description of masks, laid out as it was written
            text = read_text(path)
            return text.startswith('{\n "format": ') and text == json.dumps(read_json(path), indent=1) + "\n"
        case ".html":
            return b'<meta name="generator" content="Segwright">' in _read_start(path)
        case ".safetensors":
            from segwright.storage.checkpoint import read_record

            return read_record(path).get("origin") == _EXPORT_SIGNATURE.decode()
        case ".onnx":
            return _EXPORT_SIGNATURE in path.read_bytes()[-(2**20) :]  # the metadata come last
        case ".zip":
            with zipfile.ZipFile(path) as archive:
                return archive.comment == _EXPORT_SIGNATURE
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
    return lines[-1:] == [_PLAN_CHECKSUM_LINE.format(zlib.crc32("".join(lines[:-1]).encode()))]


def _is_unedited_table(path: Path) -> bool:
    sidecar = path.parent / ".checksums" / path.stem
    checksums = read_text(sidecar).split() if sidecar.exists() else _read_table_entry(path).get("checksums")
    if checksums:
        return file_digest(path) in checksums
    if path.name != "confidence.csv":
        return bool(_SCORE_HEADER.search(_read_start(path)))
    rows = _read_rows(path)
    is_valid = all(len(row) == 2 and re.fullmatch(r"\d\.\d{4}", row[1]) for row in rows[1:])
    return is_valid and rows[:1] == [["case", "confidence"]]


def _read_table_entry(table: Path) -> dict[str, list[str]]:
    index = table.parent / "predicted.json"
    stored = read_json(index) if index.exists() else None
    return stored.get("tables", {}).get(table.name, {}) if isinstance(stored, dict) else {}


def _read_rows(table: Path) -> list[list[str]]:
    return list(csv.reader(read_text(table).splitlines()))


def _read_start(path: Path, size: int = 400) -> bytes:
    with path.open("rb") as file:
        return file.read(size)
