"""Reading DICOM attributes: from a frame's functional groups, the shared groups, or from the top level."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydicom
from pydicom.dataset import Dataset
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.tag import Tag

_STRUCTURE_FORMATS = {
    "1.2.840.10008.5.1.4.1.1.481.3": "rtstruct",
    "1.2.840.10008.5.1.4.1.1.66.4": "dicom_seg",
    "1.2.840.10008.5.1.4.1.1.66.7": "dicom_seg",  # as a label map
}


@dataclass(frozen=True)
class FrameTags:
    """The attributes of one frame."""

    dataset: Dataset
    index: int

    def find_item(self, keyword: str, macro: str = "") -> Dataset:
        """Return the item that contains an attribute for this frame. `macro` is its functional group's sequence."""
        per_frame = self.dataset.get("PerFrameFunctionalGroupsSequence") or []
        shared = self.dataset.get("SharedFunctionalGroupsSequence") or []
        groups = [*per_frame[self.index : self.index + 1], *shared] if macro else []
        items = (item for group in groups for item in group.get(macro) or [])
        return next((item for item in items if get_values(item, keyword)), self.dataset)

    def numbers(self, keyword: str, macro: str = "") -> list[float]:
        """Return a numeric attribute's values, or an empty list if it is absent or empty."""
        return get_numbers(self.find_item(keyword, macro), keyword)

    def texts(self, keyword: str, macro: str = "") -> list[str]:
        """Return a text attribute's values, or an empty list if it is absent or empty."""
        return [str(value).strip() for value in get_values(self.find_item(keyword, macro), keyword)]


def read_dataset(path: Path, *, pixels: bool) -> Dataset:
    """Return the file's attributes. Old files lack the preamble, and do not name their transfer syntax."""
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = pydicom.uid.ExplicitVRLittleEndian if is_little_endian else pydicom.uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian if is_implicit else explicit
    return dataset


def find_structure_format(path: Path) -> str | None:
    """Return the module that reads a file of structures, or None for any other file. Only its start is read."""
    last = Tag("SOPClassUID")
    with suppress(Exception), path.open("rb") as file:  # a damaged file is reported when it is read as an image
        start = read_partial(file, lambda tag, *_: tag > last, force=True)
        return _STRUCTURE_FORMATS.get(start.file_meta.get("MediaStorageSOPClassUID") or start.get("SOPClassUID", ""))
    return None


def get_values(item: Dataset, keyword: str) -> list[Any]:
    """Return an attribute's values as a list, however many it has."""
    value = item.get(keyword)
    values = list(value) if isinstance(value, MultiValue | list | pydicom.Sequence) else [value]
    return [value for value in values if value is not None and value != ""]


def get_numbers(item: Dataset, keyword: str) -> list[float]:
    """Return an attribute's values as numbers. Some writers put a comma for the decimal point."""
    return [float(str(value).replace(",", ".")) for value in get_values(item, keyword)]


def count_frames(dataset: Dataset) -> int:
    """Return the number of frames in the file."""
    return int(sum(get_numbers(dataset, "NumberOfFrames"))) or 1
